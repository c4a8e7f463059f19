"""A SavedModel as a source."""

from pathlib import Path
from typing import Self

from export_pipeline.transforms.sources.source import Signatures, Source, files_under

MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


class SavedModelSource(Source):
    """Its `path` is its folder."""

    kind, title = "savedmodel", "SavedModel"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        folder = path.parent if path.name in MODEL_FILES and path.is_file() else path
        if not any((folder / name).is_file() for name in MODEL_FILES):
            return None
        parts = (*MODEL_FILES, "variables", "assets", "assets.extra")
        return cls(folder, files_under(*(folder / part for part in parts)))

    @property
    def saved_model(self) -> Path:
        return self.path

    def to_saved_model(self, folder: Path, signatures: Signatures | None = None) -> Path:
        return self.saved_model

"""The output folder of a tf.Transform analysis as a source."""

from pathlib import Path
from typing import Self

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.saved_model import SavedModelSource
from export_pipeline.transforms.sources.source import files_under, versions_in

TRANSFORM_FN = "transform_fn"
METADATA = ("transformed_metadata", "metadata")


class TransformOutput(SavedModelSource):
    kind, title = "transform", "tf.Transform output"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        if not (function := SavedModelSource.recognise(path / TRANSFORM_FN)):
            return None
        return cls(path, files_under(*function.files, *(path / name for name in METADATA)))

    @property
    def saved_model(self) -> Path:
        return self.path / TRANSFORM_FN


def find_transform(path: Path) -> SavedModelSource:
    """A tf.Transform output, the newest in a folder of versions, or the SavedModel of one."""
    outputs = map(TransformOutput.recognise, (path, *versions_in(path)[-1:]))
    if found := next(filter(None, outputs), None) or SavedModelSource.recognise(path):
        return found
    raise ExportError(
        f"{path} is not a tf.Transform output. Give `from` the folder that holds {TRANSFORM_FN}/."
    )

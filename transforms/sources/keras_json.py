"""What Keras's `to_json` wrote, beside what `save_weights` wrote, as a source."""

import re
from pathlib import Path
from typing import Self

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.keras_model import KerasSource
from export_pipeline.transforms.sources.source import first_bytes
from export_pipeline.transforms.text import listing

_SNIFFED_BYTES = 2**16
_WEIGHTS_SUFFIXES = (".h5", ".hdf5")
_FILLER = re.compile(r"\.(json|h5|hdf5)$|weights?|architecture|arch|config|[\W_]")


class KerasJsonSource(KerasSource):
    kind, title = "keras_json", "Keras JSON with its weights"

    @property
    def weights(self) -> Path:
        return next(file for file in self.files if file != self.path)

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        if not (path.is_dir() or _is_architecture(path)):
            return None
        beside = sorted((path if path.is_dir() else path.parent).iterdir())
        weights = [f for f in beside if f.name.endswith(_WEIGHTS_SUFFIXES) and f.is_file()]
        if path.is_dir() and not weights:
            return None
        models = list(filter(_is_architecture, beside))
        if path.is_dir():
            if not models:
                return None
            if len(models) > 1:
                raise ExportError(f"{path} holds several models: {_names(models)}. Give one.")
            (path,) = models
        own = [file for file in weights if _stem(file) == _stem(path)]
        # Weights of another name are this model's only where nothing else could go with either.
        if len(found := own or weights * (len(models) == 1)) != 1:
            raise ExportError(
                f"{path} is a Keras architecture, and needs one HDF5 file of weights beside it; "
                f"found {_names(weights)}. Put the two in a folder of their own."
            )
        return cls(path, tuple(sorted([path, *found])))


def _is_architecture(file: Path) -> bool:
    if not file.name.endswith(".json"):
        return False
    start = first_bytes(file, _SNIFFED_BYTES).replace(b"\0", b"")  # UTF-16 pads with those.
    is_tfjs = b'"modelTopology"' in start
    return b'"class_name"' in start and b'"config"' in start and not is_tfjs


def _stem(file: Path) -> str:
    """The same for `model.json`, `model_architecture.json` and `model.weights.h5`."""
    return _FILLER.sub("", file.name.lower())


def _names(files: list[Path]) -> str:
    return listing([file.name for file in files])

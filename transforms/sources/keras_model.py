"""A `.keras` file, zipped or not, or an HDF5 file as a source."""

import contextlib
import json
import zipfile
from pathlib import Path
from typing import Any, Literal, Self

from export_pipeline.transforms.sources.source import LiveSource, files_under, first_bytes

KERAS_FILE = "model.keras"
"""What `format: keras` publishes."""
PINNED = "pinned_to_float32"
"""In the zip comment of a file that we wrote: the layers that a mixed policy must leave alone."""
SUFFIXES = (".keras", ".h5", ".hdf5")
_HDF5_OFFSETS = (0, 512, 1024, 2048)  # HDF5 allows a block of the user's own in front.
_HDF5 = b"\x89HDF\r\n\x1a\n"


class KerasSource(LiveSource):
    kind, title = "keras", "Keras file"

    @property
    def weights(self) -> Path | None:
        """The file of weights, where that is not the model's own."""
        return None

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        is_unzipped = all((path / name).is_file() for name in ("config.json", "model.weights.h5"))
        if is_unzipped or archive_format(path):
            return cls(path, files_under(path))
        return None

    def load(self, *, trusted: bool = False, to_train_on: bool = False) -> Any:
        from export_pipeline.transforms.sources.keras_file import load_keras

        model = load_keras(self.path, trusted, to_train_on, self.weights)
        if to_train_on:
            from export_pipeline.transforms.live.policy import pin_layers
            from export_pipeline.transforms.sources.hdf5_optimizer import mend_optimizer

            mend_optimizer(model, self.path)
            not_ours = (OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile)
            with contextlib.suppress(*not_ours), zipfile.ZipFile(self.path) as archive:
                pin_layers(model, json.loads(archive.comment)[PINNED])
        return model


def archive_format(file: Path) -> Literal["zip", "hdf5"] | None:
    """Which of the two containers that Keras writes `file` is, if either."""
    start = first_bytes(file, _HDF5_OFFSETS[-1] + len(_HDF5))
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    return "hdf5" if any(start.startswith(_HDF5, offset) for offset in _HDF5_OFFSETS) else None

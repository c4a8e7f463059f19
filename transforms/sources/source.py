"""What every kind of source can do.

Planning recognises sources, so a kind imports TensorFlow only in the methods that convert it.
Until then `path` may lie in a bucket, and has only what `storage.listing.BucketPath` offers.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from export_pipeline.transforms.errors import ExportError

Signatures = Mapping[str, Any]
"""By new name: the source's own name, or the names of the tensors under `inputs` and `outputs`."""


@dataclass(frozen=True)
class Source(ABC):
    """A model in files."""

    kind: ClassVar[str]
    """Its name in manifests and JSON."""
    title: ClassVar[str]
    """Its name for people."""

    path: Path
    """Names this very model, whatever is saved beside it later."""
    files: tuple[Path, ...]
    """The files that decide its content, sorted."""

    @classmethod
    @abstractmethod
    def recognise(cls, path: Path) -> Self | None:
        """The model of this kind that `path` names, if it names one."""

    @abstractmethod
    def to_saved_model(self, folder: Path, signatures: Signatures | None = None) -> Path:
        """Returns the model as a SavedModel, which is written to `folder` unless it is one."""

    def unpacked(self, folder: Path) -> "Source":
        """The model itself. An archive puts it somewhere in `folder`."""
        return self

    @property
    def saved_model(self) -> Path | None:
        """The SavedModel that it already is."""
        return None

    @property
    def checkpoint(self) -> Path | None:
        """The prefix of the checkpoint that it already is."""
        return None

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


class LiveSource(Source):
    """A source that is loaded as a Python object and then traced, as a builder's result is."""

    @abstractmethod
    def load(self, *, trusted: bool = False, to_train_on: bool = False) -> Any:
        """Returns the object. Only if `trusted` may code in the files run."""

    def to_saved_model(self, folder: Path, signatures: Signatures | None = None) -> Path:
        from export_pipeline.transforms.tracing.save import save_traced

        return save_traced(self.load(), folder, renamings(signatures, self.path)).model.folder


def renamings(signatures: Signatures | None, source: object) -> dict[str, str] | None:
    """`signatures` for a source that has signatures of its own."""
    if signatures and not all(isinstance(old, str) for old in signatures.values()):
        raise ExportError(
            f"`signatures` names tensors, which is for a TF1 checkpoint or a frozen graph. For "
            f"{source}, map each new name to one of its signatures: {{serving_default: predict}}."
        )
    return dict(signatures) if signatures else None


def first_bytes(path: Path, count: int = 512) -> bytes:
    """Empty for anything but a file."""
    if not path.is_file():
        return b""
    with path.open("rb") as stream:
        return stream.read(count)


def files_under(*paths: Path, parents: frozenset[Path] = frozenset()) -> tuple[Path, ...]:
    """These files, and those in these folders. Follows links as loaders do, but not in circles."""
    files: list[Path] = []
    for path in paths:
        if path.is_file():
            files.append(path)
        elif path.is_dir() and path.resolve() not in parents:
            files += files_under(*path.iterdir(), parents=parents | {path.resolve()})
    return tuple(sorted(files))


def versions_in(folder: Path) -> list[Path]:
    """The numbered folders in a folder, lowest first."""
    children = folder.iterdir() if folder.is_dir() else ()
    versions = (child for child in children if re.fullmatch("[0-9]+", child.name))
    return sorted((v for v in versions if v.is_dir()), key=lambda version: int(version.name))

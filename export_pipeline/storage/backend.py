"""What every kind of storage can do, and how it fails."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from export_pipeline.transforms.errors import ExportError

Advance = Callable[[int], None]
"""Is told how many more bytes have been moved."""

Sink = Callable[[bytes], object]
"""Takes a file's bytes, piece by piece and in order."""


class StorageError(ExportError):
    """A disk or a bucket refused."""


class Missing(StorageError):
    """There is no such file. A missing bucket is not this: it must never pass for an empty one."""


class Unreachable(StorageError):
    """The server does not answer, so tidying up would only wait for it again."""


class Entry(NamedTuple):
    """What is known of a file without reading it."""

    size: int
    modified: float
    tag: str = ""
    """In a bucket: changes whenever the content does."""


class Backend(ABC):
    """One kind of storage. Methods take whole locations and raise `StorageError`."""

    @abstractmethod
    def stat(self, location: str) -> Entry | None:
        """Describes the file at `location`; None if there is none, or a folder."""

    @abstractmethod
    def children(self, location: str) -> list[str]:
        """The names of the files and folders directly in a folder; none if it is missing."""

    @abstractmethod
    def files(self, location: str) -> dict[str, Entry]:
        """Every file below a folder, by relative path."""

    @abstractmethod
    def read(self, location: str, size: int | None = None) -> bytes:
        """Returns a small file, or the first `size` bytes of any that is not empty."""

    @abstractmethod
    def write(self, location: str, data: bytes) -> None:
        """Replaces a small file, atomically and durably."""

    @abstractmethod
    def create(self, location: str, data: bytes, scratch: str) -> bool:
        """Like `write`, but of all who try, only the first succeeds. May use the scratch folder."""

    @abstractmethod
    def update(self, location: str, change: Callable[[bytes], bytes]) -> bool:
        """Replaces a small file by `change` of it, and loses no other writer's update.

        A missing file counts as empty. `change` may be called again. Returns whether it wrote.
        """

    @abstractmethod
    def download(self, location: str, sink: Sink) -> None:
        """Streams a file of any size."""

    @abstractmethod
    def upload(self, path: Path, location: str, advance: Advance) -> None:
        """Streams a local file of any size to `location`."""

    @abstractmethod
    def copy(self, location: str, target: str, advance: Advance) -> None:
        """Copies a file within this storage; in a bucket, without the bytes coming here."""

    @abstractmethod
    def delete(self, location: str) -> None:
        """Deletes a file, if it is there."""

    @abstractmethod
    def remove_tree(self, location: str) -> None:
        """Deletes a folder and all that is in it, if it is there."""

    def abort_uploads(self, location: str) -> None:  # noqa: B027 - only S3 has any
        """Discards the unseen parts of uploads that a crash cut short below a folder."""

    @abstractmethod
    def explain(self, error: Exception, location: str) -> StorageError | None:
        """Puts a client's error in plain words; None if it is not one of this storage's."""

    @contextlib.contextmanager
    def explaining(self, location: str | Path) -> Iterator[None]:
        try:
            yield
        except ExportError:
            raise
        except Exception as error:
            if explanation := self.explain(error, str(location)):
                raise explanation from error
            raise

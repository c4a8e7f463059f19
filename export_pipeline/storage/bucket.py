"""What object stores share: folders are only the slashes in keys."""

import random
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator

from export_pipeline.storage.backend import Backend, Entry, Missing, StorageError, Unreachable
from export_pipeline.storage.locations import split_url
from export_pipeline.storage.parallel import in_parallel

COPY_TIMEOUT = 600.0
"""A server may say nothing for minutes while it copies an object, or joins an upload's parts."""

_UPDATE_TRIES = 30


def folder_prefix(location: str) -> str:
    key = split_url(location)[2].rstrip("/")
    return f"{key}/" if key else ""


def no_bucket(location: str) -> StorageError:
    name = split_url(location)[1]
    return StorageError(f"{location}: there is no bucket '{name}'. Check the name, or create it.")


def no_answer(location: str, error: Exception) -> Unreachable:
    return Unreachable(
        f"{location}: the server cannot be reached or stopped answering ({type(error).__name__}). "
        "Check the connection and the endpoint, and run again."
    )


class Bucket(Backend):
    @abstractmethod
    def listing(
        self, location: str, prefix: str, *, shallow: bool = False
    ) -> Iterator[tuple[str, Entry | None]]:
        """The keys with this prefix. When shallow, a folder stands, as None, for all below it."""

    @abstractmethod
    def read_revision(self, location: str) -> tuple[bytes, str]:
        """A small file, and what tells this write of it from later ones."""

    @abstractmethod
    def replace(self, location: str, data: bytes, revision: str | None) -> bool:
        """Writes a small file, if it is still at this revision; with None, if it is missing."""

    def create(self, location: str, data: bytes, scratch: str) -> bool:
        return self.replace(location, data, None)

    def update(self, location: str, change: Callable[[bytes], bytes]) -> bool:
        for attempt in range(_UPDATE_TRIES):
            try:
                before, revision = self.read_revision(location)
            except Missing:
                before, revision = b"", None
            if (after := change(before)) == before:
                return False
            if self.replace(location, after, revision):
                return True
            time.sleep(random.uniform(0, 0.05 * attempt))
        raise StorageError(f"{location}: other writers keep changing it. Run again.")

    def children(self, location: str) -> list[str]:
        prefix = folder_prefix(location)
        found = self.listing(location, prefix, shallow=True)
        return sorted({key.removeprefix(prefix).rstrip("/") for key, _ in found} - {""})

    def files(self, location: str) -> dict[str, Entry]:
        prefix = folder_prefix(location)
        # Consoles and TensorFlow mark folders with empty objects whose keys end in a slash.
        return {
            key.removeprefix(prefix): entry
            for key, entry in self.listing(location, prefix)
            if entry and not key.endswith("/")
        }

    def remove_tree(self, location: str) -> None:
        scheme, bucket, _ = split_url(location)
        keys = [key for key, _ in self.listing(location, folder_prefix(location))]
        in_parallel(self.delete, [f"{scheme}://{bucket}/{key}" for key in keys])

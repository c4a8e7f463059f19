"""What object stores share: folders are only the slashes in keys."""

from abc import abstractmethod
from collections.abc import Iterator

from export_pipeline.storage.backend import Backend, Entry, StorageError, Unreachable
from export_pipeline.storage.locations import split_url
from export_pipeline.storage.parallel import in_parallel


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

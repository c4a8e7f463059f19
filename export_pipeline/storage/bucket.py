"""What object stores share: folders are only the slashes in keys."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from export_pipeline.storage.backend import Backend, Entry, StorageError, Unreachable
from export_pipeline.storage.locations import split_url

Item = TypeVar("Item")
Answer = TypeVar("Answer")

PARALLEL_FILES = 8


def in_parallel(work: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
    """Maps on threads. After one failure no more is begun, so a dead server is awaited once."""
    failures: list[BaseException] = []
    stop = threading.Event()

    def attempt(item: Item) -> list[Answer]:
        try:
            return [] if stop.is_set() else [work(item)]
        except BaseException as error:
            failures.append(error)
            stop.set()
            return []

    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        try:
            answers = [answer for found in pool.map(attempt, items) for answer in found]
        finally:
            stop.set()
    if failures:
        raise failures[0]
    return answers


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

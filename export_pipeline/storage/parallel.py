"""Work on many files at once."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from export_pipeline.transforms.progress import Progress

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_THREADS = 8


def in_parallel(
    work: Callable[[Item], Answer], items: Iterable[Item], stop: threading.Event | None = None
) -> list[Answer]:
    """Maps on threads. After one failure no more is begun, so a dead server is awaited once."""
    failures: list[BaseException] = []
    stopped = stop or threading.Event()

    def attempt(item: Item) -> list[Answer]:
        try:
            return [] if stopped.is_set() else [work(item)]
        except BaseException as error:
            failures.append(error)
            stopped.set()
            return []

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            answers = [answer for found in pool.map(attempt, items) for answer in found]
        except BaseException:
            stopped.set()
            raise
    if failures:
        raise failures[0]
    return answers


class Transfer(Progress):
    """Bytes on the move. After a failure or a Ctrl-C, files that are under way stop too."""

    def __init__(self, label: str, total: int) -> None:
        super().__init__(label, total)
        self._stop = threading.Event()

    def each(self, work: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
        return in_parallel(work, items, self._stop)

    def advance(self, amount: int = 1) -> None:
        if self._stop.is_set():
            raise CancelledError
        super().advance(amount)

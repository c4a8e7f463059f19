"""Admits work by its size, so that several large models do not exhaust one machine."""

import collections
import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from export_pipeline.config.fields import Location
from export_pipeline.plan.job import Job
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import UsageError

VARIABLE = "EXPORT_PIPELINE_MEMORY_GB"
EVERYTHING = math.inf
_CHILD_BYTES = 300e6
_COPIES_OF_MODEL = 4
_SHARE_OF_FREE_MEMORY = 0.8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(eq=False)
class Reservation:
    amount: float
    had_company: bool = False
    """Whether any other was held at the same time."""


class Budget:
    """Bytes that threads reserve in turn, so that small work cannot starve large work."""

    def __init__(self, total: float) -> None:
        self.total = total
        self._held: list[Reservation] = []
        self._waiting: collections.deque[Reservation] = collections.deque()
        self._changed = threading.Condition()

    @property
    def waiting(self) -> int:
        """How many threads wait for their turn."""
        return len(self._waiting)

    @contextlib.contextmanager
    def reserve(self, amount: float) -> Iterator[Reservation]:
        """Waits until `amount` is free. Work that exceeds the whole budget runs alone."""
        mine = Reservation(amount)
        with self._changed:
            self._waiting.append(mine)
            try:
                self._changed.wait_for(lambda: self._waiting[0] is mine and self._fits(amount))
            finally:
                self._waiting.remove(mine)
                self._changed.notify_all()
            for other in self._held:
                other.had_company = mine.had_company = True
            self._held.append(mine)
        try:
            yield mine
        finally:
            with self._changed:
                self._held.remove(mine)
                self._changed.notify_all()

    def _fits(self, amount: float) -> bool:
        return not self._held or sum(held.amount for held in self._held) + amount <= self.total


def need(job: Job, work: Work, *, loads_model: bool) -> float:
    """The most memory that a stage is likely to take, from the size of its model."""
    if not loads_model:
        return _CHILD_BYTES
    size = job.expected_bytes
    if work.traced:
        size = _size(work.traced) or size
    elif isinstance(work.settings.source, Location) and not size:  # It was in a bucket.
        size = _size(Path(work.settings.source))
    return _CHILD_BYTES + _COPIES_OF_MODEL * size


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


_creating = threading.Lock()


def budget() -> Budget:
    """The one budget of this process."""
    with _creating:
        return _budget(os.environ.get(VARIABLE))


@functools.cache
def _budget(gigabytes: str | None) -> Budget:
    if not gigabytes:
        return Budget(_SHARE_OF_FREE_MEMORY * _free_memory())
    with contextlib.suppress(ValueError):
        if float(gigabytes) > 0:
            return Budget(float(gigabytes) * 1e9)
    raise UsageError(f"{VARIABLE} is {gigabytes!r}. Set it to a number of gigabytes, such as 8.")


def _free_memory() -> int:
    import psutil

    free = psutil.virtual_memory().available
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(file).read_text()))
    return free

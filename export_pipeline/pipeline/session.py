"""What the stages of a run share when they are threads of the launcher."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence

from export_pipeline.isolation import stop_children
from export_pipeline.pipeline.watcher import Watcher
from export_pipeline.plan.job import Job
from export_pipeline.plan.result import Result
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.progress import listening

_open: dict[str, "Session"] = {}


class Session:
    """Beam copies its functions, so they find their session by the name of its staging area."""

    def __init__(self, watcher: Watcher, jobs: Sequence[Job] = ()) -> None:
        self.results: dict[str, Result] = {}
        self._watcher = watcher
        self._waiting = collections.deque(jobs)
        self._stopped = False
        self._busy = 0
        self._changed = threading.Condition()

    @staticmethod
    def at(staging: str) -> "Session":
        """The launcher's session or, in any other process, one that nobody watches."""
        return _open.get(staging) or Session(Watcher())

    @contextlib.contextmanager
    def opened(self, staging: str) -> Iterator[None]:
        _open[staging] = self
        try:
            yield
        except BaseException:
            self._stop()  # It stays listed, so that a thread that lags behind learns of the stop.
            raise
        del _open[staging]

    def take(self) -> Iterator[Job]:
        """Yields the jobs that no other thread has taken."""
        with contextlib.suppress(IndexError):
            while not self._stopped:
                yield self._waiting.popleft()

    @contextlib.contextmanager
    def working(self, job: Job, label: str) -> Iterator[None]:
        """Shows the work of a stage, and breaks it off if the run is stopped."""

        def advanced(doing: str, done: int, total: int) -> None:
            self.check()
            self._watcher.doing(job.settings.name, doing, done, total)

        with self._changed:
            self.check()
            self._busy += 1
        try:
            self._watcher.doing(job.settings.name, label)
            with listening(advanced):
                yield
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def check(self) -> None:
        if self._stopped:
            raise ExportError("The run was stopped.")

    def finish(self, job_id: str, result: Result) -> None:
        with self._changed:
            new = job_id not in self.results
            self.results[job_id] = result
        if new and not self._stopped:
            self._watcher.finished(result)

    def _stop(self) -> None:
        """Returns once no child is left, and no thread is writing."""
        with self._changed:
            self._stopped = True
        while self._busy:
            stop_children()
            with self._changed:
                self._changed.wait_for(lambda: not self._busy, timeout=0.1)

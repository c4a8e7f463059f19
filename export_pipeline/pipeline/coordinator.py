"""Hands out a run's jobs, follows their progress and gathers their results.

Stages that are threads of the launcher hand in results directly. Those of other processes leave
them as files in staging, which works on every runner.
"""

import collections
import contextlib
import json
import threading
from collections.abc import Iterator, Sequence

from export_pipeline import storage
from export_pipeline.isolation import stop_children
from export_pipeline.plan.job import Job
from export_pipeline.plan.result import Result, Watcher
from export_pipeline.storage.schemes import backend_for
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.progress import listening

_open: dict[str, "Coordinator"] = {}


class Coordinator:
    """Beam copies its functions, so they find theirs by the name of the run's staging area."""

    def __init__(self, staging: str, watcher: Watcher, jobs: Sequence[Job] = ()) -> None:
        self.staging, self.jobs = staging, jobs
        self.results: dict[str, Result] = {}
        self._result_files = storage.join(staging, "results")
        self._watcher = watcher
        self._waiting = collections.deque(jobs)
        self._stopped = False
        self._busy = 0
        self._changed = threading.Condition()

    @staticmethod
    def at(staging: str) -> "Coordinator":
        """The launcher's own or, in any other process, one that nobody watches."""
        return _open.get(staging) or Coordinator(staging, Watcher())

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        _open[self.staging] = self
        try:
            yield
        except BaseException:
            self._stop()  # It stays listed, so that a thread that lags behind learns of the stop.
            raise
        del _open[self.staging]

    def take(self) -> Iterator[Job]:
        """Yields the jobs that no other thread has taken."""
        with contextlib.suppress(IndexError):
            while not self._stopped:
                yield self._waiting.popleft()

    @contextlib.contextmanager
    def working(self, job: Job, label: str) -> Iterator[None]:
        """Shows the work of a stage, and breaks it off if the run is stopped."""

        def advanced(doing: str, done: int, total: int) -> None:
            self.raise_if_stopped()
            self._watcher.doing(job.settings.name, doing, done, total)

        with self._changed:
            self.raise_if_stopped()
            self._busy += 1
        try:
            self._watcher.doing(job.settings.name, label)
            with listening(advanced):
                yield
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def raise_if_stopped(self) -> None:
        if self._stopped:
            raise ExportError("The run was stopped.")

    def hand_in(self, job: Job) -> None:
        result = job.outcome
        # An attempt that lost a race with its twin must not hide the twin's success.
        if job.runs_elsewhere and not (result.status == "failed" and self.stored_result(job)):
            document = json.dumps(result.to_json(figures=True), default=str)
            storage.write_bytes(storage.join(self._result_files, job.id), document.encode())
        self._receive(job, result)

    def stored_result(self, job: Job) -> Result | None:
        """What some attempt at this job has left in staging."""
        if job.runs_elsewhere:
            with contextlib.suppress(storage.Missing):
                document = storage.read_bytes(storage.join(self._result_files, job.id))
                return Result.from_json(json.loads(document))
        return None

    def collect(self) -> None:
        """Reads the results that other processes have handed in so far."""
        ended = set(backend_for(self.staging).children(self._result_files))
        for job in self.jobs:
            known = self.results.get(job.id)
            # A failure is read again, since a second attempt may have succeeded.
            wanted = job.id in ended and (not known or known.status == "failed")
            if wanted and (result := self.stored_result(job)):
                self._receive(job, result)

    def _receive(self, job: Job, result: Result) -> None:
        with self._changed:
            new = job.id not in self.results
            self.results[job.id] = result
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

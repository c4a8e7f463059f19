"""The stages as functions from a job to a job. Beam only wires them together.

None of them raises: a failure travels on inside the job, so that it costs only its own export.
"""

import contextlib
import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from export_pipeline.config.fields import FunctionName, InMemory
from export_pipeline.isolation import (
    ChildDied,
    ChildTimedOut,
    debugging,
    prepare_children,
    run_in_child,
)
from export_pipeline.pipeline import memory, publishing
from export_pipeline.pipeline.coordinator import Coordinator
from export_pipeline.pipeline.worker_files import WorkerFiles, job_folder, worker_files
from export_pipeline.plan.identity import FILES_READ
from export_pipeline.plan.job import Job
from export_pipeline.plan.trained_with import check_transform
from export_pipeline.plan.unchanged import judge
from export_pipeline.report.file import is_page
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.precisions import precision_named
from export_pipeline.transforms.redaction import NOTING_QUOTES, call_noting_quotes
from export_pipeline.versions import Overtaken, VersionStore
from export_pipeline.versions.scratch import discard

_PRELOADED = [f"export_pipeline.stages.{name}" for name in ("trace", "port", "verify", "release")]
_MISSING_FILE = re.compile("No such file|NotFoundError|does not exist|No module named")
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


@dataclass(frozen=True)
class Step:
    """One labelled stage of the pipeline."""

    name: str
    function: str | None
    """The `module:function` that a child process runs, unless it needs a model in our memory."""
    arguments: Callable[[Job], tuple[object, ...]] = lambda job: ()
    """What it takes after the work and its folder."""
    then: Callable[[Job, WorkerFiles], Job] = lambda job, worker: job
    """What this process does afterwards."""
    wanted: Callable[[Job], object] = lambda job: True
    loads_model: Callable[[Work], object] = lambda work: True
    """Or else it streams the weights, and needs little memory."""
    calls_builder: Callable[[Work], object] = lambda work: False
    is_extra: bool = False
    """It runs for a failed export too, and trouble in it changes no outcome."""

    def applies_to(self, job: Job) -> bool:
        is_open = not job.result or (self.is_extra and job.result.status == "failed")
        return is_open and bool(self.wanted(job))

    def __call__(self, job: Job) -> Job:
        if not self.applies_to(job):
            return job
        try:
            coordinator = Coordinator.at(job.staging)
            # A runner may repeat a job that has ended, and whose files are gone.
            if not job.result and (result := coordinator.stored_result(job)):
                return replace(job, result=result, work=Work(job.settings))
            with coordinator.working(job, self.name), worker_files(job) as worker:
                done = self._in_child(job, worker) if self.function else job
                if self.applies_to(done):
                    done = self.then(done, worker)
                return worker.with_user_paths(done)
        except Exception as error:
            debugging.show_traceback(error)
            return self._failing(job, error)

    def _failing(self, job: Job, error: Exception) -> Job:
        return job if self.is_extra else job.failing(error)

    def _in_child(self, job: Job, worker: WorkerFiles) -> Job:
        """Runs `function`, once there is memory for it."""
        work = worker.work(with_code=bool(self.calls_builder(job.work)))
        prepare_children(*_PRELOADED).wait_until_ready()
        need = memory.need(job, work, loads_model=bool(self.loads_model(work)))
        while True:
            with memory.budget().reserve(need) as reservation:
                Coordinator.at(job.staging).raise_if_stopped()
                started = time.monotonic() - job.seconds
                try:
                    done, quotes = self._call(job, worker, work)
                except ExportError as error:
                    # The kernel may have killed it for memory that its neighbours took.
                    killed = isinstance(error, ChildDied) and error.code == -signal.SIGKILL
                    if killed and reservation.had_company:
                        need = memory.EVERYTHING
                        continue
                    return self._failing(replace(job, seconds=time.monotonic() - started), error)
            seconds = time.monotonic() - started
            return replace(worker.upload_outputs(done.with_quotes(quotes)), seconds=seconds)

    def _call(self, job: Job, worker: WorkerFiles, work: Work) -> tuple[Work, list[str]]:
        """Returns the new work, and the parts of its messages that may quote rows."""
        assert self.function
        limit, source = job.settings.timeout, job.settings.source
        arguments = (work, worker.new_folder(self.name), *self.arguments(job))
        if isinstance(source, InMemory) and self.calls_builder(work):
            return call_noting_quotes(self.function, *arguments)
        try:
            return run_in_child(
                NOTING_QUOTES,
                self.function,
                *arguments,
                timeout=None if limit is None else limit - job.seconds,
                import_path=worker.import_path() if self.calls_builder(work) else (),
                off_limits=job.run_options.callers_files,
            )
        except ChildTimedOut:
            raise ExportError(
                f"Timed out in the {self.name} stage: its `timeout` is {limit:g} s. "
                "Raise that, if the export is slow and not stuck."
            ) from None
        except ChildDied as error:
            is_tracing = isinstance(source, FunctionName) and not work.traced
            what = f"Tracing {source}" if is_tracing else f"The {self.name} stage"
            raise ChildDied(f"{what} crashed. {error}", error.code) from None
        except ExportError as error:
            lacks_file = _MISSING_FILE.search(str(error)) and not isinstance(error, Refused)
            if lacks_file and job.uploaded and job.uploaded.code:
                error.args = (
                    f"{error}\nWorkers get only the modules that the builder's imports name, and "
                    "the files that `depends_on` lists.",
                )
            raise


class _ReleaseCheck(Step):
    """Holds a result to the live version. It is a part of publishing, which may repeat it."""

    def _call(self, job: Job, worker: WorkerFiles, work: Work) -> tuple[Work, list[str]]:
        try:
            return super()._call(job, worker, work)
        except ChildDied as error:
            if not work.live or -error.code not in _CRASHES:
                raise
            warning = (
                f"The result was not compared with the live version {work.live.number}, which "
                "crashes TensorFlow."
            )
            return super()._call(job, worker, replace(work, live=None).with_notes(warning))


def start_children() -> None:
    """Has TensorFlow imported while this process gets on with something else."""
    prepare_children(*_PRELOADED)


def finish(job: Job) -> Job:
    """Hands in a job's result, and clears its files away."""
    Coordinator.at(job.staging).hand_in(job)
    discard(job_folder(job))
    return job


def _judge_traced(job: Job, _worker: WorkerFiles) -> Job:
    """Ends a job that tracing has shown to be unchanged, held or published already."""
    if isinstance(job.settings.source, FunctionName):
        job = _identified(job)
    store = VersionStore(job.model_dir)
    newest = store.newest()
    if newest and newest.manifest and newest.manifest.notes.get("export_id") == job.id:
        return publishing.published(job, newest, store)  # By an attempt that died before it told.
    return judge(job, store).pruned(store)


def _identified(job: Job) -> Job:
    """Completes a builder's identity with what tracing has shown."""
    noted = job.work.notes["source"]
    traced = noted["digest"]
    identity = job.identity.marked(traced, noted["weights_digest"])
    if identity.awaited != FILES_READ:
        return replace(job, identity=identity.with_part(traced))
    return replace(job, identity=identity.with_reads(job.work.notes["files_read"]))


def _add_figures(job: Job, _worker: WorkerFiles) -> Job:
    """A refused export has its result already, and the report shows its figures too."""
    if job.result and (figures := job.work.notes.get("figures")):
        notes = job.result.notes | {"figures": figures}
        return replace(job, result=replace(job.result, notes=notes))
    return job


def _needs_release_check(job: Job) -> object:
    work, settings = job.work, job.settings
    is_judged = work.scores and (work.has_baseline or settings.quality or settings.slices)
    return is_judged or (work.live and settings.compatible)


_RELEASE_CHECK = _ReleaseCheck(
    "release",
    "export_pipeline.stages.release:release",
    wanted=_needs_release_check,
    loads_model=lambda work: work.scores,
)


def _check_and_publish(job: Job, worker: WorkerFiles) -> Job:
    """Goes round again only when another export has got in, so some export always gets on."""
    while True:
        held = publishing.with_rivals(job)
        checked = _RELEASE_CHECK(held)
        if checked.result:
            return checked
        with contextlib.suppress(Overtaken):
            return publishing.publish(checked, worker.result(), held.work.live)
        job = replace(job, seconds=checked.seconds)


STEPS = (
    Step(
        "trace",
        "export_pipeline.stages.trace:trace",
        then=_judge_traced,
        wanted=lambda job: job.settings.source,
        calls_builder=lambda work: True,
    ),
    Step(
        "weights",
        "export_pipeline.stages.weights:weights",
        wanted=lambda job: job.settings.weights,
        loads_model=lambda work: any(step.finetune for step in work.settings.weights),
    ),
    Step(
        "bundle",
        "export_pipeline.stages.bundle:bundle",
        then=lambda job, worker: check_transform(job),
        wanted=lambda job: job.settings.preprocess,
    ),
    Step(
        "images",
        "export_pipeline.stages.images:images",
        wanted=lambda job: job.settings.adds_images,
    ),
    Step(
        "port",
        "export_pipeline.stages.port:port",
        loads_model=lambda work: (
            precision_named(work.precision).is_searched or work.settings.to_train_on
        ),
        calls_builder=lambda work: work.settings.to_train_on,
    ),
    Step(
        "verify",
        "export_pipeline.stages.verify:verify",
        loads_model=lambda work: work.settings.verify != "none",
        calls_builder=lambda work: work.settings.to_train_on,
    ),
    Step(
        "measure",
        "export_pipeline.stages.measure:measure",
        arguments=lambda job: (is_page(job.run_options.report),),
        then=_add_figures,
        wanted=lambda job: job.run_options.report and job.work.result,
        loads_model=lambda work: work.settings.verify != "none",
        is_extra=True,
    ),
    Step("publish", None, then=_check_and_publish),
)

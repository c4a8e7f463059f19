"""The stages as functions from a job to a job. Beam only wires them together.

None of them raises: a failure travels on inside the job, so that it costs only its own export.
"""

import contextlib
import re
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

from export_pipeline.config.fields import FunctionName
from export_pipeline.isolation import (
    ChildDied,
    ChildTimedOut,
    debugging,
    prepare_children,
    run_in_child,
)
from export_pipeline.pipeline import memory, publishing, result_files
from export_pipeline.pipeline.session import Session
from export_pipeline.pipeline.staging import discard
from export_pipeline.pipeline.worker_files import WorkerFiles, job_folder, worker_files
from export_pipeline.plan import files_read
from export_pipeline.plan.identity import FILES_READ
from export_pipeline.plan.job import Job
from export_pipeline.plan.retention import pruned
from export_pipeline.plan.unchanged import judge
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.versions import VersionStore

_PRELOADED = [f"export_pipeline.stages.{name}" for name in ("trace", "port", "verify")]
_MISSING_FILE = re.compile("No such file|NotFoundError|does not exist")


@dataclass(frozen=True)
class Step:
    """One labelled stage of the pipeline."""

    name: str
    run: Callable[[Job, WorkerFiles, str], Job]
    wanted: Callable[[Job], object] = lambda job: True

    def applies_to(self, job: Job) -> bool:
        # The report shows a refused export's figures too.
        refused = self.name == "measure" and job.result and job.result.status == "failed"
        return bool((refused or not job.result) and self.wanted(job))

    def __call__(self, job: Job) -> Job:
        if not self.applies_to(job):
            return job
        try:
            # A runner may repeat a job that has ended, and whose files are gone.
            if job.posts_result and not job.result and (result := result_files.posted(job)):
                return replace(job, result=result, work=Work(job.settings))
            with Session.at(job.staging).working(job, self.name), worker_files(job) as worker:
                return worker.with_user_paths(self.run(job, worker, self.name))
        except Exception as error:
            if debugging.enabled() and not isinstance(error, ExportError):
                traceback.print_exc()
            return job if job.result else job.failing(error)


def start_children() -> None:
    """Has TensorFlow imported while this process gets on with something else."""
    prepare_children(*_PRELOADED)


def finish(job: Job) -> Job:
    """Hands in a job's result, and clears its files away."""
    assert job.result
    if job.posts_result:
        result_files.post(job)
    discard(job_folder(job))
    Session.at(job.staging).finish(job.id, job.result)
    return job


def _in_child(job: Job, worker: WorkerFiles, stage: str) -> Job:
    """Runs `stages/STAGE.py`, once there is memory for it."""
    work = worker.work(with_code=stage == "trace")
    prepare_children(*_PRELOADED).wait_until_ready()
    budget, seconds = memory.budget(), job.seconds
    need = memory.need(stage, job, work)
    while True:
        with budget.reserve(need) as reservation:
            Session.at(job.staging).check()
            started = time.monotonic()
            try:
                done = _call(job, worker, stage, work)
            except ExportError as error:
                # The kernel may have killed it for memory that its neighbours took.
                killed = isinstance(error, ChildDied) and error.code == -signal.SIGKILL
                if killed and reservation.had_company:
                    need = memory.EVERYTHING
                    continue
                return replace(job, seconds=seconds + time.monotonic() - started).failing(error)
        seconds += time.monotonic() - started
        return replace(worker.upload_outputs(done), seconds=seconds)


def _call(job: Job, worker: WorkerFiles, stage: str, work: Work) -> Work:
    limit = job.settings.timeout
    try:
        return run_in_child(
            f"export_pipeline.stages.{stage}:{stage}",
            work,
            worker.new_folder(stage),
            timeout=None if limit is None else limit - job.seconds,
            import_path=worker.import_path() if stage == "trace" else (),
        )
    except ChildTimedOut:
        raise ExportError(
            f"Timed out in the {stage} stage: its `timeout` is {limit:g} s. "
            "Raise that, if the export is slow and not stuck."
        ) from None
    except ChildDied as error:
        builder = job.settings.source if isinstance(job.settings.source, FunctionName) else None
        what = f"Tracing {builder}" if builder and stage == "trace" else f"The {stage} stage"
        raise ChildDied(f"{what} crashed. {error}", error.code) from None
    except ExportError as error:
        lacks_file = _MISSING_FILE.search(str(error)) and not isinstance(error, Refused)
        if lacks_file and job.uploaded and job.uploaded.code:
            hint = "Workers get only the builder's modules, and the files that `depends_on` lists."
            raise ExportError(f"{error}\n{hint}") from None
        raise


def _trace(job: Job, worker: WorkerFiles, stage: str) -> Job:
    job = _in_child(job, worker, stage)
    if job.result:
        return job
    if isinstance(job.settings.source, FunctionName):
        job = _identified(job, job.settings.source, worker)
    store = VersionStore(job.model_dir)
    newest = store.newest()
    if newest and newest.manifest and newest.manifest.notes.get("export_id") == job.id:
        return publishing.published(job, newest, store)  # By an attempt that died before it told.
    return pruned(judge(job, store), store)


def _identified(job: Job, builder: FunctionName, worker: WorkerFiles) -> Job:
    """Completes a builder's identity with what tracing has shown."""
    noted = job.work.notes["source"]
    traced = noted["digest"]
    identity = job.identity.marked(traced, noted["weights_digest"])
    if identity.awaited != FILES_READ:
        return replace(job, identity=identity.with_part(traced))
    files = files_read.record(noted, builder, worker.ready_ns, worker.origin)
    identity = identity.with_part(files_read.digest_of(files))
    return replace(job, identity=identity, work=job.work.with_notes(files_read=files))


def _measure(job: Job, worker: WorkerFiles, stage: str) -> Job:
    """The figures are an extra: trouble in getting them changes no outcome."""
    measured = job
    with contextlib.suppress(ExportError):
        measured = _in_child(replace(job, result=None), worker, stage)
    if "figures" not in measured.work.notes:
        return job
    if job.result:
        notes = job.result.notes | {"figures": measured.work.notes["figures"]}
        return replace(job, result=replace(job.result, notes=notes))
    return measured


def _publish(job: Job, worker: WorkerFiles, _stage: str) -> Job:
    return publishing.publish(job, worker.result())


STEPS = (
    Step("trace", _trace, lambda job: job.settings.source),
    Step("weights", _in_child, lambda job: job.settings.weights),
    Step("bundle", _in_child, lambda job: job.settings.preprocess),
    Step("port", _in_child),
    Step("verify", _in_child),
    Step("measure", _measure, lambda job: job.run_options.measure and job.work.result),
    Step("publish", _publish),
)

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

from export_pipeline.children import (
    ChildDied,
    ChildTimedOut,
    debugging,
    prepare_children,
    run_in_child,
)
from export_pipeline.config.fields import FunctionName
from export_pipeline.pipeline import files_read, memory, posting, publishing
from export_pipeline.pipeline.identity import FILES_READ
from export_pipeline.pipeline.job import Job
from export_pipeline.pipeline.judging import judge
from export_pipeline.pipeline.session import Session
from export_pipeline.pipeline.site import Site, job_folder, site_of
from export_pipeline.pipeline.staging import discard
from export_pipeline.stages.work import Work
from export_pipeline.store import VersionStore
from export_pipeline.transforms.errors import ExportError

_PRELOADED = [f"export_pipeline.stages.{name}" for name in ("trace", "port", "verify")]
_MISSING_FILE = re.compile("No such file|NotFoundError|does not exist")


@dataclass(frozen=True)
class Step:
    """One labelled stage of the pipeline."""

    name: str
    run: Callable[[Job, Site, str], Job]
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
            if job.posts_result and not job.result and (result := posting.posted(job)):
                return replace(job, result=result, work=Work(job.settings))
            with Session.at(job.staging).working(job, self.name), site_of(job) as site:
                return site.retold(self.run(job, site, self.name))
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
        posting.post(job)
    discard(job_folder(job))
    Session.at(job.staging).finish(job.id, job.result)
    return job


def _in_child(job: Job, site: Site, stage: str) -> Job:
    """Runs `stages/STAGE.py`, once there is memory for it."""
    work = site.work(with_code=stage == "trace")
    prepare_children(*_PRELOADED).wait_until_ready()
    budget, seconds = memory.budget(), job.seconds
    need = memory.need(stage, job, work)
    while True:
        with budget.reserve(need) as reservation:
            Session.at(job.staging).check()
            started = time.monotonic()
            try:
                done = _call(job, site, stage, work)
            except ExportError as error:
                # The kernel may have killed it for memory that its neighbours took.
                killed = isinstance(error, ChildDied) and error.code == -signal.SIGKILL
                if killed and reservation.had_company:
                    need = memory.EVERYTHING
                    continue
                return replace(job, seconds=seconds + time.monotonic() - started).failing(error)
        seconds += time.monotonic() - started
        return replace(site.handed_on(done), seconds=seconds)


def _call(job: Job, site: Site, stage: str, work: Work) -> Work:
    limit = job.settings.timeout
    try:
        return run_in_child(
            f"export_pipeline.stages.{stage}:{stage}",
            work,
            site.new_folder(stage),
            timeout=None if limit is None else limit - job.seconds,
            import_path=site.import_path() if stage == "trace" else (),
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
        if job.shipment and job.shipment.code and _MISSING_FILE.search(str(error)):
            hint = "Workers get only the builder's modules, and the files that `depends_on` lists."
            raise ExportError(f"{error}\n{hint}") from None
        raise


def _trace(job: Job, site: Site, stage: str) -> Job:
    job = _in_child(job, site, stage)
    if job.result:
        return job
    if isinstance(job.settings.source, FunctionName):
        job = _identified(job, job.settings.source, site)
    store = VersionStore(job.model_dir)
    newest = store.newest()
    if newest and newest.manifest and newest.manifest.notes.get("export_id") == job.id:
        return publishing.published(job, newest, store)  # By an attempt that died before it told.
    return publishing.pruned(judge(job, store), store)


def _identified(job: Job, builder: FunctionName, site: Site) -> Job:
    """Completes a builder's identity with what tracing has shown."""
    noted = job.work.notes["source"]
    traced = noted["digest"]
    identity = job.identity.marked(traced, noted["weights_digest"])
    if identity.awaited != FILES_READ:
        return replace(job, identity=identity.knowing(traced))
    files = files_read.record(noted, builder, site.ready_ns, site.origin)
    identity = identity.knowing(files_read.digest_of(files))
    return replace(job, identity=identity, work=job.work.noting(files_read=files))


def _measure(job: Job, site: Site, stage: str) -> Job:
    """The figures are an extra: trouble in getting them changes no outcome."""
    measured = job
    with contextlib.suppress(ExportError):
        measured = _in_child(replace(job, result=None), site, stage)
    if "figures" not in measured.work.notes:
        return job
    if job.result:
        notes = job.result.notes | {"figures": measured.work.notes["figures"]}
        return replace(job, result=replace(job.result, notes=notes))
    return measured


def _publish(job: Job, site: Site, _stage: str) -> Job:
    return publishing.publish(job, site.result())


STEPS = (
    Step("trace", _trace, lambda job: job.settings.source),
    Step("weights", _in_child, lambda job: job.settings.weights),
    Step("bundle", _in_child, lambda job: job.settings.preprocess),
    Step("port", _in_child),
    Step("verify", _in_child),
    Step("measure", _measure, lambda job: job.choices.measure and job.work.result),
    Step("publish", _publish),
)

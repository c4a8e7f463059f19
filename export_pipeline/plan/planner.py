"""From settings to jobs, without TensorFlow or Beam. Unchanged exports end here."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from export_pipeline import storage
from export_pipeline.config.fields import Location
from export_pipeline.config.settings import Settings
from export_pipeline.plan.identity import identify
from export_pipeline.plan.inputs import Checksums, Glances, Inputs
from export_pipeline.plan.job import Job, RunOptions
from export_pipeline.plan.unchanged import judge
from export_pipeline.stages.work import Work
from export_pipeline.storage.locations import split_url
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.saved_model import MODEL_FILES
from export_pipeline.versions import VersionStore
from export_pipeline.versions.manifest import MANIFEST
from export_pipeline.versions.store import refuse_pattern

_SLOW_TO_HASH_BYTES = 64 << 20


def new_job(settings: Settings, model_dir: str, run_options: RunOptions) -> Job:
    return Job(uuid.uuid4().hex, model_dir, run_options, Work(settings))


def analysed(jobs: Sequence[Job], output: str, beam_options: Sequence[str] = ()) -> list[Job]:
    """Runs the tf.Transform analyses that these jobs ask for, and points them at the outputs."""
    if not any(job.settings.preprocess and job.settings.preprocess.fn for job in jobs):
        return list(jobs)
    from export_pipeline.tft_analysis.analyse import analyse_all

    run_options = jobs[0].run_options
    analyses = analyse_all(
        [job.settings for job in jobs],
        output,
        beam_options,
        dry_run=run_options.dry_run,
        force=run_options.force,
        import_path=run_options.import_path,
        model_dirs=[job.model_dir for job in jobs],
    )
    done = []
    for job, analysis in zip(jobs, analyses, strict=True):
        if analysis.error:
            done.append(job.failing(analysis.error))
        elif analysis.pending:
            done.append(job.ending("planned", reason="its data has to be analysed"))
        else:
            identity = replace(job.identity, analysis=analysis.origin)
            done.append(replace(job, work=Work(analysis.settings), identity=identity))
    return done


class JobPlanner:
    """Plans the jobs of one run. Any number of threads may use it.

    `on_change` is called when a large model is seen to have changed, before its files are hashed.
    """

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self._checksums = Checksums()
        self._dead_servers: dict[str, storage.Unreachable] = {}

    def plan(self, job: Job) -> Job:
        """Gives a job its identity, and then its result or its reason to run."""
        if job.result:
            return job
        try:
            with self._waiting_once(job):
                return self._plan(job)
        except (ExportError, OSError) as error:
            return job.failing(error)

    def _plan(self, job: Job) -> Job:
        settings = job.settings
        if settings.format != "keras":
            refuse_pattern(job.model_dir)
        inputs = Inputs(settings)
        if not storage.is_remote(job.model_dir):
            _refuse_writing_into_source(job, inputs)
            _refuse_writing_into_version(job.model_dir)
        store, import_path = VersionStore(job.model_dir), job.run_options.import_path
        model = [settings.source] if isinstance(settings.source, Location) else settings.depends_on
        size = sum(file.stat().st_size for file in inputs.local_files(model or ()))
        if size >= _SLOW_TO_HASH_BYTES:
            job = replace(job, glance=identify(settings, inputs, Glances(), import_path).key)
            newest = store.newest()
            notes = newest.manifest.notes if newest and newest.manifest else {}
            if notes.get("glance") != job.glance:
                self._on_change()
        identity = identify(settings, inputs, self._checksums, import_path)
        job = replace(
            job,
            inputs=inputs,
            identity=replace(identity, analysis=job.identity.analysis),
            expected_bytes=size,
        )
        if job.run_options.changes_store:
            store.recover()
        job = judge(job, store)
        if job.result:
            return job.pruned(store)
        if settings.to_train_on:
            store.refuse_training_format()
        # Tracing may yet show that a builder is the very version that has the number.
        if settings.version_number is not None and (
            job.run_options.force or not job.identity.awaited
        ):
            store.check_number(settings.version_number)
        if not job.run_options.dry_run:
            return job
        inputs.check_archives()
        return job.ending("planned")

    @contextlib.contextmanager
    def _waiting_once(self, job: Job) -> Iterator[None]:
        """A dead server takes half a minute to give up on: too long to spend on each export."""
        remote = filter(storage.is_remote, [job.model_dir, *job.settings.locations()])
        buckets = str(sorted({split_url(location)[:2] for location in remote}))
        if buckets in self._dead_servers:
            raise self._dead_servers[buckets]
        try:
            yield
        except storage.Unreachable as error:
            self._dead_servers[buckets] = error
            raise


def _refuse_writing_into_version(model_dir: str) -> None:
    if any(os.path.lexists(f"{model_dir}/{name}") for name in (*MODEL_FILES, MANIFEST)):
        raise ExportError(
            f"{model_dir} holds a model itself. Name the folder for the versions 1/, 2/, …: the "
            "number is added for you."
        )


def _refuse_writing_into_source(job: Job, inputs: Inputs) -> None:
    if not isinstance(job.settings.source, Location):
        return
    for file in inputs.local_files([job.settings.source]):
        is_graph = file.name in MODEL_FILES
        if is_graph and Path(job.model_dir).resolve().is_relative_to(file.parent.resolve()):
            raise ExportError(
                f"{job.model_dir} lies within the source {file.parent}, which is never modified. "
                "Publish to another folder."
            )

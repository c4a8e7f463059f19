"""Runs planned jobs, on a Beam runner or in this thread, and gathers their results."""

import contextlib
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from export_pipeline import storage
from export_pipeline.isolation import debugging
from export_pipeline.pipeline import steps
from export_pipeline.pipeline.coordinator import Coordinator
from export_pipeline.plan.job import Job
from export_pipeline.plan.result import Result, Watcher
from export_pipeline.runners import Runner
from export_pipeline.transforms.errors import ExportError, UsageError, brief
from export_pipeline.versions.scratch import scratch_area


def launch(
    jobs: Sequence[Job], home: str, runner: Runner | None, watcher: Watcher
) -> dict[str, Result]:
    """Returns each job's result by its id. Without a runner, Beam is not used."""
    results: dict[str, Result] = {}
    problem = ExportError("The runner ended without a result for it. See its logs.")
    try:
        if runner and runner.template:
            return _write_template(jobs, home, runner)
        with scratch_area(home) as staging:
            elsewhere = bool(runner and not runner.in_process)
            jobs = [replace(job, staging=staging, runs_elsewhere=elsewhere) for job in jobs]
            coordinator = Coordinator(staging, watcher, jobs)
            results = coordinator.results
            with coordinator.opened():
                if runner is None:
                    _run_here(coordinator)
                elif runner.in_process:
                    _run_on_threads(coordinator, runner)
                else:
                    _run_on_workers(coordinator, runner)
    except UsageError:
        raise
    except ExportError as error:
        problem = error
    return {job.id: results.get(job.id) or job.failing(problem).outcome for job in jobs}


def _run_here(coordinator: Coordinator) -> None:
    for job in coordinator.take():
        for step in steps.STEPS:
            job = step(job)
        steps.finish(job)


def _run_on_threads(coordinator: Coordinator, runner: Runner) -> None:
    steps.start_children()
    from export_pipeline.pipeline.beam_transforms import add_queue

    threads = min(len(coordinator.jobs), runner.threads)
    pipeline = runner.pipeline(threads)
    add_queue(pipeline, coordinator.staging, threads)
    _run(pipeline, runner)


def _run_on_workers(coordinator: Coordinator, runner: Runner) -> None:
    def look() -> None:
        with contextlib.suppress(storage.StorageError):  # The last look decides.
            coordinator.collect()

    pipeline = _pipeline_of(coordinator.jobs, runner)[0]
    try:
        _run(pipeline, runner, look)
    except ExportError:
        coordinator.collect()
        raise
    coordinator.collect()


def _write_template(jobs: Sequence[Job], home: str, runner: Runner) -> dict[str, Result]:
    """The job will run when we are gone, so what it needs in staging is there to stay."""
    staging = storage.join(home, f".template-{uuid.uuid4().hex}")
    jobs = [replace(job, staging=staging, runs_elsewhere=True) for job in jobs]
    pipeline, jobs = _pipeline_of(jobs, runner)
    _run(pipeline, runner)
    reason = f"written to the template {runner.template}"
    return {job.id: job.result or job.ending("planned", reason=reason).outcome for job in jobs}


def _pipeline_of(jobs: Sequence[Job], runner: Runner) -> tuple[Any, Sequence[Job]]:
    from export_pipeline.pipeline.beam_transforms import add_jobs
    from export_pipeline.pipeline.upload import Uploader

    pipeline = runner.pipeline()
    if not runner.shared_disk:
        jobs = list(map(Uploader(jobs[0].staging).upload, jobs))
    add_jobs(pipeline, jobs)
    return pipeline, jobs


def _run(pipeline: Any, runner: Runner, meanwhile: Callable[[], None] = lambda: None) -> None:
    if error := runner.outcome(pipeline, meanwhile).exception():
        debugging.show_traceback(error)
        raise ExportError(
            f"{runner.name} failed: {brief(error).rstrip('.')}. Check that it can be reached and "
            "that its workers have export-pipeline installed; --debug shows more."
        ) from error

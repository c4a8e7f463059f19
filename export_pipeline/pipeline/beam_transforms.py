"""The stages as Beam transforms.

The pipeline is one straight line, because Dask runs only one branch and mixes up tagged outputs.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from export_pipeline import storage
from export_pipeline.config.loading import settings_from
from export_pipeline.config.settings import Settings
from export_pipeline.pipeline import steps
from export_pipeline.pipeline.coordinator import Coordinator
from export_pipeline.plan.job import Job, RunOptions
from export_pipeline.plan.planner import JobPlanner, analysed, new_job
from export_pipeline.plan.result import Result
from export_pipeline.storage.locations import AnyLocation
from export_pipeline.transforms.errors import ExportError

_NAMESPACE = "export_pipeline"


class ExportModels(beam.PTransform):
    """Exports models within your own pipeline: settings in, one `Result` for each out.

    An element is a dict with the keys of one export in a config. It is published under
    `output`/NAME, at most once however often the runner retries it. Bad settings and failed exports
    come out as results with the status `failed`, and never fail the pipeline. Every worker must be
    able to reach `output` and the files that the settings name; relative paths start at `base`.
    """

    def __init__(
        self, output: AnyLocation, *, force: bool = False, base: AnyLocation = "."
    ) -> None:
        super().__init__()
        self._output = storage.absolute(output)
        self._base = str(Path(base).absolute())
        self._run_options = RunOptions(force=force, import_path=(self._base,))

    def expand(self, exports: beam.PCollection) -> beam.PCollection:
        jobs = (
            exports
            | "Plan" >> beam.Map(_plan, self._output, self._base, self._run_options)
            # This fixes each job's id before any retry, and spreads the jobs over the workers.
            | "Spread" >> beam.Reshuffle()
        )
        return _through_stages(jobs) | "Results" >> beam.Map(_result)


def add_jobs(pipeline: beam.Pipeline, jobs: Sequence[Job]) -> None:
    """Makes `pipeline` run planned jobs, on workers anywhere."""
    _through_stages(pipeline | "Jobs" >> beam.Create(jobs))


def add_queue(pipeline: beam.Pipeline, staging: str, threads: int) -> None:
    """Makes `pipeline` run the jobs of this process's `Coordinator`.

    The local runner deals out its elements up front, so one slow export would hold back those
    behind it. Here it deals one element to each thread, which then takes jobs as it becomes free.
    """
    workers = pipeline | "Threads" >> beam.Create([staging] * threads)
    _through_stages(workers | "Jobs" >> beam.FlatMap(_take))


def _through_stages(jobs: beam.PCollection) -> beam.PCollection:
    for step in steps.STEPS:
        jobs = jobs | step.name.title() >> beam.Map(_run_step, step.name)
    return jobs | "Finish" >> beam.Map(_finish)


def _take(staging: str) -> Iterator[Any]:
    return Coordinator.at(staging).take()


def _plan(export: Any, output: str, base: str, run_options: RunOptions) -> Any:
    if isinstance(export, Settings):
        export = export.model_dump(by_alias=True, exclude_unset=True)
    try:
        settings = settings_from(export, base)
    except ExportError as error:
        name = export.get("name", "") if isinstance(export, Mapping) else ""
        return Result(str(name), "failed", error=str(error), cause="error")
    job = new_job(settings, storage.join(output, settings.name), run_options)
    job = JobPlanner().plan(*analysed([job], output))
    return replace(job, staging=output)


def _run_step(job: Any, name: str) -> Any:
    step = next(step for step in steps.STEPS if step.name == name)
    if isinstance(job, Result) or not step.applies_to(job):
        return job
    started = time.monotonic()
    done = step(job)
    milliseconds = round(1000 * (time.monotonic() - started))
    Metrics.distribution(_NAMESPACE, f"{name}_milliseconds").update(milliseconds)
    if done.result and done.result.status == "failed" and not job.result:
        Metrics.counter(_NAMESPACE, f"{name}_failures").inc()
    return done


def _finish(job: Any) -> Any:
    Metrics.counter(_NAMESPACE, _result(job).status).inc()
    return job if isinstance(job, Result) else steps.finish(job)


def _result(job: Any) -> Any:
    return job if isinstance(job, Result) else job.result

"""A whole run: analyse, plan, launch what is left, and tell Serving."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from export_pipeline import storage
from export_pipeline.config.loading import Config
from export_pipeline.config.settings import Settings
from export_pipeline.pipeline import memory, staging, steps
from export_pipeline.pipeline.launch import launch
from export_pipeline.pipeline.watcher import Watcher
from export_pipeline.plan.job import Job, RunOptions
from export_pipeline.plan.planner import JobPlanner, analysed, new_job
from export_pipeline.plan.result import Result
from export_pipeline.runners import SHARED_DISK, Runner
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms.errors import ExportError, UsageError
from export_pipeline.transforms.progress import listening
from export_pipeline.versions import write_models_config


def run_config(
    config: Config, run_options: RunOptions, beam_options: Sequence[str], watcher: Watcher
) -> list[Result]:
    """Runs every export of a config as one Beam pipeline. The results are in the config's order."""
    runner = Runner(beam_options)
    if not runner.shared_disk and not storage.is_remote(config.output):
        raise UsageError(
            f"The workers of {runner.name} are remote, and would publish to a {config.output} of "
            "their own. Set `output` to gs:// or s3://, or if every worker shares this local disk, "
            f"at the same paths, say so with {SHARED_DISK}."
        )
    run_options = replace(run_options, import_path=(str(config.folder),))
    jobs = [
        new_job(settings, storage.join(config.output, settings.name), run_options)
        for settings in config.exports
    ]
    home = staging.home_for(config.output, workers_elsewhere=runner.kind != "local")
    jobs = _planned(jobs, config.output, beam_options, runner.in_process, watcher)
    results = _completed(jobs, home, runner, watcher)
    if run_options.dry_run or runner.template:
        return results
    return _with_models_config(config.output, results)


def run_export(
    settings: Settings, model_dir: str, run_options: RunOptions, watcher: Watcher
) -> Result:
    """Runs one export through the same stages, without Beam."""
    # A server that finds its base path empty unloads the model, so only publishing creates it.
    home = staging.home_for(model_dir, workers_elsewhere=False)
    beside = home if home != model_dir else str(Path(model_dir).parent)
    if not os.path.isdir(home):  # noqa: PTH112 (never raises)
        home = beside
    elif not run_options.dry_run and home != beside:
        staging.sweep(beside)
    jobs = _planned([new_job(settings, model_dir, run_options)], model_dir, (), True, watcher)
    return _completed(jobs, home, None, watcher)[0]


def _planned(
    jobs: list[Job], output: str, beam_options: Sequence[str], local: bool, watcher: Watcher
) -> list[Job]:
    if local and any(map(_is_sure_to_run, jobs)):
        steps.start_children()  # TensorFlow loads while the sources are being hashed.
    planner = JobPlanner()

    def plan(job: Job) -> Job:
        with listening(functools.partial(watcher.doing, job.settings.name)):
            job = planner.plan(job)
        if job.result:
            watcher.finished(job.result)
        else:
            watcher.waiting(job.settings.name)
        return job

    return in_parallel(plan, analysed(jobs, output, beam_options))


def _is_sure_to_run(job: Job) -> bool:
    is_new = not storage.is_remote(job.model_dir) and not os.path.exists(job.model_dir)  # noqa: PTH110
    return not job.run_options.dry_run and (job.run_options.force or is_new)


def _completed(jobs: list[Job], home: str, runner: Runner | None, watcher: Watcher) -> list[Result]:
    left = [job for job in jobs if not job.result]
    if not jobs[0].run_options.dry_run:
        staging.sweep(home)
    results: dict[str, Result] = {}
    if left:
        memory.budget()  # A bad setting is refused once, and not by each export.
        results = launch(left, home, runner, watcher)
    return [job.result or results[job.id] for job in jobs]


def _with_models_config(output: str, results: list[Result]) -> list[Result]:
    standing = [result for result in results if result.version is not None]
    try:
        if standing:
            write_models_config(output, [result.name for result in results])
    except ExportError as error:
        first = standing[0]
        noted = replace(first, warnings=(*first.warnings, str(error)))
        return [noted if result is first else result for result in results]
    return results

"""A whole run, for the commands and for Python: analyse, plan, launch, and tell Serving."""

import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.config import paths
from export_pipeline.config.loading import load_config, settings_from
from export_pipeline.pipeline import memory, steps
from export_pipeline.pipeline.launch import launch
from export_pipeline.plan.job import Job, RunOptions
from export_pipeline.plan.planner import JobPlanner, analysed, new_job
from export_pipeline.plan.result import Result, Watcher
from export_pipeline.runners import SHARED_DISK, Runner
from export_pipeline.storage.locations import AnyLocation, loads_from
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms.errors import ExportError, UsageError
from export_pipeline.transforms.progress import listening
from export_pipeline.transforms.traversal import map_leaves
from export_pipeline.versions import write_models_config
from export_pipeline.versions.scratch import sweep


def run_config(
    file: AnyLocation,
    only: Sequence[str],
    beam_options: Sequence[str],
    run_options: RunOptions,
    watcher: Watcher,
) -> list[Result]:
    """Runs every export of a config as one Beam pipeline. The results are in the config's order."""
    config = load_config(os.fspath(file), only=only)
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
    home = _staging_home(config.output, workers_elsewhere=runner.kind != "local")
    results = _run(jobs, config.output, home, runner, watcher)
    standing = next((result for result in results if result.version is not None), None)
    if standing and run_options.changes_store and not runner.template:
        try:
            write_models_config(
                config.output,
                [result.name for result in results],
                served_from=config.served_from,
                failed=[result.name for result in results if result.status == "failed"],
                unserved=[settings.name for settings in config.exports if not settings.served],
            )
        except ExportError as error:
            results[results.index(standing)] = standing.with_warning(str(error))
    return results


def run_export(
    keys: Mapping[str, Any], model_dir: AnyLocation, run_options: RunOptions, watcher: Watcher
) -> list[Result]:
    """Runs one export, given by its keys, through the same stages and without Beam."""
    if not os.fspath(model_dir).strip():
        raise UsageError("MODEL_DIR is empty. Name the folder to publish to.")
    if problem := paths.output_problem(os.fspath(model_dir)):
        raise UsageError(f"MODEL_DIR: {problem}.")
    model_dir = storage.absolute(paths.absolute(os.fspath(model_dir), Path.cwd()))
    given = {
        key: value if key == "args" else map_leaves(value, os.PathLike, os.fspath)
        for key, value in keys.items()
    }
    settings = settings_from({"name": "model"} | given, Path.cwd())
    if "name" not in keys:
        # Here the name is only a label, so it need not follow the rules for a config's folders.
        settings = settings.model_copy(update={"name": model_dir.rpartition("/")[2]})
    # A server that finds its base path empty unloads the model, so only publishing creates it.
    home = _staging_home(model_dir, workers_elsewhere=False)
    beside = home if home != model_dir else str(Path(model_dir).parent)
    if not os.path.isdir(home):  # noqa: PTH112 (never raises)
        home = beside
    elif run_options.changes_store and home != beside:
        sweep(beside)
    return _run([new_job(settings, model_dir, run_options)], model_dir, home, None, watcher)


def write_report(results: Sequence[Result], file: Path | None) -> None:
    if file:
        from export_pipeline.report.page import write_run_report

        write_run_report([result.for_report() for result in results], file)


def _run(
    jobs: list[Job], output: str, home: str, runner: Runner | None, watcher: Watcher
) -> list[Result]:
    watcher.planning(len(jobs))
    runs_here = (not runner or runner.in_process) and not jobs[0].run_options.dry_run
    # TensorFlow loads while the sources are being hashed.
    if runs_here and any(map(_is_sure_to_run, jobs)):
        steps.start_children()
    planner = JobPlanner(steps.start_children) if runs_here else JobPlanner()

    def plan(job: Job) -> Job:
        with listening(functools.partial(watcher.doing, job.settings.name)):
            job = planner.plan(job)
        if job.result:
            watcher.finished(job.result)
        else:
            watcher.waiting(job.settings.name)
        return job

    jobs = in_parallel(plan, analysed(jobs, output, runner.options if runner else ()))
    if jobs[0].run_options.check and (not runner or runner.kind == "local"):
        home = tempfile.gettempdir()  # A pull request's job may only be able to read the store.
    if not jobs[0].run_options.dry_run:
        sweep(home)
    results: dict[str, Result] = {}
    if left := [job for job in jobs if not job.result]:
        memory.budget()  # A bad setting is refused once, and not by each export.
        results = launch(left, home, runner, watcher)
    return [replace(job.result or results[job.id], redaction=job.redaction) for job in jobs]


def _staging_home(output: str, *, workers_elsewhere: bool) -> str:
    """On the output's own disk, publishing links files in place of copying them."""
    if storage.is_remote(output):
        return storage.join(output, ".staging") if workers_elsewhere else tempfile.gettempdir()
    return output if loads_from(output) else tempfile.gettempdir()


def _is_sure_to_run(job: Job) -> bool:
    is_new = not storage.is_remote(job.model_dir) and not os.path.exists(job.model_dir)  # noqa: PTH110
    return job.run_options.force or is_new

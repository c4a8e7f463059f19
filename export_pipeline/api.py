"""`export` and `run` for Python programs. They do what the commands of those names do."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from export_pipeline.pipeline.run import run_config, run_export, write_report
from export_pipeline.plan.job import RunOptions
from export_pipeline.plan.result import Result, Watcher
from export_pipeline.report.file import report_file
from export_pipeline.storage.locations import AnyLocation
from export_pipeline.transforms.errors import ExportError, Refused, UsageError


def export(
    source: AnyLocation | Callable[..., Any] | None,
    model_dir: AnyLocation,
    *,
    force: bool = False,
    dry_run: bool = False,
    report: AnyLocation | None = None,
    **settings: Any,
) -> Result:
    """Publishes one model as the next version in `model_dir`, or raises `ExportError`.

    `source` and `settings` are the keys of an export in a config. A builder may also be given as
    the function itself, if it lies at the top level of a file: a child process imports it.
    """
    keys = settings | {"source": _name_of(source) if callable(source) else source}
    run_options = RunOptions(force, dry_run, report_file(report, force))
    [result] = run_export(keys, model_dir, run_options, Watcher())
    write_report([result], run_options.report)
    if result.error and result.cause == "refused":
        raise Refused(result.error, result.notes.get("gate"))
    if result.error:
        raise ExportError(result.error)
    return result


def run(
    config: AnyLocation,
    *,
    only: str | Sequence[str] = (),
    force: bool = False,
    dry_run: bool = False,
    report: AnyLocation | None = None,
    beam_options: Sequence[str] = (),
) -> list[Result]:
    """Runs a config file as a Beam pipeline, and returns a result for each export, in its order.

    A failed export is a result with the status `failed`. A bad config raises `ExportError`.
    """
    names = [only] if isinstance(only, str) else only
    run_options = RunOptions(force, dry_run, report_file(report, force))
    results = run_config(config, names, beam_options, run_options, Watcher())
    write_report(results, run_options.report)
    return results


def _name_of(builder: Callable[..., Any]) -> str:
    plain = inspect.unwrap(builder) if inspect.isfunction(builder) else None
    if plain and "<" not in plain.__qualname__ and Path(plain.__code__.co_filename).is_file():
        return f"{plain.__code__.co_filename}:{plain.__qualname__}"
    raise UsageError(
        f"A {type(builder).__name__} object cannot be handed to the child process that exports it. "
        "Give a function at the top level of a file that builds the model, or save it and give "
        "the path."
    )

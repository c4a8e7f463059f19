"""`export` and `run` for Python programs. They do what the commands of those names do."""

from collections.abc import Sequence
from typing import Any

from export_pipeline.api.keys import check_paths, for_stages
from export_pipeline.pipeline.run import run_config, run_export, write_report
from export_pipeline.plan.job import RunOptions
from export_pipeline.plan.result import Result, Watcher
from export_pipeline.report.file import report_file
from export_pipeline.storage.locations import AnyLocation
from export_pipeline.transforms import temporary
from export_pipeline.transforms.errors import ExportError, Refused


def export(
    source: Any,
    model_dir: AnyLocation,
    *,
    force: bool = False,
    dry_run: bool = False,
    check: bool = False,
    report: AnyLocation | None = None,
    **settings: Any,
) -> Result:
    """Publishes one model as the next version in `model_dir`, or raises `ExportError`.

    `source` and `settings` are the keys of an export in a config. `source` may also be a Keras
    model, a tf.Module, a tf.function or a builder itself, which is traced in this process and left
    as it was. `samples` may also be an array, a dict of arrays, `(x, y)` or a tf.data.Dataset.
    """
    check_paths(model_dir=model_dir, report=report or "")
    temporary.use_plain_name()
    run_options = RunOptions(force, dry_run, report_file(report, force), check=check)
    with for_stages(settings | {"source": source}) as (keys, reworded):
        [result] = map(reworded, run_export(keys, model_dir, run_options, Watcher()))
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
    check: bool = False,
    report: AnyLocation | None = None,
    beam_options: Sequence[str] = (),
) -> list[Result]:
    """Runs a config file as a Beam pipeline, and returns a result for each export, in its order.

    A failed export is a result with the status `failed`. A bad config raises `ExportError`.
    """
    check_paths(config=config, report=report or "")
    temporary.use_plain_name()
    names = [only] if isinstance(only, str) else only
    run_options = RunOptions(force, dry_run, report_file(report, force), check=check)
    results = run_config(config, names, beam_options, run_options, Watcher())
    write_report(results, run_options.report)
    return results

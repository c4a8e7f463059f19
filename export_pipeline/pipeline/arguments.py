"""What the commands and the Python functions both do with their arguments."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.config import paths
from export_pipeline.config.loading import Config, load_config, settings_from
from export_pipeline.config.settings import Settings
from export_pipeline.plan.result import Result
from export_pipeline.storage.locations import AnyLocation
from export_pipeline.transforms.errors import UsageError


def config_file(path: AnyLocation, only: Sequence[str]) -> Config:
    return load_config(os.fspath(path), only=only, remote_glob=storage.glob)


def one_export(keys: Mapping[str, Any], model_dir: AnyLocation) -> tuple[Settings, str]:
    """The settings of an export without a config, and the absolute form of its folder."""
    if not os.fspath(model_dir).strip():
        raise UsageError("MODEL_DIR is empty. Name the folder to publish to.")
    if problem := paths.output_problem(os.fspath(model_dir)):
        raise UsageError(f"MODEL_DIR: {problem}.")
    model_dir = storage.absolute(paths.absolute(os.fspath(model_dir), Path.cwd()))
    given = {key: value if key == "args" else _as_text(value) for key, value in keys.items()}
    settings = settings_from({"name": "model"} | given, Path.cwd())
    if "name" in keys:
        return settings, model_dir
    # Here the name is only a label, so it need not follow the rules for a config's folders.
    return settings.model_copy(update={"name": model_dir.rpartition("/")[2]}), model_dir


def report_file(path: AnyLocation | None) -> Path | None:
    """Refuses, before any work is done, a place where the report could not be written."""
    if path is None:
        return None
    file = Path(storage.absolute(path))
    folder = next(folder for folder in file.parents if folder.exists())
    writable = folder.is_dir() and os.access(folder, os.W_OK)
    if storage.is_remote(path) or file.is_dir() or not writable:
        raise UsageError(f"The report cannot be written to {path}. Name a local FILE.html.")
    return file


def write_report(results: Sequence[Result], file: Path | None) -> None:
    if file:
        from export_pipeline.report.page import write_run_report

        write_run_report([result.to_json(figures=True) for result in results], file)


def _as_text(value: Any) -> Any:
    match value:
        case os.PathLike():
            return os.fspath(value)
        case dict():
            return {key: _as_text(item) for key, item in value.items()}
        case list() | tuple():
            return [_as_text(item) for item in value]
    return value

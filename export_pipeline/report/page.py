"""Writes the pages."""

import datetime
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

import export_pipeline
from export_pipeline import storage
from export_pipeline.isolation.printing import safe
from export_pipeline.report import charts, figures, markdown, quality
from export_pipeline.report.figures import Json
from export_pipeline.report.file import is_page
from export_pipeline.report.summary import Run
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.shapes import shape_text


def write_run_report(results: Sequence[Json], path: Path) -> None:
    """Writes the report of a run, from what `Result.to_json` gives for each export."""
    run = Run(results)
    _write(path, _page("run.html", run=run) if is_page(path) else markdown.summary_of(run))


def write_diff_report(diff: Json, path: Path) -> None:
    """Writes the page of a diff, from the document that `diff --json` prints."""
    marks = [
        charts.Mark(weight["name"], weight["relative_change"], "changed")
        for weight in diff["weights"]
        if weight["relative_change"] and weight["role"] != "optimizer"
    ]
    _write(path, _page("diff.html", diff=diff, plot=charts.DotPlot(marks) if marks else None))


def _page(template: str, **context: Any) -> str:
    written = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    return _environment().get_template(template).render(written=written, **context)


def _write(path: Path, text: str) -> None:
    try:
        storage.write_bytes(path, text.encode())
    except storage.StorageError as error:
        raise ExportError(
            f"The report cannot be written to {error} Give another --report."
        ) from error


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        # Escaping leaves alone the characters that reorder text or cannot be encoded.
        finalize=lambda value: safe(value) if type(value) is str else value,
    )
    environment.globals |= {"size": figures.size, "version": export_pipeline.__version__}
    environment.globals |= {"quality": quality, "loaders": figures.LOADERS}
    environment.filters |= {
        "counted": figures.counted,
        "exchange_note": figures.exchange_note,
        "images": figures.images,
        "latency_note": figures.latency_note,
        "notes": figures.notes,
        "number": figures.number,
        "outline": charts.outline,
        "percent": figures.percent,
        "shape": shape_text,
        "tensor_change": figures.tensor_change,
    }
    return environment

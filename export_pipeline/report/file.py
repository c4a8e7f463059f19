"""Where a report may be written."""

import os
from pathlib import Path

from export_pipeline import storage
from export_pipeline.storage.locations import AnyLocation
from export_pipeline.transforms.errors import UsageError

MARKDOWN_MARK = "<!-- export-pipeline report -->"
"""The first line of a report in Markdown."""

_PAGE_START, _PAGE_MARK = b"<!DOCTYPE html>", b'<p class="byline"><b>export-pipeline</b>'
_MARK_WITHIN = 1 << 16


def report_file(path: AnyLocation | None, force: bool) -> Path | None:
    """Refuses, before any work is done, a place where the report could not be written."""
    if path is None:
        return None
    file = Path(storage.absolute(path))
    folder = next(folder for folder in file.parents if folder.exists())
    writable = folder.is_dir() and os.access(folder, os.W_OK)
    if storage.is_remote(path) or (file.exists() and not file.is_file()) or not writable:
        raise UsageError(f"The report cannot be written to {path}. Name a local file.")
    if not force:
        storage.refuse_overwriting(path, "an earlier report", _is_report)
    return file


def is_page(report: Path | None) -> bool:
    """Whether this report is to be in HTML, and not in Markdown."""
    return report is not None and report.suffix.lower() not in (".md", ".markdown")


def _is_report(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(_MARK_WITHIN)
    is_page = start.startswith(_PAGE_START) and _PAGE_MARK in start
    return is_page or start.startswith(MARKDOWN_MARK.encode())

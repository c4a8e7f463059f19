"""Keeps a command from writing over a file that it did not write."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from export_pipeline.storage.files import fetch
from export_pipeline.storage.listing import path_at
from export_pipeline.storage.locations import AnyLocation, absolute
from export_pipeline.transforms.errors import ExportError, UsageError


def refuse_overwriting(location: AnyLocation, what: str, holds: Callable[[Path], bool]) -> None:
    """Raises unless there is no file to lose here, or it plainly holds `what`.

    `holds` is asked that of a local copy. A file that it cannot read is somebody else's.
    """
    file = path_at(absolute(location))
    if not file.is_file() or not file.stat().st_size:
        return
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(ExportError, OSError):
        if holds(fetch(str(file), Path(scratch), [file])):
            return
    raise UsageError(
        f"{location} exists, and does not hold {what}. Name another file, or replace it with "
        "--force."
    )

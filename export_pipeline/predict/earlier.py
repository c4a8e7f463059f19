"""Tells the answers of an earlier `predict`, which may be replaced, from any other file."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.json_rows import JsonLinesTable

_REJECTION = frozenset({"error", "line"})
_MARK = "user.export_pipeline.answers"


def mark(path: Path) -> bool:
    """Notes in an extended attribute that we wrote it. Returns whether its disk keeps those."""
    try:
        os.setxattr(path, _MARK, _state(path))
    except (OSError, AttributeError):  # Python has them only on Linux.
        return False
    return True


def holds_answers(
    file: Path, *, inputs: Collection[str], outputs: Collection[str], kept: Collection[str] = ()
) -> bool:
    """Whether it is as we marked it, or its columns are these outputs and at most those `kept`."""
    with contextlib.suppress(OSError, AttributeError):
        if os.getxattr(file, _MARK) == _state(file):
            return True
    with file.open("rb") as stream:
        is_json = stream.read(2) == b'{"'  # Answers are JSON under any suffix that is no other's.
    table = JsonLinesTable(file, None) if is_json else open_table(file, [*outputs])
    if inputs and set(table.columns) >= set(inputs):  # It could as well be labelled rows.
        return False
    columns = set(table.columns) - set(kept)
    rejection = {name for name in columns - set(outputs) if name.lstrip("_") in _REJECTION}
    answers = {n if n in outputs else re.sub(r"_\d+$", "", n) for n in columns - rejection}
    return answers == set(outputs) or (not answers and len(rejection) == len(_REJECTION))


def _state(path: Path) -> bytes:
    """An edit keeps the mark, but changes this."""
    found = path.stat()
    return f"{found.st_size} {found.st_mtime_ns}".encode()

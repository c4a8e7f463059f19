"""Each row's value in the columns that `slices` names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples import binding
from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.table import find_column

MOST_SLICES = 1000
_MISSING = "(missing)"


def read_slices(
    path: str | Path, names: Sequence[str], encoding: str | None = None
) -> dict[str, NDArray[Any]]:
    """For each name, its column as text."""
    if not names:
        return {}
    table = open_table(path, names, encoding)
    columns = {name: found for name in names if (found := find_column(name, table.columns))}
    if lacking := [name for name in names if name not in columns]:
        raise binding.mismatch(table, "slice", lacking, lacking)
    seen: dict[str, dict[str, int]] = {name: {} for name in columns}
    codes: dict[str, list[int]] = {name: [] for name in columns}
    for row in table.good_rows(list(dict.fromkeys(columns.values()))):
        for name, column in columns.items():
            value = row.values.get(column)
            cell = np.asarray(value, getattr(value, "dtype", object))  # A float32's own digits.
            if cell.size > 1:
                raise table.error(row.line, f"the slice {name!r} needs one value, not a list")
            text = _text(cell.flat[0] if cell.size else None)
            codes[name].append(seen[name].setdefault(text, len(seen[name])))
            if len(seen[name]) > MOST_SLICES:
                raise ExportError(
                    f"{path}: the slice {name!r} has over {MOST_SLICES:,} different values. Name "
                    "a column of categories, or group these into ranges."
                )
    return {name: np.array(list(seen[name]), object)[codes[name]] for name in columns}


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, float | np.floating):
        value = None if np.isnan(value) else int(value) if value.is_integer() else value
    return _MISSING if value in (None, "") else str(value)

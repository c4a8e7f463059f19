"""The columns that `--keep` carries from the input to the output."""

from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from export_pipeline.transforms.errors import UsageError
from export_pipeline.transforms.samples.parquet import ParquetTable
from export_pipeline.transforms.samples.records import RecordTable
from export_pipeline.transforms.samples.table import Table, find_column
from export_pipeline.transforms.text import suggestion


def kept_columns(words: Sequence[str], table: Table, outputs: Collection[str]) -> dict[str, str]:
    """Each column by its name in the output. A word is `COLUMN`, or `NEW=COLUMN`."""
    kept: dict[str, str] = {}
    for word in words:
        is_renamed = "=" in word[1:] and word not in table.columns
        name, old = word.split("=", 1) if is_renamed else (word, word)
        if not (column := find_column(old, table.columns)):
            hint = suggestion(old, filter(None, table.columns))
            raise UsageError(f"--keep: {table.path} has no column {old!r}. {hint}")
        if name in outputs or kept.setdefault(name, column) != column:
            raise UsageError(
                f"--keep: the answers have a column {name!r} already. Keep this one under another "
                f"name: --keep=given_{name}={old}."
            )
    return kept


def stated_type(table: Table, column: str) -> Any:
    """The Arrow type of a column, where the file has one that its rows do not show."""
    if isinstance(table.first, ParquetTable):
        return table.first.schema.field(column).type
    if isinstance(table.first, RecordTable):
        first = next(table.rows([column])).values.get(column)
        return pa.float32() if isinstance(first, float) else None
    return None

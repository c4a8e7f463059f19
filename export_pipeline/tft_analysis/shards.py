"""The data as Arrow files of a bounded size, which is what the pipeline's workers read.

Converting here means that a bad cell is reported by file and line before any job starts.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from export_pipeline.tft_analysis.columns import DTYPES, Column
from export_pipeline.tft_analysis.schemas import arrow_schema
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples import binding, cells
from export_pipeline.transforms.samples.numbers import Notation
from export_pipeline.transforms.samples.specs import BadValue
from export_pipeline.transforms.samples.table import Table, find_column

_ROWS_IN_A_BATCH = 4096
_VALUES_IN_A_BATCH = 1 << 18
_BATCHES_IN_A_SHARD = 16


def write_shards(
    tables: Iterable[Table], columns: Mapping[str, Column], used: Collection[str], folder: Path
) -> int:
    """Fills `folder`, and returns the number of rows. Columns that are not `used` are blank."""
    folder.mkdir()
    batches = (batch for table in tables for batch in _batches(table, columns, used))
    numbered = itertools.groupby(enumerate(batches), lambda pair: pair[0] // _BATCHES_IN_A_SHARD)
    rows = 0
    for number, shard in numbered:
        with (
            (folder / f"{number}.arrow").open("wb") as file,
            pa.ipc.new_file(file, arrow_schema(columns)) as writer,
        ):
            for _, batch in shard:
                writer.write_batch(batch)
                rows += batch.num_rows
    return rows


def _batches(
    table: Table, columns: Mapping[str, Column], used: Collection[str]
) -> Iterator[pa.RecordBatch]:
    found = {name: find_column(name, table.columns) for name in used}
    # Where rows name their own columns, one that is not in the first rows may still come.
    lacking = [name for name, column in found.items() if column is None]
    if lacking and table.columns and not table.rows_name_columns:
        raise ExportError(str(binding.mismatch(table, "feature", lacking, list(columns))))
    sources = {name: column or name for name, column in found.items()}
    held: dict[str, list[Any]] = {name: [] for name in used}
    rows = values = 0
    for row in table.good_rows(list(sources.values()) if table.columns else []):
        for name, source in sources.items():
            try:
                cell = _cell(row.values.get(source), columns[name], table.notations.get(source))
            except BadValue as problem:
                raise table.error(row.line, f"the feature {name!r}: {problem}") from None
            held[name].append(cell)
            values += len(cell)
        rows += 1
        if rows == _ROWS_IN_A_BATCH or values >= _VALUES_IN_A_BATCH:
            yield _batch(held, columns, rows)
            held, rows, values = {name: [] for name in used}, 0, 0
    if rows:
        yield _batch(held, columns, rows)


def _cell(value: Any, column: Column, notation: Notation | None) -> list[Any]:
    dtype = DTYPES[column.type]
    if column.type == "string" and type(value) is int:
        value = str(value)  # `schema` says that these ids are text.
    if column.shape == () and not isinstance(value, list | np.ndarray):
        scalar = cells.scalar(value, dtype, notation)
        if dtype.kind != "f" or not 3e38 < abs(scalar) < math.inf:
            return [scalar]
    if cells.is_missing(value, dtype, notation):
        return [cells.scalar(None, dtype, notation) for _ in range(column.least_size)]
    return cells.reshaped(cells.to_array(value, dtype, notation), column.shape).ravel().tolist()


def _batch(
    held: Mapping[str, list[Any]], columns: Mapping[str, Column], rows: int
) -> pa.RecordBatch:
    schema = arrow_schema(columns)
    arrays = [
        pa.array(held[field.name], field.type)
        if field.name in held
        else pa.repeat(pa.scalar(_blank(columns[field.name]), field.type), rows)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _blank(column: Column) -> list[Any]:
    """tf.Transform makes a tensor of every column, needed or not."""
    return [b"" if column.type == "string" else 0] * column.least_size

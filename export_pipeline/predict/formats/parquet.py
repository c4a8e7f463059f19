"""Parquet. Outputs keep their dtypes, and their axes become lists."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from export_pipeline.predict.answers import Answers
from export_pipeline.predict.formats.sheet import Sheet
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.writing import as_text

_BYTES_IN_A_GROUP = 8 << 20
_BATCHES_IN_A_GROUP = 1024
_MISFIT = (pa.ArrowException, OverflowError)


def write(sheet: Sheet, stream: BinaryIO) -> None:
    schema = _schema(sheet)
    with pq.ParquetWriter(stream, schema) as writer:
        group: list[pa.RecordBatch] = []
        size = 0
        for answers in sheet.read():
            if size >= _BYTES_IN_A_GROUP or len(group) >= _BATCHES_IN_A_GROUP:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
            group.append(pa.record_batch(list(_columns(sheet, answers, schema)), schema=schema))
            size += group[-1].nbytes
        writer.write_table(pa.Table.from_batches(group))


def _schema(sheet: Sheet) -> pa.Schema:
    types = {name: sheet.kept.get(name) or pa.null() for name in [*sheet.kept, *sheet.outputs]}
    ranks = dict.fromkeys(sheet.outputs, 0)
    error, line = sheet.rejection_columns()
    for answers in sheet.read():
        for name in (name for name, stated in sheet.kept.items() if stated is None):
            types[name] = _widened(types[name], answers.kept[name])
        for name, output in answers.outputs.items():
            ranks[name] = max(ranks[name], output.ndim - 1)
            types[name] = pa.binary() if types[name] == pa.binary() else _element_type(output)
        if answers.error is not None:
            types |= {error: pa.string(), line: pa.int64()}
    for name, rank in ranks.items():
        for _ in range(rank):
            types[name] = pa.list_(types[name])
    return pa.schema(types)


def _element_type(output: NDArray[Any]) -> pa.DataType:
    if output.dtype != object:
        return pa.from_numpy_dtype(output.dtype)
    with contextlib.suppress(pa.ArrowInvalid):
        return pa.array(output.ravel(), pa.binary()).cast(pa.string()).type
    return pa.binary()


def _widened(known: pa.DataType, values: list[Any]) -> pa.DataType:
    """The type that also holds these values. Failing any other, that is text."""
    try:
        schemas = [pa.schema({"": kind}) for kind in (known, pa.array(_lists(values)).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except _MISFIT:
        return pa.string()


def _columns(sheet: Sheet, answers: Answers, schema: pa.Schema) -> Iterator[pa.Array]:
    rejection = dict(zip(sheet.rejection_columns(), (answers.error, answers.lines[0]), strict=True))
    for field in schema:
        if field.name in answers.kept:
            yield _kept(field, answers.kept[field.name])
        elif field.name in answers.outputs:
            yield _nested(answers.outputs[field.name], field.type)
        elif answers.error is not None:
            yield pa.array([rejection.get(field.name)], field.type)
        else:
            yield pa.nulls(len(answers.lines), field.type)


def _kept(field: pa.Field, values: list[Any]) -> pa.Array:
    if field.type == pa.string():
        values = [None if value is None else as_text(value) for value in values]
    try:
        return pa.array(_lists(values), field.type)
    except _MISFIT as error:
        raise ExportError(
            f"No one Parquet type holds the kept column {field.name!r} ({error}). Write .jsonl."
        ) from error


def _lists(value: Any) -> Any:
    """Arrow takes arrays of one axis only."""
    is_nested = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 1)
    return [_lists(item) for item in value] if is_nested else value


def _nested(output: NDArray[Any], kind: pa.DataType) -> pa.Array:
    """A row with fewer axes than `kind` is a list of one."""
    if not pa.types.is_list(kind):
        return pa.array(output, kind)
    output = output if output.ndim > 1 else output[:, None]
    rows, length, *rest = output.shape
    items = _nested(output.reshape(rows * length, *rest), kind.value_type)
    return pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * length, items)

"""Gives raw rows the label that a transform makes of them."""

import collections
import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError, Refused, brief
from export_pipeline.transforms.samples import cells
from export_pipeline.transforms.samples.feeds import read_batches
from export_pipeline.transforms.samples.specs import BadValue, Feature, InputSpec
from export_pipeline.transforms.samples.table import Row, Table, find_column
from export_pipeline.transforms.samples.writing import as_json
from export_pipeline.transforms.tft_bundle import raw
from export_pipeline.transforms.tft_bundle.bundle import EXAMPLES_INPUT
from export_pipeline.transforms.tft_bundle.transform import Transform

_EXAMPLES = {EXAMPLES_INPUT: InputSpec(np.dtype(object), (None,))}
_MOST_CLASSES = 1000

ClassIds = Mapping[str, int]
"""The id that a vocabulary gives each class, by a digest of its name, as that is a sample's."""


def label_output(transform: Transform, label: str, table: Table, *, recoded: bool) -> str | None:
    """The transform's output that is the label of these rows, unless their own column is.

    With `recoded`, a column that the transform gives anew under its own name, as ids or scaled,
    counts in that form: it is what the model has learnt.
    """
    output = find_column(label, transform.outputs)
    if output is None or find_column(label, table.columns) is None:
        return output
    needs, tensor = transform.needs([output]), transform.outputs[output]
    if not (recoded and find_column(label, needs) and isinstance(tensor, tf.Tensor)):
        return None
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    is_changed = tensor.op.type != "Placeholder"
    return output if is_changed and all(find_column(n, table.columns) for n in needs) else None


def write_labelled(transform: Transform, output: str, table: Table, file: Path) -> ClassIds:
    """Copies `table` as JSON lines, with `output` as a column. Rows keep their numbers."""
    ids: dict[str, int] = {}
    named_by = [find_column(name, table.columns) or name for name in transform.needs([output])]
    features = {name: _feature(transform, name) for name in transform.inputs}
    dtypes = {find_column(name, table.columns): f.dtype for name, f in features.items()}
    replaced = find_column(output, table.columns)
    rows = zip(table.good_rows(table.columns), _labels(transform, output, table), strict=True)
    file.parent.mkdir(parents=True)
    # The byte-order mark overrides an `encoding` that is meant for the original.
    with file.open("w", encoding="utf-8-sig") as stream:
        written, has_ids = 0, transform.looks_up(output)
        for row, label in rows:
            values = dict.fromkeys(table.columns) | _parsed(row, table, dtypes)
            line = as_json(values | {replaced or output: label})
            stream.write("\n" * (row.line - written - 1) + line + "\n")
            written = row.line
            if has_ids and not np.ndim(label) and 0 <= label < _MOST_CLASSES:
                name = as_json([np.ravel(np.array(values.get(c), object)) for c in named_by])
                ids[hashlib.sha256(name.encode()).hexdigest()[:12]] = int(label)
    # A vocabulary may give any number of unknown names one id, which is then no class.
    names = collections.Counter(ids.values())
    return {name: number for name, number in ids.items() if names[number] == 1}


def moved_ids(old: ClassIds, new: ClassIds) -> dict[int, int]:
    """For each class that has another id than before, the old one by the new."""
    return {new[name]: old[name] for name in old.keys() & new.keys() if old[name] != new[name]}


def _labels(transform: Transform, output: str, table: Table) -> Iterator[Any]:
    if not isinstance(transform.outputs[output], tf.Tensor):
        raise ExportError(
            f"The label {output!r} is sparse or ragged. Make it dense in the transform."
        )
    if transform.uses_files(output):  # These calls are not confined.
        raise Refused(
            f"The transform reads or writes files to make the label {output!r}, so it is not run. "
            "Put the label in the samples, under another name."
        )
    needs, apply = transform.needs([output]), transform.pruned([output])
    features = {name: _feature(transform, name) for name in needs}
    parsers = {name: raw.RawFeature(name, transform.inputs[name]) for name in needs}
    for batch in read_batches(table.location, _EXAMPLES, None, features, 256, table.encoding):
        try:
            labels = apply(raw.from_examples(parsers, batch.inputs[EXAMPLES_INPUT]))[output].numpy()
        except tf.errors.OpError as error:
            raise ExportError(
                f"The transform cannot make the label {output!r} of {table.path}: {brief(error)}"
            ) from error
        labels = labels.astype(np.int64) if labels.dtype == bool else labels
        yield from labels[:, 0] if labels.shape[1:] == (1,) else labels


def _feature(transform: Transform, name: str) -> Feature:
    tensor = transform.inputs[name]
    is_list = not isinstance(tensor, tf.Tensor) or not tensor.shape[1:].is_fully_defined()
    shape = None if is_list else tuple(tensor.shape[1:])
    return Feature(np.dtype(tensor.dtype.as_numpy_dtype), shape, required=not is_list)


def _parsed(row: Row, table: Table, dtypes: dict[str | None, np.dtype[Any]]) -> dict[str, Any]:
    """How a CSV file writes its numbers and gaps is known only here."""
    values = dict(row.values)
    for column in values.keys() & dtypes.keys() & table.notations.keys():
        value, dtype, notation = values[column], dtypes[column], table.notations[column]
        with contextlib.suppress(BadValue):  # It is an error only if the model takes this column.
            is_missing = cells.is_missing(value, dtype, notation)
            values[column] = None if is_missing else cells.to_array(value, dtype, notation)
    return values

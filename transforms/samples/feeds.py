"""Rows, batched to fit a signature."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples import binding, cells
from export_pipeline.transforms.samples.files import IMAGE_BYTES, SampleFiles
from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.images import FOLDER, IMAGE, ImageTable
from export_pipeline.transforms.samples.label import Label
from export_pipeline.transforms.samples.numbers import is_missing_number
from export_pipeline.transforms.samples.records import RecordTable, serialized_example
from export_pipeline.transforms.samples.specs import BadValue, Batch, Feature, InputSpec, dtype_text
from export_pipeline.transforms.samples.table import UNNAMED, Row, Table, find_column
from export_pipeline.transforms.shapes import shape_text

_TEXT = np.dtype(object)
_FLOAT: np.dtype[Any] = np.dtype(np.float64)
_MOST_BATCH_BYTES = 64 << 20


def read_batches(
    path: str | Path,
    inputs: Mapping[str, InputSpec],
    label: str | None = None,
    features: Mapping[str, Feature] | None = None,
    batch_size: int = 32,
    encoding: str | None = None,
) -> Iterator[Batch]:
    """Streams a file as calls of a signature. The first row that does not fit is an ExportError.

    `features` are those that the signature parses out of its tf.Example input, if it has one.
    """
    if list(inputs) == [IMAGE_BYTES] and (pixels := _pixels_in(path, encoding)):
        yield from _as_image_files(path, pixels, label, batch_size, encoding)
        return
    table, feeder = open_feeder(path, inputs, label, features, encoding)
    if not feeder.by_row(table):
        yield feeder.whole(table)
        return

    def fitted(row: Row) -> Fitted:
        try:
            return feeder.fit(row)
        except BadValue as problem:
            raise table.error(row.line, problem) from None

    batches = map(feeder.batch, feeder.groups(map(fitted, table.rows(feeder.columns)), batch_size))
    if (first := next(batches, None)) is None:
        raise table.no_rows()
    yield first
    yield from batches


def _pixels_in(path: str | Path, encoding: str | None) -> Mapping[str, Any]:
    """The notes on `serving_images`, if these rows hold no files and are for the model's own."""
    if not (isinstance(path, SampleFiles) and "input" in path.images):
        return {}
    table = open_table(path, [IMAGE_BYTES, path.images["input"]], encoding)
    has_files = isinstance(table, ImageTable) or find_column(IMAGE_BYTES, table.columns)
    return {} if has_files else path.images


def _as_image_files(
    path: str | Path, notes: Mapping[str, Any], label: str | None, size: int, encoding: str | None
) -> Iterator[Batch]:
    from export_pipeline.transforms.samples.pixels import Recipe, layout_of

    spec = InputSpec(np.dtype(notes["dtype"]), notes["shape"] and tuple(notes["shape"]))
    layout, recipe = layout_of(spec), Recipe.of(notes)
    assert layout
    for batch in read_batches(path, {notes["input"]: spec}, label, None, size, encoding):
        (pixels,) = batch.inputs.values()
        yield replace(batch, inputs={IMAGE_BYTES: recipe.files(pixels, layout)})


def open_feeder(
    path: str | Path,
    inputs: Mapping[str, InputSpec],
    label: str | None,
    features: Mapping[str, Feature] | None,
    encoding: str | None,
) -> tuple[Table, "Feeder"]:
    table = open_table(path, [*inputs, *(features or ()), *filter(None, [label])], encoding)
    return table, Feeder(table, inputs, label, features)


class Fitted(NamedTuple):
    """A row's arrays. Those in `complete` are a whole input; the rest lack the batch axis."""

    line: int
    arrays: dict[str, NDArray[Any]]
    complete: frozenset[str]
    label: Any


class Feeder:
    """Fits the rows of one table to one signature. It holds no file, so it can go to a worker."""

    def __init__(
        self,
        table: Table,
        inputs: Mapping[str, InputSpec],
        label: str | None = None,
        features: Mapping[str, Feature] | None = None,
    ) -> None:
        if not table.columns and next(table.good_rows(()), None) is None:
            raise table.no_rows()
        self._inputs, self._features = dict(inputs), dict(features or {})
        self._notations, self._omits_missing = table.notations, table.omits_missing
        self._label = label and find_column(label, table.columns)
        if label and not self._label:
            raise ExportError(str(binding.mismatch(table, "label", [label], list(inputs))))
        self._bound: Mapping[str, str | list[str]] = {}
        self._example_input = self._input_for_examples(table)
        self._images: Mapping[str, Any] | None = None
        self._classes = (
            table.classes if isinstance(table, ImageTable) and self._label == FOLDER else {}
        )
        if isinstance(table, ImageTable) and len(inputs) == 1 and not self._example_input:
            self._images, self._bound = table.location.images, dict.fromkeys(inputs, IMAGE)
        elif not self._example_input:
            slices = label.slices if isinstance(label, Label) else ()
            self._bound = binding.columns_for_inputs(table, inputs, self._label, slices)
        elif not isinstance(table.first, RecordTable):
            self._bound = binding.columns_for_features(table, self._features)
        named = [[column] if isinstance(column, str) else column for column in self._bound.values()]
        self.columns = list(dict.fromkeys(itertools.chain(*named, filter(None, [self._label]))))
        self._fixed_sizes = {spec.shape[0] for spec in inputs.values() if spec.shape} - {None}

    def _input_for_examples(self, table: Table) -> str | None:
        """The input that takes each row as one serialized record, if there is one."""
        if [spec.dtype for spec in self._inputs.values()] != [_TEXT]:
            return None
        (name,) = self._inputs
        has_column = find_column(name, table.columns) is not None
        if isinstance(table.first, RecordTable):
            return name if self._features or not has_column else None
        ready = (has_column and name not in self._features) or list(table.columns) == [UNNAMED]
        return name if self._features and not ready else None

    def by_row(self, table: Table) -> bool:
        """False for arrays that only make sense together, such as the parts of a sparse tensor."""
        if self._example_input or not all(isinstance(c, str) for c in self._bound.values()):
            return True
        lengths = table.lengths([str(column) for column in self._bound.values()])
        if len(set(lengths.values())) > 1 or None in lengths.values():
            return False
        leading = {spec.shape[:1] for spec in self._inputs.values() if spec.shape is not None}
        return not (lengths and len(leading) > 1 and self._fits_whole(table))

    def _fits_whole(self, table: Table) -> bool:
        try:
            self.whole(table)
        except ExportError:
            return False
        return True

    def whole(self, table: Table) -> Batch:
        """The entire file as one call."""
        stored, arrays = table.whole(self.columns), {}
        for name, spec in self._inputs.items():
            try:
                arrays[name] = cells.to_array(stored[str(self._bound[name])], spec.dtype, None)
                if not cells.fits(arrays[name].shape, spec.shape):
                    raise BadValue(f"it has shape {shape_text(arrays[name].shape)}")
            except BadValue as problem:
                raise ExportError(f"{table.path}: {self._about(name, problem)}.") from None
        labels = np.atleast_1d(stored[self._label]) if self._label else None
        return Batch(arrays, None if labels is None else _labels(list(labels)), ())

    def fit(self, row: Row) -> Fitted:
        """Raises BadValue."""
        if row.problem:
            raise BadValue(row.problem)
        arrays, complete = {}, set()
        for name, spec in self._inputs.items():
            value = self._value(row, name)
            try:
                arrays[name], is_complete = _shaped(self._array(value, name), spec)
            except BadValue as problem:
                raise BadValue(self._about(name, problem)) from None
            complete.update([name] * is_complete)
        return Fitted(row.line, arrays, frozenset(complete), self._label and self._label_in(row))

    def _about(self, name: str, problem: BadValue) -> str:
        spec = self._inputs[name]
        return f"the input {name!r} is {dtype_text(spec.dtype)} {shape_text(spec.shape)}: {problem}"

    def _value(self, row: Row, name: str) -> Any:
        if self._example_input:
            return self._example(row) if row.record is None else row.record
        column = self._bound[name]
        if isinstance(column, str):
            return self._cell(row, column)
        return [self._cell(row, element) for element in column]

    def _array(self, value: Any, name: str) -> NDArray[Any]:
        dtype, column = self._inputs[name].dtype, self._bound.get(name, UNNAMED)
        if self._images is not None:
            from export_pipeline.transforms.samples.pixels import Recipe  # It needs TensorFlow.

            value = Recipe.of(self._images).row(value, self._inputs[name])
        if isinstance(column, str):
            return cells.to_array(value, dtype, self._notations.get(column))
        if self._notations:
            pairs = zip(value, column, strict=True)
            value = [cells.scalar(cell, dtype, self._notations[own]) for cell, own in pairs]
        return cells.to_array(value, dtype, None)

    def _cell(self, row: Row, column: str, optional: bool = False) -> Any:
        if column in row.values:
            return row.values[column]
        if (spelled := find_column(column, row.values)) is not None:
            return row.values[spelled]
        if optional or self._omits_missing:
            return None
        raise BadValue(
            f"it has no {column!r}" if column else "it is not a bare value like the rest"
        )

    def _example(self, row: Row) -> bytes:
        found = {}
        for name, column in self._bound.items():
            feature, value = self._features[name], self._cell(row, str(column), optional=True)
            notation = self._notations.get(str(column))
            if not feature.required and cells.is_missing(value, feature.dtype, notation):
                continue
            try:
                array = cells.to_array(value, feature.dtype, notation)
                found[name] = cells.reshaped(array, feature.shape)
            except BadValue as problem:
                raise BadValue(f"the feature {name!r}: {problem}") from None
        return serialized_example(found)

    def _label_in(self, row: Row) -> Any:
        value = self._cell(row, str(self._label))
        notation = self._notations.get(str(self._label))
        dtype = _FLOAT if notation and notation.only_numbers else _TEXT
        if cells.is_missing(value, dtype, notation):
            raise BadValue(f"the label {self._label!r} is missing. Fill it in, or drop the row")
        if self._classes:
            return self._classes[value]
        # An array's type was chosen; text and JSON only spell a label, which may be a number.
        if isinstance(value, np.generic | np.ndarray) or not isinstance(value, str | float):
            return value
        if isinstance(value, str) and value.isalpha():
            return {"true": 1, "false": 0}.get(value.lower(), value) if notation else value
        if isinstance(value, str) and is_missing_number(value):
            return value
        for dtype in (np.dtype(np.int64), _FLOAT):
            with contextlib.suppress(BadValue):
                return cells.to_array(value, dtype, notation)
        return value

    def groups(self, rows: Iterable[Fitted], size: int) -> Iterator[list[Fitted]]:
        """Neighbouring rows of one shape, a batch at a time. Rows are never padded."""
        size = min(filter(None, self._fixed_sizes), default=size)
        group: list[Fitted] = []
        for row in rows:
            if group and _shapes(row) != _shapes(group[0]):
                yield group
                group = []
            group.append(row)
            heavy = len(group) * sum(a.nbytes for a in row.arrays.values()) > _MOST_BATCH_BYTES
            if row.complete or len(group) >= size or (heavy and not self._fixed_sizes):
                yield group
                group = []
        if group:
            yield group

    def batch(self, rows: Sequence[Fitted]) -> Batch:
        """One call, of rows that `groups` put together."""
        first, inputs = rows[0], {}
        stacked = [spec for name, spec in self._inputs.items() if name not in first.complete]
        size = max([len(rows), *(spec.shape[0] or 0 for spec in stacked if spec.shape)])
        for name, spec in self._inputs.items():
            if name in first.complete:
                inputs[name] = first.arrays[name]
                continue
            filler = [rows[-1]] * (((spec.shape and spec.shape[0]) or size) - len(rows))
            inputs[name] = np.stack([row.arrays[name] for row in (*rows, *filler)])
        labels = _labels([row.label for row in rows]) if self._label else None
        # A whole input's first axis may be the batch's, and then no row is a mere copy.
        is_whole = any(inputs[name].shape[:1] == (size,) for name in first.complete)
        padding = 0 if is_whole else size - len(rows)
        return Batch(inputs, labels, tuple(row.line for row in rows), padding)


def _shapes(row: Fitted) -> tuple[Any, ...]:
    return (row.complete, *(array.shape for array in row.arrays.values()))


def _shaped(array: NDArray[Any], spec: InputSpec) -> tuple[NDArray[Any], bool]:
    """`array` as one row of the input, or else as all of it; and whether it is the latter."""
    if spec.shape is None or (len(spec.shape) == 1 and not array.ndim):
        return array, False
    if spec.shape == ():
        return cells.reshaped(array, ()), True
    has_no_batch_axis = spec.shape[0] is not None or len(spec.shape) == 1
    if has_no_batch_axis and cells.fits(array.shape, spec.shape) and len(array) != 1:
        return array, True
    return cells.reshaped(array, spec.shape[1:]), False


def _labels(values: list[Any]) -> NDArray[Any]:
    if any(isinstance(value, str | bytes) for value in values):
        texts = [value if isinstance(value, bytes) else str(value).encode() for value in values]
        return np.array([bytes(text) for text in texts], object)
    try:
        return np.array(values)
    except ValueError as error:
        raise ExportError("The labels differ in shape. Give each row one label.") from error

"""Writes arrays and datasets to files, which every stage reads as it does any other samples.

They are taken as Keras's `fit` takes them: `x`, `(x, y)` or `(x, y, weights)`.
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from numpy.typing import NDArray

from export_pipeline.transforms.errors import UsageError, brief

MAX_ROWS = 1_000_000
MAX_BYTES = 4 << 30
_UNNAMED, _LABEL = "arr_0", "label"

Batch = dict[str, NDArray[Any]]
Inputs = Mapping[str, tf.TensorSpec]


def write_samples(
    samples: Any, label: str | None, inputs_of: Callable[[str | None], Inputs], folder: Path
) -> dict[str, Any]:
    """Returns the settings `samples` and `label`. `inputs_of` gives the inputs of a signature."""
    by_signature = isinstance(samples, Mapping) and (
        "serving_default" in samples
        or any(
            isinstance(v, str | os.PathLike | Mapping | tf.data.Dataset) for v in samples.values()
        )
    )
    files: dict[str | None, Any] = {}
    for number, (signature, rows) in enumerate(
        samples.items() if by_signature else [(None, samples)]
    ):
        if isinstance(rows, str | os.PathLike):
            files[signature] = rows
            continue
        reader = _Reader(label, functools.partial(inputs_of, signature))
        files[signature] = _write(list(reader.batches(rows)), folder / f"samples-{number}")
        label = reader.label
    return {"samples": files if by_signature else files[None], "label": label}


class _Reader:
    """Names the parts of samples. `inputs` traces the model, so it is asked only in doubt."""

    def __init__(self, label: str | None, inputs: Callable[[], Inputs]) -> None:
        self.label, self._inputs = label, functools.cache(inputs)

    def batches(self, samples: Any) -> Iterator[Batch]:
        if not isinstance(samples, tf.data.Dataset):
            yield _arrays(self._columns(samples))
            return
        advice = "Give a part of it, with `dataset.take(N)`."
        if samples.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise UsageError(f"`samples` is a dataset that never ends. {advice}")
        if not self._is_batched(self._columns(samples.element_spec)):
            samples = samples.batch(1)
        rows = size = 0
        try:
            for element in samples:
                yield (batch := _arrays(self._columns(element)))
                rows += len(next(iter(batch.values())))
                size += sum(array.nbytes for array in batch.values())
                if rows > MAX_ROWS or size > MAX_BYTES:
                    limit = f"{MAX_ROWS:,} rows or {MAX_BYTES >> 30} GiB"
                    raise UsageError(f"`samples` is over the limit of {limit}. {advice}")
        except tf.errors.OpError as error:
            raise UsageError(f"The dataset in `samples` cannot be read: {brief(error)}") from error

    def _columns(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, tuple) or not 0 < len(value) <= 3 or self._is_inputs(value):
            return self._features(value)
        columns = self._features(value[0])
        targets = list(value[1].values()) if value[1:] and _has_names(value[1]) else []
        if len(targets) > 1:
            return dict(value[1]) | columns
        if value[1:]:
            self.label = self.label or _LABEL
            return {self.label: targets[0] if targets else value[1]} | columns
        return columns

    def _features(self, value: Any) -> dict[str, Any]:
        if _has_names(value):
            return {str(name): column for name, column in value.items()}
        if self._is_inputs(value):
            return dict(zip(self._inputs(), value, strict=True))
        return {_UNNAMED: value}

    def _is_inputs(self, value: Any) -> bool:
        """Whether it is one array for each input of a model that has several."""
        if not isinstance(value, list | tuple):
            return False
        are_arrays = all(hasattr(item, "dtype") for item in value)
        return are_arrays and 1 < len(value) == len(self._inputs())

    def _is_batched(self, specs: Mapping[str, Any]) -> bool:
        for name, spec in specs.items():
            if not isinstance(spec, tf.TensorSpec):
                raise _not_an_array(name)
        shapes = {name: spec.shape for name, spec in specs.items() if spec.shape.rank is not None}
        if any(shape.rank == 0 for shape in shapes.values()):
            return False
        if len(sizes := {shape[0] for shape in shapes.values()} - {None}) > 1:
            return False
        if not sizes and len(specs) > 1:
            return True
        inputs = self._inputs()
        wanted = dict(inputs) | (
            {_UNNAMED: next(iter(inputs.values()))} if len(inputs) == 1 else {}
        )
        rows = {name: wanted[name].shape[1:] for name in shapes.keys() & wanted.keys()}
        # A vector for an input of [batch, 1] is a batch of single values.
        return not any(
            row.rank and row.as_list() != [1] and row.is_compatible_with(shapes[name])
            for name, row in rows.items()
        )


def _has_names(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "columns")  # As a DataFrame has.


def _not_an_array(name: str) -> UsageError:
    what = "it" if name == _UNNAMED else repr(name)
    return UsageError(
        f"`samples`: {what} is not an array with one entry for each row. Give an array, a dict of "
        "arrays or a tf.data.Dataset of dense tensors."
    )


def _arrays(columns: Mapping[str, Any]) -> Batch:
    batch = {}
    for name, column in columns.items():
        try:
            batch[name] = np.asarray(column)
        except ValueError:  # Its rows differ in length.
            batch[name] = np.fromiter(column, object)
        if not batch[name].ndim:
            raise _not_an_array(name)
    if len({len(array) for array in batch.values()}) > 1:
        named = {"x" if name == _UNNAMED else name: array for name, array in batch.items()}
        counts = ", ".join(f"{name!r} has {len(array)} rows" for name, array in named.items())
        raise UsageError(f"`samples` differ in length: {counts}. Give each one value for each row.")
    return batch


def _write(batches: list[Batch], stem: Path) -> Path:
    if not any(len(array) for batch in batches for array in batch.values()):
        raise UsageError("`samples` is empty. Give at least one row.")
    columns = {name: [batch[name] for batch in batches] for name in batches[0]}
    # `savez` takes the names as keywords, beside two of its own.
    if all(map(_is_one_block, columns.values())) and not {"file", "allow_pickle"} & columns.keys():
        arrays: dict[str, Any] = {name: np.concatenate(parts) for name, parts in columns.items()}
        np.savez(file := stem.with_suffix(".npz"), **arrays)
        return file
    # An .npz holds neither rows of several lengths, nor bytes that end in zeros.
    table = {}
    for name, parts in columns.items():
        try:
            table[name] = pa.array(
                [row for part in parts for row in part.tolist()], from_pandas=True
            )
        except pa.ArrowException as error:
            raise UsageError(
                f"`samples`: {name!r} is neither numbers nor text: {error}."
            ) from error
    with (file := stem.with_suffix(".parquet")).open("wb") as stream:
        pq.write_table(pa.table(table), stream, compression="none")
    return file


def _is_one_block(parts: list[NDArray[Any]]) -> bool:
    return parts[0].dtype.kind in "biufcSU" and len({part.shape[1:] for part in parts}) == 1

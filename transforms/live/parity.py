"""The gate as a test helper."""

import copy
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.gate import measures
from export_pipeline.transforms.gate.compare import compare
from export_pipeline.transforms.gate.kinds import Kind
from export_pipeline.transforms.gate.limits import Limit, Limits
from export_pipeline.transforms.live.calling import LiveModel
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import dense_arrays
from export_pipeline.transforms.samples.feeds import read_batches
from export_pipeline.transforms.samples.specs import InputSpec
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.shapes import sizes_of
from export_pipeline.transforms.tracing.naming import output_names

_BARE = "output_0"


def assert_parity(
    source: Any,
    target: Any,
    samples: Any,
    *,
    max_error: Limit = None,
    min_agreement: Limit = None,
    atol: float | None = None,
    rtol: float | None = None,
    label: str | None = None,
    max_accuracy_drop: float | None = None,
    outputs: Mapping[str, Kind] | None = None,
) -> None:
    """Raises `AssertionError` unless `target` answers `samples` as `source` does.

    Args:
        source, target: callables, Keras models, modules with one `tf.function`, loaded
            SavedModels, or paths of SavedModels.
        samples: one batch (an array, a dict of named inputs, or a tuple of arguments), a list or
            dataset of batches, or the path of a sample file.
        max_error: bounds max|target - source| / max|source| for each float output. The default is
            1e-5, or no bound if `atol` or `rtol` is given.
        min_agreement: bounds the share of equal values and of equal top classes. The default is 1.
        atol, rtol: bound each float, as |target - source| <= atol + rtol * |source|.
        label, max_accuracy_drop: the entry of each dict that holds its labels, and a bound.
        outputs: what an output is, where the gate should not guess.
    """
    __tracebackhide__ = True
    if max_accuracy_drop is not None and not label:
        raise ValueError("max_accuracy_drop needs a label.")
    models = LiveModel(source), LiveModel(target)
    calls, wanted, got = [], [], []
    for batch, call in _batches(samples, label, models):
        before, after = _aligned(*(_named(model.call(_fresh(batch))) for model in models))
        calls.append(call)
        wanted.append(before)
        got.append(after)
    if not calls:
        raise ValueError("There are no samples, so nothing was compared.")

    is_elementwise = atol is not None or rtol is not None
    limits = Limits(max_error, min_agreement, max_accuracy_drop, kinds=outputs or {})
    if is_elementwise:
        limits = replace(limits, default_error=math.inf)
    limits.check_names(("", name) for name in wanted[0])
    verdict = compare(calls, wanted, got, limits)
    failures = verdict.failures
    if is_elementwise and verdict.figures:
        failures += _elementwise_failures(wanted, got, atol or 0.0, rtol or 0.0)
    if max_accuracy_drop is not None and not verdict.accuracy:
        failures.append(f"No output predicts the label {label!r}.")
    if not failures and not any(figure.measured for figure in verdict.figures):
        failures.append("The source gives no finite value, so nothing was compared.")
    if failures:
        raise AssertionError("\n  ".join(["The target does not answer as the source:", *failures]))


def _batches(
    samples: Any, label: str | None, models: Sequence[LiveModel]
) -> Iterator[tuple[Any, Call]]:
    """Each batch of inputs, with a call that holds only its labels and padding."""
    if isinstance(samples, str | os.PathLike):
        yield from _file_batches(os.fspath(samples), label, models)
        return
    if isinstance(samples, list):
        # A list of numbers, texts or lists is one array, written out.
        is_several = all(isinstance(s, Mapping | tuple) or hasattr(s, "shape") for s in samples)
    else:
        is_several = isinstance(samples, tf.data.Dataset | Iterator)
    for batch in samples if is_several else [samples]:
        if not label:
            yield batch, Call("", {})
        elif isinstance(batch, Mapping) and label in batch:
            inputs = {name: value for name, value in batch.items() if name != label}
            yield inputs, Call("", {}, np.atleast_1d(batch[label]))
        else:
            raise ValueError(f"The samples have no label {label!r}. Give dicts that hold it.")


def _file_batches(
    path: str, label: str | None, models: Sequence[LiveModel]
) -> Iterator[tuple[Any, Call]]:
    if known := models[0].specs or models[1].specs:
        specs = {name: _input_spec(tensor) for name, tensor in known.items()}
        for batch in read_batches(path, specs, label):
            yield batch.inputs, Call("", {}, batch.labels, len(batch.lines) or 1, batch.padding)
    elif path.lower().endswith(".npz"):
        with np.load(path) as arrays:
            yield from _batches(dict(arrays), label, models)
    else:
        raise ValueError(f"Neither model has an input signature by which to read {path}.")


def _input_spec(tensor: Any) -> InputSpec:
    sizes = sizes_of(tf.TensorShape(tensor.shape))
    return InputSpec(np.dtype(tf.as_dtype(tensor.dtype).as_numpy_dtype), sizes)


def _fresh(batch: Any) -> Any:
    """A copy, so that a function which writes to its input does not change the other's."""
    if isinstance(batch, Mapping):
        return {name: _fresh(value) for name, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(_fresh, batch))
    if isinstance(batch, list):
        array = np.array(batch)
        return array.astype(np.float32) if array.dtype == np.float64 else array
    return copy.copy(batch) if isinstance(batch, np.ndarray) else batch


def _named(outputs: Any) -> Arrays:
    """Outputs under the names that an export gives them."""
    as_they_are = tf.SparseTensor | tf.RaggedTensor | None
    outputs = tf.nest.map_structure(
        lambda value: value if isinstance(value, as_they_are) else tf.convert_to_tensor(value),
        outputs,
    )
    values = [v for v in tf.nest.flatten(outputs, expand_composites=True) if v is not None]
    return dense_arrays(dict(zip(output_names(outputs, "A model"), values, strict=True)))


def _aligned(before: Arrays, after: Arrays) -> tuple[Arrays, Arrays]:
    """Live models need not share an interface: a bare output has no name, and widths may differ."""
    if len(before) == len(after) == 1 and _BARE in (*before, *after):
        name = next(iter(after if _BARE in before else before))
        before, after = ({name: next(iter(side.values()))} for side in (before, after))
    for name in before.keys() & after.keys():
        pair = before[name], after[name]
        if all(map(measures.is_float, pair)):
            dtype = np.result_type(*map(measures.widened, pair))
        elif all(array.dtype.kind == "i" for array in pair):
            dtype = np.dtype(np.int64)
        else:
            continue
        before[name], after[name] = (array.astype(dtype) for array in pair)
    return before, after


def _elementwise_failures(
    wanted: Sequence[Arrays], got: Sequence[Arrays], atol: float, rtol: float
) -> Iterator[str]:
    for name in filter(lambda name: measures.is_float(wanted[0][name]), wanted[0]):
        source, target = (np.concatenate([a[name].ravel() for a in s]) for s in (wanted, got))
        finite = np.isfinite(source) & np.isfinite(target)
        excess = np.abs(target[finite] - source[finite]) - rtol * np.abs(source[finite])
        if outside := np.count_nonzero(excess > atol):
            yield (
                f"Output {name!r} is outside atol={atol:g}, rtol={rtol:g} in {outside} of "
                f"{source.size} places; atol={excess.max() * 1.01:.3g} would pass."
            )

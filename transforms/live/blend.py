"""Soft updates of one live module towards another."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.live.compare import paired_leaves
from export_pipeline.transforms.text import bulleted

Pair = tuple[str, Any, Any]
"""A path, the variable to read and the variable to write."""


def blend_weights(target: Any, source: Any, rate: float | tf.Tensor = 1.0) -> None:
    """Sets target = (1 - rate) * target + rate * source, also inside a `tf.function`.

    Both are modules, Keras models, variables or containers of them, of one structure. Rate 1 is
    an exact copy, and only then do integers and strings change. A variable that both share is
    left alone.

    Raises:
        ExportError: the structures or shapes differ, or the rate lies outside 0 to 1. Nothing has
            changed. A rate that is a graph tensor is checked when the graph runs.
    """
    pairs = paired_leaves(source, target)
    if not pairs:
        raise ExportError("There are no variables to blend. Build or call both models first.")
    check_fit(pairs)
    with tf.control_dependencies(_check_rate(rate)):
        # All is read before anything is written: a variable may stand on both sides.
        values = [(new, _blended(new, old, rate)) for _, old, new in pairs if old is not new]
    for variable, value in values:
        variable.assign(value)


def check_fit(pairs: Iterable[Pair]) -> None:
    """Refuses, before anything is written, values that their variables could not take."""
    misfits = [
        f"{path}: {_described(old)} in the source, {_described(new)} in the target"
        for path, old, new in pairs
        if not tf.TensorShape(new.shape).is_compatible_with(old.shape) or _kind(old) != _kind(new)
    ]
    if misfits:
        raise ExportError(f"Shapes or types differ, so nothing was changed:{bulleted(misfits)}")


def value_for(variable: Any, source: Any) -> tf.Tensor:
    """The value of `source`, in the dtype of `variable`."""
    value, dtype = tf.convert_to_tensor(source), tf.as_dtype(variable.dtype)
    return value if value.dtype == dtype else tf.cast(value, dtype)


def _kind(variable: Any) -> str:
    dtype = tf.as_dtype(variable.dtype)
    return "float" if dtype.is_floating else dtype.name


def _described(variable: Any) -> str:
    return f"{tf.as_dtype(variable.dtype).name} {tf.TensorShape(variable.shape)}"


def _check_rate(rate: Any) -> list[tf.Operation]:
    message = "The rate must be one number from 0 to 1"
    if tf.is_tensor(rate) and not tf.executing_eagerly():
        return [tf.debugging.Assert((rate >= 0) & (rate <= 1), [message, rate])]
    if tf.convert_to_tensor(rate).shape.rank or not 0 <= float(rate) <= 1:
        raise ExportError(f"{message}, and {rate} is not.")
    return []


def _blended(target: Any, source: Any, rate: Any) -> tf.Tensor:
    current, other = tf.convert_to_tensor(target), value_for(target, source)
    wide = tf.float64 if current.dtype == tf.float64 else tf.float32
    rate = tf.cast(rate, wide) if tf.is_tensor(rate) else tf.constant(float(rate), wide)
    mixed = current
    if current.dtype.is_floating:
        mixed = (1 - rate) * tf.cast(current, wide) + rate * tf.cast(source, wide)
    elif current.dtype.is_complex:
        mixed = tf.cast(1 - rate, other.dtype) * current + tf.cast(rate, other.dtype) * other
    # At the ends, arithmetic would turn an infinity on the unused side into NaN.
    mixed = tf.where(rate == 0, current, value_for(target, mixed))
    return tf.where(rate == 1, other, mixed)

"""Raw features as clients send them: as plain tensors by name, or inside tf.Examples."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.errors import ExportError


class RawFeature:
    """One input of a transform. A list of any length is sparse or ragged there."""

    def __init__(self, name: str, tensor: Any) -> None:
        self.name, self.dtype = name, tensor.dtype
        self._spec = tf.type_spec_from_value(tensor)
        self.is_list = not isinstance(self._spec, tf.TensorSpec)
        rank = self._spec.shape.rank
        if self.is_list and rank not in (None, 2):
            raise ExportError(
                f"The raw feature {name!r} is sparse or ragged in {rank} dimensions, and a bundle "
                "takes values and lists. Give the transform its parts as lists."
            )
        self._row = [] if self.is_list or not rank else self._spec.shape[1:].as_list()

    def spec(self, batch: int | None) -> tf.TensorSpec:
        """What a client sends: one value for each row, unless the transform takes a vector."""
        return tf.TensorSpec([batch, *([] if self._row == [1] else self._row)], self.dtype)

    def from_plain(self, values: tf.Tensor) -> Any:
        """NaN and the empty string stand for a missing value, which in a list is no element."""
        if not self.is_list:
            return values[:, None] if self._row == [1] else values
        present = tf.ones_like(values, tf.bool)
        if self.dtype == tf.string:
            present = tf.not_equal(values, "")
        elif self.dtype.is_floating:
            present = tf.logical_not(tf.math.is_nan(values))
        if isinstance(self._spec, tf.RaggedTensorSpec):
            lengths = tf.cast(present, self._spec.row_splits_dtype)
            kept = tf.boolean_mask(values, present)
            return tf.RaggedTensor.from_row_lengths(kept, lengths, validate=False)
        shape = tf.stack([tf.shape(values, tf.int64)[0], 1])
        return tf.SparseTensor(tf.where(present[:, None]), tf.boolean_mask(values, present), shape)

    def parse_spec(self) -> Any:
        number = tf.float32 if self.dtype.is_floating else tf.int64
        dtype = tf.string if self.dtype == tf.string else number
        if isinstance(self._spec, tf.RaggedTensorSpec):
            return tf.io.RaggedFeature(dtype, row_splits_dtype=self._spec.row_splits_dtype)
        if self.is_list:
            return tf.io.VarLenFeature(dtype)
        missing: Any = {tf.string: b"", tf.float32: math.nan}.get(dtype)
        if self._row and self._row[0] is None:
            return tf.io.FixedLenSequenceFeature(self._row[1:], dtype, allow_missing=True)
        if self._row and missing is not None:
            missing = [missing] * math.prod(self._row)
        return tf.io.FixedLenFeature(self._row, dtype, missing)

    def filler(self, rows: int, value: Any = None) -> Any:
        """A stand-in that holds only `value`, or else zeros."""
        shape = [n or 1 for n in self.spec(rows).shape]
        return self.from_plain(
            tf.constant(value, self.dtype, shape) if value else tf.zeros(shape, self.dtype)
        )


def from_plain(features: Mapping[str, RawFeature], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: feature.from_plain(values[name]) for name, feature in features.items()}


def from_examples(features: Mapping[str, RawFeature], examples: Any) -> dict[str, Any]:
    parsed = tf.io.parse_example(examples, {name: f.parse_spec() for name, f in features.items()})
    return {
        name: value if value.dtype == features[name].dtype else tf.cast(value, features[name].dtype)
        for name, value in parsed.items()
    }

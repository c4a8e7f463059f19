"""A signature's inputs and outputs as dense tensors, which is all that a loader can exchange."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from export_pipeline.transforms.shapes import sizes_of

Arrays = dict[str, NDArray[Any]]
"""One request or one answer. Strings are object arrays of `bytes`."""

SPARSE_PARTS = ("indices", "values", "dense_shape")


class Endpoint(NamedTuple):
    """One dense input or output."""

    tensor: str
    dtype: tf.DType
    shape: tuple[int | None, ...] | None


def endpoints(tensors: Mapping[str, Any]) -> dict[str, Endpoint]:
    """Flattens a SignatureDef's `inputs` or `outputs`, naming parts as the Python loader does."""
    found: dict[str, Endpoint] = {}
    for name, info in sorted(tensors.items()):
        match info.WhichOneof("encoding"):
            case "coo_sparse":
                found |= _sparse_parts(name, info)
            case "composite_tensor":
                parts = enumerate(info.composite_tensor.components)
                found |= endpoints({f"{name}_component_{n}": part for n, part in parts})
            case _ if info.dtype:  # Without a dtype it names an op, which has no value.
                dtype = tf.as_dtype(info.dtype).base_dtype
                found[name] = Endpoint(
                    info.name, dtype, sizes_of(tf.TensorShape(info.tensor_shape))
                )
    return found


def as_array(value: Any, dtype: tf.DType) -> NDArray[Any]:
    """`value` in the form that both loaders take and give."""
    if dtype != tf.string:
        return np.asarray(value, dtype.as_numpy_dtype)
    texts = np.array(value, dtype=object)
    return np.array([tf.compat.as_bytes(text) for text in texts.flat], object).reshape(texts.shape)


def _sparse_parts(name: str, info: Any) -> dict[str, Endpoint]:
    shape, sparse = sizes_of(tf.TensorShape(info.tensor_shape)), info.coo_sparse
    rank = len(shape) if shape else None
    parts = (
        Endpoint(sparse.indices_tensor_name, tf.int64, (None, rank)),
        Endpoint(sparse.values_tensor_name, tf.as_dtype(info.dtype), (None,)),
        Endpoint(sparse.dense_shape_tensor_name, tf.int64, (rank,)),
    )
    return {f"{name}_{suffix}": part for suffix, part in zip(SPARSE_PARTS, parts, strict=True)}

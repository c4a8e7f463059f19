"""Puts live variables and tables back as they were."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.compat.owners import owner_of

MUTABLE_TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)


@contextlib.contextmanager
def preserving(objects: Iterable[Any]) -> Iterator[None]:
    """Undoes what the block writes to the variables and tables among `objects`."""
    with contextlib.ExitStack() as undo:
        for item in objects:
            if isinstance(item, tf.Variable):
                undo.callback(item.assign, item.read_value())
            elif isinstance(item, MUTABLE_TABLES):
                keys, values = item.export()
                entries = {"table_handle": item.resource_handle, "keys": keys, "values": values}
                undo.callback(tf.raw_ops.LookupTableImportV2, **entries)
        yield


def captured_by(functions: Iterable[Any]) -> list[Any]:
    """The variables and tables that these concrete functions use."""
    captures = (tensor for function in functions for tensor in function.captured_inputs)
    return [owner_of(tensor) for tensor in captures if tensor.dtype == tf.resource]


def tracked_by(model: Any) -> list[Any]:
    """All that a checkpoint of `model` would restore."""
    is_tracked = isinstance(model, tf_private.Trackable)
    return tf.train.TrackableView(model).descendants() if is_tracked else []

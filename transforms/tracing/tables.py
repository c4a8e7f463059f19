"""Stand-ins for the tables that TensorFlow could not save, or would fill on every request."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.compat.resources import FunctionInitializer
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Flows, Place
from export_pipeline.transforms.passes.effects import TABLE_FILLS
from export_pipeline.transforms.tracing.editable import Editable

Types = tuple[tf.DType, tf.DType]
"""Of the keys and of the values."""

NAMED_TABLES = frozenset({"HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2"})
_TYPE_ATTRS = (
    ("Tin", "Tout"),
    ("Tkeys", "Tvalues"),
    ("Tkey", "Tval"),
    ("key_dtype", "value_dtype"),
)


def empty_table(types: Types) -> tf.lookup.StaticHashTable:
    return tf.lookup.StaticHashTable(FunctionInitializer(types), _default(types))


def frozen_copy(handle: tf.Tensor, types: Types) -> tf.lookup.StaticHashTable | None:
    """A table with the same entries, however those got there; None if it was never filled."""
    if (pairs := entries(handle, types)) is None:
        return None
    initializer = tf.lookup.KeyValueTensorInitializer(*pairs, *types)
    return tf.lookup.StaticHashTable(initializer, _default(types))


def copy_of_named(node: NodeDef) -> Any:
    """A loaded TF1 graph has no table objects: its nodes find their tables by name."""
    key, value = types = types_of(node)
    name = node.attr["shared_name"].s
    settings = {"shared_name": name, "key_dtype": key, "value_dtype": value}
    shape = tf.TensorShape(ops.attr(node, "value_shape").shape)
    if node.op == "MutableHashTableOfTensorsV2":
        settings["value_shape"] = shape
    handle = getattr(tf.raw_ops, node.op)(container=ops.attr(node, "container").s, **settings)
    if node.op == "HashTableV2":
        return frozen_copy(handle, types)
    table = tf.lookup.experimental.MutableHashTable(key, value, tf.zeros(shape, value))
    table.insert(*tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key, Tvalues=value))
    return table


def entries(handle: tf.Tensor, types: Types) -> tuple[np.ndarray, np.ndarray] | None:
    """Sorted by key, since a table's own order differs from one process to the next."""
    try:
        exported = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=types[0], Tvalues=types[1]
        )
    except (tf.errors.AbortedError, tf.errors.FailedPreconditionError):
        return None
    keys, values = (tensor.numpy() for tensor in exported)
    order = np.argsort(keys) if keys.ndim == 1 else slice(None)
    return keys[order], values[order]


def uses(editable: Editable) -> Iterator[tuple[tf.Tensor, Body, NodeDef]]:
    """Each op on a captured table, with that table's handle."""
    found = [(body, node) for body, node in editable.nodes() if _is_table_op(node)]
    flows = Flows(editable.program, editable.reach) if found else None
    for body, node in found:
        assert flows
        handle = editable.capture_behind(flows, Place(body, body.inputs(node)[0]))
        if handle is not None:
            yield handle, body, node


def types_of(node: NodeDef) -> Any:
    """The types of the table that an op makes or uses; None if its attributes do not tell."""
    for names in _TYPE_ATTRS:
        if all(name in node.attr for name in names):
            return tuple(tf.as_dtype(node.attr[name].type) for name in names)
    return None


def fixed_captures(editable: Editable, body: Body, fill: NodeDef) -> dict[str, Any] | None:
    """The captures behind the arguments that a fill needs; None if a request can change it."""
    flows, captures = Flows(editable.program, editable.reach), {}
    handle, *contents = (ref.node for ref in body.inputs(fill))
    if handle in body.nodes:
        return None
    for name in sorted(body.ancestors(contents, controls=False)):
        if name in body.nodes:
            if not _is_repeatable(editable, body.nodes[name]):
                return None
        else:
            capture = captures[name] = editable.capture_behind(flows, Place(body, Ref(name)))
            if capture is None or capture.dtype in (tf.resource, tf.variant):
                return None
    return captures


def _is_repeatable(editable: Editable, node: NodeDef) -> bool:
    definition, functions = ops.registered(node.op), editable.program.functions_of(node)
    if functions:
        return all(_is_repeatable(editable, n) for f in functions for n in f.nodes.values())
    reads = node.op in ("ReadFile", "Assert") or "Dataset" in node.op
    return reads or bool(definition and not definition.is_stateful)


def _is_table_op(node: NodeDef) -> bool:
    return node.op in TABLE_FILLS or node.op.startswith("LookupTable")


def _default(types: Types) -> tf.Tensor:
    return tf.zeros([], types[1])  # Never used: each lookup op brings its own default.

"""Running single nodes on arrays, with TensorFlow's own kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops

_AXES = ("reduction_indices", "dim", "squeeze_dims")
"""What op definitions call the argument that Python calls `axis`."""


def evaluate(node: NodeDef, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The result of a stateless op that has one. It takes its types from `inputs`."""
    definition = ops.registered(node.op)
    assert definition
    arguments: dict[str, Any] = {}
    for slot, value in zip(ops.Slots(node, definition.input_arg), inputs, strict=True):
        arguments.setdefault(slot.argument, []).append(value)
    for argument in definition.input_arg:
        if not argument.number_attr:
            (arguments[argument.name],) = arguments[argument.name]
    inferred = {name for a in definition.input_arg for name in (a.type_attr, a.number_attr)}
    for attr in definition.attr:
        if attr.name in node.attr and attr.name not in inferred:
            arguments[attr.name] = _plain(node.attr[attr.name])
    arguments = {"axis" if key in _AXES else key: value for key, value in arguments.items()}
    with tf.device("/CPU:0"):
        return np.asarray(getattr(tf.raw_ops, node.op)(**arguments))


def _plain(value: AttrValue) -> Any:
    kind = value.WhichOneof("value")
    return list(value.list.i) if kind == "list" else getattr(value, kind)

"""Whether TensorFlow has code to run a node."""

from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.graph import ops

_VALUE_TYPES = ("T", "Ta", "Tb", "Tout")
REWRITTEN = frozenset({"AccumulateNV2", "ParallelConcat"})
"""The runtime replaces these before it looks for kernels."""
_NOT_DILATED_ON_CPU = ("Conv3D", "Conv2DBackpropInput", "DepthwiseConv2dNative")


def has_kernel(node: NodeDef, *device_types: str, dtype: tf.DType | None = None) -> bool:
    """Whether a kernel takes this node's types on one of these devices, such as "CPU".

    `dtype` asks instead whether one would, if the node's values had that type.
    """

    def allows(constraint: Any) -> bool:
        allowed, value = constraint.allowed_values.list.type, ops.attr(node, constraint.name)
        if dtype is not None and constraint.name in _VALUE_TYPES:
            value = ops.attr_value(dtype)
        return not allowed or all(t in allowed for t in (value.type, *value.list.type) if t)

    return any(
        kernel.device_type in (*device_types, "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in tf_private.kernels_for(node.op)
    )


def lacks_cpu_kernel(node: NodeDef) -> bool:
    """Whether TensorFlow knows the op, and yet cannot run this node on a CPU."""
    if (
        node.op.startswith(_NOT_DILATED_ON_CPU)
        and max(ops.attr(node, "dilations").list.i, default=1) > 1
    ):
        return True
    return (
        bool(ops.registered(node.op)) and node.op not in REWRITTEN and not has_kernel(node, "CPU")
    )

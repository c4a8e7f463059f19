"""Whether TensorFlow has code to run a node."""

import functools
from typing import Any

from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.graph import ops


def has_kernel(node: NodeDef, *device_types: str) -> bool:
    """Whether a kernel takes this node's types on one of these devices, such as "CPU"."""
    return any(
        kernel.device_type in (*device_types, "DEFAULT")
        and all(_allows(constraint, node) for constraint in kernel.constraint)
        for kernel in _kernels(node.op)
    )


@functools.cache
def _kernels(op: str) -> list[Any]:
    return list(tf_private.kernels.get_registered_kernels_for_op(op).kernel)


def _allows(constraint: Any, node: NodeDef) -> bool:
    allowed, value = constraint.allowed_values.list.type, ops.attr(node, constraint.name)
    return not allowed or all(
        dtype in allowed for dtype in filter(None, [value.type, *value.list.type])
    )

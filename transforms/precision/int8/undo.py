"""Turns int8 kernels back into the float32 ops that they stand for."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.checkpoint.int8_kernel import Int8Kernel
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.order import in_order
from export_pipeline.transforms.passes.builds import INT8_KERNELS
from export_pipeline.transforms.passes.optimize.constants import VIEWS
from export_pipeline.transforms.precision.int8.plan import (
    ACTIVATION,
    ADDED,
    BIAS,
    GELUS,
    GEOMETRY,
)
from export_pipeline.transforms.precision.tables import set_variable
from export_pipeline.transforms.savedmodel.draft import Draft

_PRODUCTS = {kernel: op for op, kernel in INT8_KERNELS.items()}
_PLAIN_BYTES = tf.int8.as_datatype_enum, tf.uint8.as_datatype_enum


def undo_layers(draft: Draft) -> None:
    """Kernels that another tool put there are left alone."""
    bodies = [b for b in draft.program.bodies if any(ADDED in n.attr for n in b.nodes.values())]
    keys = [key for key, w in draft.weights.items() if isinstance(w.encoding, Int8Kernel)]
    if bodies and not keys:
        raise ExportError(
            "This mixed_int8 model was loaded and saved again, which loses its weights' scales. "
            "Port the model that it was made from."
        )
    flows, saved = draft.flows(), draft.saved_variables()
    for key in keys:
        flow = flows.of_variable(draft.weights[key].variables[0].node)
        set_variable(saved.get(key), flow, tf.float32, None)
    for body in bodies:
        _undo(body)


def _undo(body: Body) -> None:
    added = [node for node in in_order(body) if ADDED in node.attr]
    kept: set[str] = set()
    for node in added:
        inputs = body.inputs(node)
        if node.op in _PRODUCTS:
            body.redirect(Ref(node.name), _layer(body, node))
        elif node.op in ("PadV2", "MaxPool", *VIEWS) and node.attr["T"].type in _PLAIN_BYTES:
            if node.op == "PadV2":
                node.op, inputs = "Pad", inputs[:2]
                body.set_inputs(node, inputs)
            node.attr["T"].type = tf.float32.as_datatype_enum
            kept |= {node.name, *(ref.node for ref in inputs[1:])}
        elif inputs:  # All the rest only scales its first input, or changes its type.
            body.redirect(Ref(node.name), inputs[0])
    for node in added:
        del node.attr[ADDED]
    body.remove({node.name for node in added} - kept)


def _layer(body: Body, kernel: NodeDef) -> Ref:
    def add(op: str, *inputs: Any, **attrs: Any) -> Ref:
        name = f"{kernel.name.rpartition('/')[0]}/{op}"
        refs = [
            x
            if isinstance(x, Ref)
            else body.add_constant(f"{name}/value", np.asarray(x, np.float32))
            for x in inputs
        ]
        return body.add(op, name, refs, T=tf.float32, **attrs)

    inputs, marks = body.inputs(kernel), kernel.attr
    attrs = {key: marks[key] for key in (*GEOMETRY, "transpose_b") if key in marks}
    y = add(_PRODUCTS[kernel.op], *inputs[:2], **attrs)
    if BIAS not in marks:
        return y
    y = add("BiasAdd", y, tf.make_ndarray(marks[BIAS].tensor))
    if b"Sum" in marks["fused_ops"].list.s:
        y = add("AddV2", y, inputs[3])
    activation = marks[ACTIVATION].s.decode()
    if activation not in GELUS:
        return add(activation, y) if activation else y
    if activation == "GeluExact":
        curve = add("Erf", add("Mul", y, math.sqrt(0.5)))
    else:
        cubic = add("AddV2", y, add("Mul", add("Pow", y, 3), 0.044715))
        curve = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    return add("Mul", add("Mul", y, 0.5), add("AddV2", curve, 1))

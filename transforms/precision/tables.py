"""Weights that stay narrow in memory. A gathered table widens only the rows that are fetched."""

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedVariable

from export_pipeline.transforms.checkpoint.encoding import Int8
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.builder import NodeBuilder
from export_pipeline.transforms.graph.flow import GATHERS, SHAPES, Flow, Use
from export_pipeline.transforms.graph.retype import retype, set_input_type, set_shape, set_type
from export_pipeline.transforms.precision.plan import Plan
from export_pipeline.transforms.savedmodel.draft import Draft

_UNPACK = "unpack_rows"


def narrow_variables(draft: Draft, plan: Plan) -> set[Body]:
    """Gives variables the types that the plan wants. Returns the bodies that now need casts."""
    flows, saved, touched = draft.flows(), draft.saved_variables(), set()
    for tensor in plan.tensors:
        if (dtype := tf.as_dtype(tensor.memory)) == draft.dtype_in_memory(tensor.key):
            continue
        for variable in draft.weights[tensor.key].variables:
            flow, shape = flows.of_variable(variable.node), None
            if isinstance(tensor.encoding, Int8):
                wide_shape = variable.shape_in(tensor.shape)
                shape = wide_shape[0], tensor.stored()[tensor.key][1][1]
                _pack(flow, tensor.encoding, wide_shape)
            set_variable(saved.get(tensor.key), flow, dtype, shape)
            touched |= {use.body for use in flow.uses}
    return touched


def unpack_variables(draft: Draft) -> None:
    """Turns the packed tables of an earlier port back into float32 variables."""
    for key, weight in draft.weights.items():
        if isinstance(weight.encoding, Int8) and weight.encoding.packed:
            for variable in weight.variables:
                flow = draft.flows().of_variable(variable.node)
                shape = variable.shape_in(weight.tensor.shape)
                set_variable(draft.saved_variables().get(key), flow, tf.float32, shape)
                for body, node, _ in (use for use in flow.uses if use.node.op in GATHERS):
                    scope = f"{node.name}/{_UNPACK}"
                    body.redirect(Ref(scope), Ref(node.name))
                    body.remove({name for name in body.nodes if name.startswith(scope)})


def set_variable(
    saved: SavedVariable | None, flow: Flow, dtype: tf.DType, shape: tuple[int, ...] | None
) -> None:
    retype(flow, dtype, shape)
    for body, node, position in flow.uses:
        if node.op in GATHERS:
            set_type(body, Ref(node.name), dtype)
        elif node.op == "Shape":
            set_input_type(body, node, position, dtype)
        elif node.op == "IsVariableInitialized":
            node.attr["dtype"].type = dtype.as_datatype_enum
    if saved:
        saved.dtype = dtype.as_datatype_enum
        saved.trainable = saved.trainable and dtype.is_floating
        if shape:
            saved.shape.CopyFrom(tf.TensorShape(shape).as_proto())


def _pack(flow: Flow, encoding: Int8, shape: tuple[int, ...]) -> None:
    """Hides from a table's users that its rows now end in their scales."""
    for use in flow.uses:
        if use.node.op in SHAPES:
            _freeze_shape(use, shape)
        elif use.node.op in GATHERS:
            body, rows, scope = use.body, Ref(use.node.name), f"{use.node.name}/{_UNPACK}"
            unpacked = encoding.unpack_ops(NodeBuilder(body, scope, beside=rows), rows)
            shapes = {k: v for k, v in use.node.attr.items() if k == "_output_shapes"}
            body.redirect(rows, body.add("Identity", scope, [unpacked], T=tf.float32, **shapes))
            set_shape(body, rows, tf.TensorShape(None).as_proto())


def _freeze_shape(use: Use, shape: tuple[int, ...]) -> None:
    body, node, _ = use
    dtype = tf.as_dtype(ops.attr(node, "out_type").type)
    frame = [] if body.function else [body.inputs(node)[0].node]
    body.set_op(node, "Const", value=np.array(shape, dtype.as_numpy_dtype), dtype=dtype)
    body.set_inputs(node, [], frame)

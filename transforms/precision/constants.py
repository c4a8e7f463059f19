"""Turning large float32 constants into variables, so that they are ported as weights are.

A narrow constant with a cast would be widened on every request: Grappler folds nothing that grows.

Left alone: constants that would stay float32 anyway, that the init op uses, or that go where a
variable's handle cannot (into a dataset's function, out of a signature, around a loop).
"""

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.checkpoint.names import VARIABLE_VALUE, variable_key
from export_pipeline.transforms.checkpoint.reader import Tensor
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.alternatives import swappable_functions
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Flow
from export_pipeline.transforms.graph.hoist import Hoister
from export_pipeline.transforms.graph.program import BRANCHES, LOOPS, PLAIN_CALLS
from export_pipeline.transforms.graph.retype import retype
from export_pipeline.transforms.precision.usage import WeightUsage
from export_pipeline.transforms.savedmodel.draft import Draft, DraftWeight
from export_pipeline.transforms.savedmodel.objects import Objects, Stored
from export_pipeline.transforms.savedmodel.state import Variable

MIN_VALUES = 1024
_CARRY_HANDLES = PLAIN_CALLS | LOOPS | BRANCHES | {"Identity", "Enter", "Switch"}
_STATEFUL = {
    "PartitionedCall": "StatefulPartitionedCall",
    "StatelessWhile": "While",
    "StatelessIf": "If",
    "StatelessCase": "Case",
}


def lift_constants(draft: Draft) -> None:
    model, program = draft.model, draft.program
    large = [(body, node) for body, node in program.nodes(model.reach()) if _is_large(node)]
    if not large:
        return
    flows, hoister = draft.flows(), Hoister(program, model.serving_reach())
    init = program.reach(filter(None, [model.init_op]))
    fixed, endpoints = init.functions | swappable_functions(program), draft.endpoints()
    for body, node in large:
        flow, affected = flows.follow(body, Ref(node.name)), hoister.affected(body)
        shape = ops.shape_of(node.attr["value"].tensor.tensor_shape) or ()
        loop_steps = {u.node.attr["body"].func.name for u in flow.relays if u.node.op in LOOPS}
        if (
            affected is not None
            and all(call.op in _CARRY_HANDLES for _, call in hoister.calls(affected))
            and flow.exclusive
            and not WeightUsage(program, flow, shape).needs_float32()
            and not (init.holds(body, node) or (node.input and not body.function))
            and fixed.isdisjoint(b.name for b in (*affected, *(p.body for p in flow.places)))
            and not any(place.body is draft.top and place.ref in endpoints for place in flow.places)
            and all(relay.node.op in _CARRY_HANDLES for relay in flow.relays)
            and all(function.name in loop_steps for function, _ in flow.returns)
        ):
            top = _hoist(draft, hoister, body, node, affected) if body.function else node
            _make_variable(draft, top, flows.follow(draft.top, Ref(top.name)))


def _is_large(node: NodeDef) -> bool:
    """By the values spelt out: a million zeros take no room."""
    if node.op != "Const" or node.attr["dtype"].type != tf.float32.as_datatype_enum:
        return False
    tensor = node.attr["value"].tensor
    return (len(tensor.float_val) or len(tensor.tensor_content) // 4) >= MIN_VALUES


def _hoist(
    draft: Draft, hoister: Hoister, body: Body, node: NodeDef, affected: list[Body]
) -> NodeDef:
    """Makes a function's constant one that it captures from the top graph."""
    ref = draft.top.add("Const", node.name, value=node.attr["value"], dtype=tf.float32)
    argument = hoister.hand_down(affected, tf.TensorSpec(None, tf.float32), ref)[body]
    body.set_op(node, "Identity", T=tf.float32)
    body.set_inputs(node, [argument])
    if objects := draft.objects:
        constant = objects.add(constant={"operation": ref.node})
        for function in affected:
            if saved := objects.graph.concrete_functions.get(function.name):
                saved.bound_inputs.append(constant)
    return draft.top.nodes[ref.node]


def _make_variable(draft: Draft, node: NodeDef, flow: Flow) -> None:
    value: np.ndarray = tf.make_ndarray(node.attr["value"].tensor)
    shape = tf.TensorShape(value.shape)
    retype(flow, tf.resource, ())
    draft.top.set_op(node, "VarHandleOp", dtype=tf.float32, shape=shape, shared_name=node.name)
    for relay in flow.relays:
        relay.node.op = _STATEFUL.get(relay.node.op, relay.node.op)
    for body, ref in flow.places:
        if ref.node not in body.nodes:
            body.signature.is_stateful = True
            argument = body.argument(ref.node)
            argument.handle_data.add(dtype=tf.float32.as_datatype_enum, shape=shape.as_proto())
    for body, reader, position in flow.uses:
        handle = body.input(reader, position)
        read = body.add("ReadVariableOp", f"{handle.node}/read", [handle], dtype=tf.float32)
        body.nodes[read.node].attr["_output_shapes"].list.shape.append(shape.as_proto())
        body.set_input(reader, position, read)
    path = "_constants", *node.name.split("/")
    key = variable_key(*path) if draft.objects else "/".join(path)
    tensor = Tensor(key, tf.float32, value.shape, tf.float32, value.nbytes)
    draft.weights[key] = DraftWeight(tensor, [Variable(node.name)], value=value)
    if draft.objects:
        _make_variable_object(draft.objects, node.name, key, shape)


def _make_variable_object(objects: Objects, name: str, key: str, shape: tf.TensorShape) -> None:
    for node_id, saved in enumerate(objects.nodes):
        if saved.constant.operation == name:
            saved.ClearField("registered_name")
            saved.variable.name, saved.variable.dtype = name, tf.float32.as_datatype_enum
            saved.variable.shape.CopyFrom(shape.as_proto())
            attribute = {"name": VARIABLE_VALUE, "full_name": name, "checkpoint_key": key}
            objects.stored[node_id] = Stored(attributes=[attribute])

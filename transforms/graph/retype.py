"""Changing the type or shape of a tensor in every place that records it."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import VARIABLES, Flow


def retype(flow: Flow, dtype: tf.DType, shape: Sequence[int] | None = None) -> None:
    """Gives an exclusive flow this type, and this shape if there is one.

    A variable's handles stay handles, and describe the new value. The flow's uses are left alone:
    the caller changes them, or calls `reconcile`.
    """
    proto = None if shape is None else tf.TensorShape(shape).as_proto()
    values = {place for place in flow.places if place.body.dtype(place.ref) != tf.resource}
    for body, node, position in flow.relays:
        if (body, body.input(node, position)) in values:
            set_input_type(body, node, position, dtype)
    for body, position in flow.returns:
        result = body.signature.output_arg[position]
        if (body, body.returns[position]) in values:
            result.type = dtype.as_datatype_enum
        _describe(result.handle_data, dtype, proto)
    for body, ref in flow.places:
        if (body, ref) in values:
            set_type(body, ref, dtype)
            if proto is not None:
                set_shape(body, ref, proto)
        if node := body.nodes.get(ref.node):
            if node.op in VARIABLES:
                node.attr["dtype"].type = dtype.as_datatype_enum
            if proto is not None and node.op in (*VARIABLES, "EnsureShape"):
                node.attr["shape"].shape.CopyFrom(proto)
        else:
            _describe(body.argument(ref.node).handle_data, dtype, proto)


def set_type(body: Body, ref: Ref, dtype: tf.DType) -> None:
    if node := body.nodes.get(ref.node):
        ops.set_type(node, body.output_slots(node)[ref.output], dtype)
        node.ClearField("experimental_type")
    else:
        body.argument(ref.node).type = dtype.as_datatype_enum


def set_input_type(body: Body, node: NodeDef, position: int, dtype: tf.DType) -> None:
    ops.set_type(node, body.input_slots(node)[position], dtype)


def set_shape(body: Body, ref: Ref, shape: TensorShapeProto) -> None:
    """Overwrites what shape inference recorded. Loaders reject a record that disagrees."""
    for record in body.shape_records(ref, ("_output_shapes", "output_shapes")):
        record.CopyFrom(shape)


def reconcile(body: Body) -> None:
    """Casts wherever one float type meets an input or result of another."""
    casts: dict[tuple[Ref, tf.DType], Ref] = {}

    def converted(ref: Ref, wanted: tf.DType) -> Ref:
        given = body.dtype(ref) if wanted.is_floating else None
        if given is None or given == wanted or not given.is_floating:
            return ref
        if (ref, wanted) not in casts:
            casts[ref, wanted] = body.add_cast(f"{ref.node}/to_{wanted.name}", ref, given, wanted)
        return casts[ref, wanted]

    for node in list(body.nodes.values()):
        inputs = zip(body.inputs(node), body.input_slots(node), strict=False)
        for position, (ref, slot) in enumerate(inputs):
            if (new := converted(ref, slot.dtype)) != ref:
                body.set_input(node, position, new)
    results = body.signature.output_arg
    for position, (ref, result) in enumerate(zip(body.returns, results, strict=True)):
        if result.type and (new := converted(ref, tf.as_dtype(result.type))) != ref:
            body.set_return(position, new)


def _describe(handle_data: Iterable[Any], dtype: tf.DType, shape: TensorShapeProto | None) -> None:
    for description in handle_data:
        description.dtype = dtype.as_datatype_enum
        if shape is not None:
            description.shape.CopyFrom(shape)

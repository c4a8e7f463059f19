"""Turning a graph that computes in half precision back into float32.

Left alone: what clients feed and fetch, and ops whose type says how to read bytes.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import full_type_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo

from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.program import PLAIN_CALLS
from export_pipeline.transforms.graph.retype import reconcile, set_input_type, set_type
from export_pipeline.transforms.passes.optimize.layer_norm import unfuse_layer_norms
from export_pipeline.transforms.precision.int8.undo import undo_layers
from export_pipeline.transforms.precision.tables import unpack_variables
from export_pipeline.transforms.precision.usage import HALVES
from export_pipeline.transforms.savedmodel.draft import Draft

_HALVES = {dtype.as_datatype_enum for dtype in HALVES}
_FLOAT = tf.float32.as_datatype_enum
_FULL_TYPES = (full_type_pb2.TFT_HALF, full_type_pb2.TFT_BFLOAT16)
_BYTE_EXACT = frozenset(
    {"Bitcast", "DecodeRaw", "DecodePaddedRaw", "ParseTensor", "SerializeTensor", "RestoreV2"}
)


def make_float32(draft: Draft) -> None:
    undo_layers(draft)
    unpack_variables(draft)
    for body in draft.program.bodies:
        unfuse_layer_norms(body)
    changed = [body for body in draft.program.bodies if _widen_body(body)]
    if not changed:
        return
    if draft.objects:
        for saved in draft.objects.nodes:
            if saved.variable.dtype in _HALVES:
                saved.variable.dtype = _FLOAT
    _keep_signatures(draft)
    for body in {*changed, draft.top}:
        reconcile(body)


def _widen_body(body: Body) -> bool:
    changed = [node for node in body.nodes.values() if node.op not in _BYTE_EXACT and _widen(node)]
    for node in changed:
        if node.op == "Cast" and node.attr["SrcT"].type == node.attr["DstT"].type:
            body.set_op(node, "Identity", T=tf.float32)
    signature = body.signature
    before = signature.SerializeToString()
    for argument in (*signature.input_arg, *signature.output_arg):
        if argument.type in _HALVES:
            argument.type = _FLOAT
        for described in argument.handle_data:
            if described.dtype in _HALVES:
                described.dtype = _FLOAT
        _widen_full_type(argument.experimental_full_type)
    return bool(changed) or signature.SerializeToString() != before


def _widen(node: NodeDef) -> bool:
    changed = False
    for value in node.attr.values():
        if value.type in _HALVES:
            value.type, changed = _FLOAT, True
        elif not _HALVES.isdisjoint(value.list.type):
            value.list.type[:] = [_FLOAT if t in _HALVES else t for t in value.list.type]
            changed = True
        elif value.tensor.dtype in _HALVES:
            wide = tf.make_ndarray(value.tensor).astype(np.float32)
            value.tensor.CopyFrom(tf.make_tensor_proto(wide))
    _widen_full_type(node.experimental_type)
    return changed


def _widen_full_type(full_type: full_type_pb2.FullTypeDef) -> None:
    if full_type.type_id in _FULL_TYPES:
        full_type.type_id = full_type_pb2.TFT_FLOAT
    for argument in full_type.args:
        _widen_full_type(argument)


def _keep_signatures(draft: Draft) -> None:
    """In a TF2 model the signature's function is an interface too: Python calls it."""
    top = draft.top
    for signature in draft.model.signatures.values():
        for _, ref, dtype in _half_tensors(signature.inputs.values()):
            set_type(top, ref, dtype)
            for node, position in top.readers(ref) if draft.objects else ():
                for call in draft.program.calls(top, node):
                    set_input_type(top, node, position, dtype)
                    set_type(call.callee, call.callee.argument_at(position), dtype)
        for info, ref, dtype in _half_tensors(signature.outputs.values()):
            if draft.objects and top.nodes[ref.node].op in PLAIN_CALLS:
                (call,) = draft.program.calls(top, top.nodes[ref.node])
                set_type(top, ref, dtype)
                call.callee.signature.output_arg[ref.output].type = info.dtype
            elif top.dtype(ref) != dtype:
                cast = str(top.add_cast(f"{ref.node}/as_served", ref, tf.float32, dtype))
                if info.name:
                    info.name = cast
                else:
                    info.coo_sparse.values_tensor_name = cast


def _half_tensors(infos: Iterable[TensorInfo]) -> Iterator[tuple[TensorInfo, Ref, tf.DType]]:
    """Those of a half type, the values of sparse and ragged tensors included."""
    for info in infos:
        yield from _half_tensors(info.composite_tensor.components)
        if info.dtype in _HALVES:
            name = info.name or info.coo_sparse.values_tensor_name
            yield info, Ref.parse(name), tf.as_dtype(info.dtype)

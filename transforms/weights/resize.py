"""Fitting a SavedModel's graph to a vocabulary of another size.

Variables get their new shape. Every other record of a shape is only a hint, so an axis of the old
size becomes unknown there, which is right whether or not it was the vocabulary's.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import VARIABLES, Flows
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.state import read_state
from export_pipeline.transforms.traversal import reachable
from export_pipeline.transforms.weights.tables import set_value, value_of

_HINTS = ("_output_shapes", "output_shapes", "_input_shapes", "_handle_shapes")
_INTEGERS = (tf.int32.as_datatype_enum, tf.int64.as_datatype_enum)
_LONGEST_SHAPE = 8


def resize_variables(model: SavedModel, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Gives the variables with these checkpoint keys their new shapes."""
    assert model.checkpoint
    top, state = model.program.top, read_state(model)
    for key, shape in shapes.items():
        variables = state.variables.get(key, [])
        if any(variable.part for variable in variables):
            raise ExportError(f"{key} is split into partitions, whose sizes cannot be changed.")
        # In TF1 a slot, which serving does not reach, is named as its key.
        for name in {key, *(variable.node for variable in variables)} & top.nodes.keys():
            if top.nodes[name].op in VARIABLES:
                top.nodes[name].attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
                _hide_assigned_shapes(model, Ref(name))
    stored = model.checkpoint.object_graph.nodes if model.checkpoint.object_graph else ()
    for node, saved in zip(stored, model.meta_graph.object_graph_def.nodes, strict=False):
        for key in {attribute.checkpoint_key for attribute in node.attributes} & shapes.keys():
            saved.variable.shape.CopyFrom(tf.TensorShape(shapes[key]).as_proto())


def forget_sizes(model: SavedModel, sizes: Collection[int]) -> None:
    for shape in _hinted_shapes(model):
        for dimension in shape.dim:
            if dimension.size in sizes:
                dimension.size = -1


def table_defaults(model: SavedModel, ids: range) -> list[NodeDef]:
    """The constants among `ids` that a table gives for an unknown token."""
    flows = Flows(model.program)
    return [
        node
        for body, node in model.program.nodes()
        if _small_integers(node).shape == () and int(value_of(node)) in ids
        for uses in [flows.follow(body, Ref(node.name)).uses]
        if any(use.node.op.startswith("LookupTableFind") and use.position == 2 for use in uses)
    ]


def constants_holding(model: SavedModel, sizes: Collection[int]) -> list[NodeDef]:
    """The scalars and shapes that hold one of these numbers, for whatever reason."""
    nodes = (node for _, node in model.program.nodes())
    return [node for node in nodes if np.isin(_small_integers(node), list(sizes)).any()]


def shift(constants: list[NodeDef], sizes: Collection[int], growth: int) -> None:
    for node in constants:
        value = value_of(node)
        set_value(
            node, np.where(np.isin(value, list(sizes)), value + growth, value).astype(value.dtype)
        )


def _small_integers(node: NodeDef) -> np.ndarray:
    if node.op == "Const" and (tensor := node.attr["value"].tensor).dtype in _INTEGERS:
        shape = tf.TensorShape(tensor.tensor_shape)
        if shape.rank <= 1 and shape.num_elements() <= _LONGEST_SHAPE:
            return value_of(node)
    return np.empty(0, np.int64)


def _hide_assigned_shapes(model: SavedModel, variable: Ref) -> None:
    """A TF1 initializer never runs again, but loaders would reject its old shape."""
    top = model.program.top
    for node, position in top.readers(variable):
        if node.op in ("Assign", "AssignVariableOp") and position == 0 and not model.is_tf2:
            value = top.inputs(node)[1]
            if "Restore" not in " ".join(top.nodes[n].op for n in top.ancestors([value.node])):
                attrs = {"dtype": top.dtype(value), "shape": tf.TensorShape(None)}
                top.set_input(
                    node, 1, top.add("PlaceholderWithDefault", "any_shape", [value], **attrs)
                )


def _hinted_shapes(model: SavedModel) -> Iterator[Any]:
    attributes = [node.attr for _, node in model.program.nodes()]
    for function in model.meta_graph.graph_def.library.function:
        attributes += [function.attr, *(argument.attr for argument in function.arg_attr.values())]
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            yield from (handle.shape for handle in argument.handle_data)
    for held in attributes:
        yield from (shape for name in _HINTS if name in held for shape in held[name].list.shape)
    for _, node in model.program.nodes():
        if node.op == "EnsureShape":
            yield node.attr["shape"].shape
    for signature in model.signatures.values():
        yield from (output.tensor_shape for output in signature.outputs.values())
    functions = model.meta_graph.object_graph_def.concrete_functions.values()
    for value in reachable((function.output_signature for function in functions), _members, id):
        if value.HasField("tensor_spec_value"):
            yield value.tensor_spec_value.shape


def _members(value: Any) -> list[Any]:
    return [*value.dict_value.fields.values(), *value.list_value.values, *value.tuple_value.values]

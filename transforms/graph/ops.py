"""What op definitions say about a node: its attributes, and the type of each input and output."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue, NameAttrList
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from export_pipeline.transforms.compat import tf_private


class Slot(NamedTuple):
    """One input or output of a node, and the attribute (if any) that decides its type."""

    argument: str
    position: int
    attr: str
    in_list: bool
    dtype: tf.DType


def registered(op: str) -> OpDef | None:
    return tf_private.op_def_registry.get(op)


def attr(node: NodeDef, name: str) -> AttrValue:
    """The node's attribute, or the op's default for it: exports strip those."""
    if name in node.attr:
        return node.attr[name]
    definition = registered(node.op)
    defaults = (a.default_value for a in definition.attr if a.name == name) if definition else ()
    return next(iter(defaults), AttrValue())


class Slots(Sequence[Slot]):
    """An op's input or output arguments, flattened as this node instantiates them.

    Each is made on demand: a restore or a call can have thousands, and is asked about each.
    """

    def __init__(self, node: NodeDef, arguments: Iterable[OpDef.ArgDef]) -> None:
        self._node = node
        self._runs = [(argument, _count(node, argument)) for argument in arguments]

    def __len__(self) -> int:
        return sum(count for _, count in self._runs)

    def __getitem__(self, position: Any) -> Any:
        for argument, count in self._runs:
            if position < count:
                return self._slot(argument, position)
            position -= count
        raise IndexError(f"{self._node.name} has too few inputs or outputs")

    def start_of(self, name: str) -> int:
        """The flat position of an argument's first tensor."""
        before = itertools.takewhile(lambda run: run[0].name != name, self._runs)
        return sum(count for _, count in before)

    def _slot(self, argument: OpDef.ArgDef, position: int) -> Slot:
        if name := argument.type_list_attr:
            enum = attr(self._node, name).list.type[position]
        else:
            name = argument.type_attr
            enum = attr(self._node, name).type if name else argument.type
        # A function's placeholder attribute has no type yet.
        dtype = tf.as_dtype(enum).base_dtype if enum else tf.variant
        return Slot(argument.name, position, name, bool(argument.type_list_attr), dtype)


def set_type(node: NodeDef, slot: Slot, dtype: tf.DType) -> None:
    if slot.in_list:
        node.attr[slot.attr].list.type[slot.position] = dtype.as_datatype_enum
    elif slot.attr:
        node.attr[slot.attr].type = dtype.as_datatype_enum


def function_attrs(node: NodeDef) -> Iterator[NameAttrList]:
    """Every function that the node's attributes name."""
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func
        elif value.HasField("list"):
            yield from value.list.func


def attr_value(value: Any) -> AttrValue:
    match value:
        case AttrValue():
            return value
        case tf.DType():
            return AttrValue(type=value.as_datatype_enum)
        case tf.TensorShape():
            return AttrValue(shape=value.as_proto())
        case np.ndarray():
            return AttrValue(tensor=tf.make_tensor_proto(value))
        case bool():
            return AttrValue(b=value)
        case int():
            return AttrValue(i=value)
        case float():
            return AttrValue(f=value)
        case str():
            return AttrValue(s=value.encode())
        case [tf.DType(), *_]:
            return AttrValue(list={"type": [dtype.as_datatype_enum for dtype in value]})
        case [str(), *_]:
            return AttrValue(list={"s": [text.encode() for text in value]})
    raise TypeError(f"no attribute holds {value!r}")


def function_value(name: str) -> AttrValue:
    return AttrValue(func={"name": name})


def shape_of(proto: Any) -> tuple[int, ...] | None:
    """A TensorShapeProto as a tuple, or None unless it is fully known."""
    sizes = tuple(dim.size for dim in proto.dim)
    return None if proto.unknown_rank or min(sizes, default=0) < 0 else sizes


def _count(node: NodeDef, argument: OpDef.ArgDef) -> int:
    if argument.type_list_attr:
        return len(attr(node, argument.type_list_attr).list.type)
    return attr(node, argument.number_attr).i if argument.number_attr else 1

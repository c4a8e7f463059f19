"""One list of nodes, the top graph's or a function's, behind one interface.

The two spell a tensor differently (`node:1` and `node:output:1`); here both are a `Ref`.
"""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.traversal import reachable


class Ref(NamedTuple):
    """A tensor: an output of a node, or a function's argument (with output 0)."""

    node: str
    output: int = 0

    @classmethod
    def parse(cls, name: str) -> "Ref":
        """From the top graph's spelling, which signatures and collections use too."""
        node, _, output = name.removeprefix("^").partition(":")
        return cls(node, int(output or 0))

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


class Body:
    """Edits go straight to the proto. Change inputs through these methods, which keep an index."""

    def __init__(
        self, proto: GraphDef | FunctionDef, find_op: Callable[[str], OpDef | None]
    ) -> None:
        self.function = proto if isinstance(proto, FunctionDef) else None
        self.signature: OpDef = self.function.signature if self.function else OpDef()
        """The top graph's has no name, arguments or results."""
        self.name: str = self.signature.name
        self._list = proto.node_def if self.function else proto.node
        self.nodes: dict[str, NodeDef] = {node.name: node for node in self._list}
        self._find_op = find_op
        self._positions = {name: position for position, name in enumerate(self.arguments)}
        self._unregistered_outputs: dict[str, list[str]] = collections.defaultdict(list)

    def __repr__(self) -> str:
        return f"Body({self.name!r})"

    @property
    def arguments(self) -> list[str]:
        return [arg.name for arg in self.signature.input_arg]

    @property
    def returns(self) -> list[Ref]:
        if not self.function:
            return []
        return [self._parse(self.function.ret[result.name]) for result in self.signature.output_arg]

    def inputs(self, node: NodeDef) -> list[Ref]:
        return [self._parse(name) for name in node.input if not name.startswith("^")]

    def input(self, node: NodeDef, position: int) -> Ref:
        return self._parse(node.input[position])

    def controls(self, node: NodeDef) -> list[str]:
        return [name[1:] for name in node.input if name.startswith("^")]

    def readers(self, ref: Ref) -> list[tuple[NodeDef, int]]:
        """Each node that takes this tensor, with the position at which it does."""
        return [
            (node, position)
            for name, position in self._readers.get(ref, ())
            if (node := self.nodes.get(name))
            and position < len(node.input)
            and node.input[position][0] != "^"
            and self.input(node, position) == ref
        ]

    def consumers(self, node: NodeDef) -> list[tuple[NodeDef, int]]:
        """The readers of all the node's outputs."""
        outputs = range(len(self.output_slots(node)))
        return [reader for output in outputs for reader in self.readers(Ref(node.name, output))]

    def argument_at(self, position: int) -> Ref:
        return Ref(self.signature.input_arg[position].name)

    def position_of(self, argument: str) -> int:
        return self._positions[argument]

    def argument(self, name: str) -> OpDef.ArgDef:
        return self.signature.input_arg[self._positions[name]]

    def ancestors(self, names: Iterable[str], controls: bool = True) -> set[str]:
        """These nodes, and all nodes and arguments that they need."""

        def sources(name: str) -> list[str]:
            inputs = self.nodes[name].input if name in self.nodes else ()
            return [_node_of(s) for s in inputs if controls or not s.startswith("^")]

        return set(reachable(names, sources))

    def input_slots(self, node: NodeDef) -> Sequence[ops.Slot]:
        """Empty for an op that is not registered."""
        definition = self._find_op(node.op)
        return ops.Slots(node, definition.input_arg if definition else ())

    def output_slots(self, node: NodeDef) -> ops.Slots:
        definition = self._find_op(node.op)
        return ops.Slots(node, definition.output_arg if definition else ())

    def dtype(self, ref: Ref) -> tf.DType | None:
        """None for the output of an op that is not registered."""
        if ref.node in self._positions:
            enum = self.argument(ref.node).type
            return tf.as_dtype(enum).base_dtype if enum else None
        outputs = self.output_slots(self.nodes[ref.node])
        return outputs[ref.output].dtype if outputs else None

    def shape(self, ref: Ref) -> tuple[int | None, ...] | None:
        """As recorded when the model was saved. None if not even the rank is known."""
        shapes = (one for one in self.shape_records(ref) if not one.unknown_rank)
        return next((tuple(tf.TensorShape(one)) for one in shapes), None)

    def shape_records(self, ref: Ref, keys: Iterable[str] = ("_output_shapes",)) -> list[Any]:
        """The protos that hold a tensor's shape. Those of a node lie in its attributes `keys`."""
        records = []
        if node := self.nodes.get(ref.node):
            records = [(node.attr.get(key), ref.output) for key in keys]
        elif self.function:
            position = self.position_of(ref.node)
            if position in self.function.arg_attr:
                records = [(self.function.arg_attr[position].attr.get("_output_shapes"), 0)]
            records.append((self.function.attr.get("_input_shapes"), position))
        return [one for record, at in records if record for one in record.list.shape[at : at + 1]]

    def constant(self, ref: Ref) -> np.ndarray | None:
        """The tensor's value, if it is a constant of this body (through any `Identity`)."""
        node = self.nodes.get(ref.node)
        while node and node.op == "Identity":
            node = self.nodes.get(self.inputs(node)[0].node)
        return tf.make_ndarray(node.attr["value"].tensor) if node and node.op == "Const" else None

    def fresh_name(self, name: str) -> str:
        taken = self._positions
        candidates = (f"{name}_{n}" if n else name for n in range(len(self.nodes) + len(taken) + 1))
        return next(c for c in candidates if c not in self.nodes and c not in taken)

    def add(
        self,
        op: str,
        name: str,
        inputs: Iterable[Ref] = (),
        after: Iterable[str] = (),
        **attrs: Any,
    ) -> Ref:
        """Adds a node, under a variation of `name` if that is taken, and returns its output 0."""
        node = self._list.add(name=self.fresh_name(name), op=op)
        for key, value in attrs.items():
            node.attr[key].CopyFrom(ops.attr_value(value))
        self.nodes[node.name] = node
        self.set_inputs(node, inputs, after)
        return Ref(node.name)

    def add_constant(self, name: str, value: np.ndarray, beside: Ref | None = None) -> Ref:
        """`beside` puts the constant in that tensor's frame, should it lie in a TF1 loop."""
        after = [beside.node] if beside and not self.function else []
        return self.add("Const", name, after=after, value=value, dtype=tf.as_dtype(value.dtype))

    def add_argument(self, name: str, dtype: tf.DType) -> Ref:
        """Gives the function one more argument, the last. Its callers are left alone."""
        assert self.function
        name = self.fresh_name(name)
        self.signature.input_arg.add(name=name, type=dtype.as_datatype_enum)
        self._positions[name] = len(self._positions)
        return Ref(name)

    def keep_arguments(self, positions: Sequence[int]) -> None:
        """Removes the function's other arguments. Its callers are left alone."""
        assert self.function
        function = self.function
        shapes = function.attr.get("_input_shapes")
        for position in sorted(set(self._positions.values()) - set(positions), reverse=True):
            del self.signature.input_arg[position]
            if shapes and position < len(shapes.list.shape):
                del shapes.list.shape[position]
        records = {old: record.SerializeToString() for old, record in function.arg_attr.items()}
        function.ClearField("arg_attr")
        function.ClearField("resource_arg_unique_id")
        for new, old in enumerate(positions):
            function.arg_attr[new].ParseFromString(records.get(old, b""))
        self._positions = {name: position for position, name in enumerate(self.arguments)}

    def add_return(self, ref: Ref) -> None:
        results, dtype = self.signature.output_arg, self.dtype(ref)
        assert dtype is not None
        results.add(name=f"added_result_{len(results)}", type=dtype.as_datatype_enum)
        self.set_return(len(results) - 1, ref)

    def add_control_return(self, name: str) -> None:
        """Makes every call of the function run this node."""
        assert self.function
        self.signature.control_output.append(name)
        self.function.control_ret[name] = name

    def add_cast(self, name: str, source: Ref, old: tf.DType, new: tf.DType) -> Ref:
        return self.add("Cast", name, [source], SrcT=old, DstT=new)

    def set_inputs(
        self, node: NodeDef, inputs: Iterable[Ref], after: Iterable[str] | None = None
    ) -> None:
        """Replaces the node's inputs, and its control inputs too if `after` is given."""
        inputs, after = list(inputs), self.controls(node) if after is None else after
        node.input[:] = [*map(self._spell, inputs), *(f"^{name}" for name in after)]
        for position, ref in enumerate(inputs):
            self._note_reader(ref, node, position)

    def set_input(self, node: NodeDef, position: int, ref: Ref) -> None:
        node.input[position] = self._spell(ref)
        self._note_reader(ref, node, position)

    def set_return(self, position: int, ref: Ref) -> None:
        assert self.function
        self.function.ret[self.signature.output_arg[position].name] = self._spell(ref)

    def redirect(self, old: Ref, new: Ref) -> None:
        """Makes all readers of `old` read `new`, except those that `new` is computed by."""

        def sources(name: str) -> list[str]:
            is_between = name != old.node and name in self.nodes
            return [ref.node for ref in self.inputs(self.nodes[name])] if is_between else []

        own = set(reachable([new.node], sources))
        for node, position in self.readers(old):
            if node.name not in own:
                self.set_input(node, position, new)
        for position, ref in enumerate(self.returns):
            if ref == old:
                self.set_return(position, new)

    def set_op(self, node: NodeDef, op: str, **attrs: Any) -> None:
        """Turns the node into another op with the same outputs, and only these attributes."""
        readers = [(reader, at, self.input(reader, at)) for reader, at in self.consumers(node)]
        returns = self.returns
        node.op = op
        for key in [key for key in node.attr if not key.startswith("_")]:
            del node.attr[key]
        for key, value in attrs.items():
            node.attr[key].CopyFrom(ops.attr_value(value))
        # In a function, an output is spelt with the name that its op gives it.
        for reader, position, ref in readers:
            self.set_input(reader, position, ref)
        for position, ref in enumerate(returns):
            self.set_return(position, ref)

    def remove(self, names: Collection[str]) -> None:
        """Removes these nodes, and the control edges and colocations that name them."""
        for position in reversed(range(len(self._list))):
            node = self._list[position]
            if node.name in names:
                del self.nodes[node.name], self._list[position]
                continue
            if any(name in names for name in self.controls(node)):
                node.input[:] = [i for i in node.input if i[0] != "^" or i[1:] not in names]
            if "_class" in node.attr:
                groups = node.attr["_class"].list.s
                groups[:] = [g for g in groups if g.decode().removeprefix("loc:@") not in names]
                if not groups:
                    del node.attr["_class"]
        if self.function:
            for output in [o for o, name in self.function.control_ret.items() if name in names]:
                del self.function.control_ret[output]
                self.signature.control_output.remove(output)

    @functools.cached_property
    def _readers(self) -> dict[Ref, dict[tuple[str, int], None]]:
        """For each tensor, the inputs that read it or once did, in a stable order."""
        index: dict[Ref, dict[tuple[str, int], None]] = collections.defaultdict(dict)
        for node in self.nodes.values():
            for position, name in enumerate(node.input):
                if name[0] != "^" and (_node_of(name) in self.nodes or name in self._positions):
                    index[self._parse(name)][node.name, position] = None
        return index

    def _note_reader(self, ref: Ref, node: NodeDef, position: int) -> None:
        if "_readers" in vars(self):
            self._readers[ref][node.name, position] = None

    def _parse(self, name: str) -> Ref:
        if not self.function:
            return Ref.parse(name)
        node, _, output = name.partition(":")
        if not output:
            return Ref(node)
        if slots := self.output_slots(self.nodes[node]):
            argument, _, position = output.partition(":")
            return Ref(node, slots.start_of(argument) + int(position or 0))
        # An unregistered op's outputs are numbered in the order in which they are met.
        met = self._unregistered_outputs[node]
        met += [] if output in met else [output]
        return Ref(node, met.index(output))

    def _spell(self, ref: Ref) -> str:
        if not self.function:
            return str(ref) if ref.output else ref.node
        if ref.node not in self.nodes:
            return ref.node
        if slots := self.output_slots(self.nodes[ref.node]):
            return f"{ref.node}:{slots[ref.output].argument}:{slots[ref.output].position}"
        return f"{ref.node}:{self._unregistered_outputs[ref.node][ref.output]}"


def _node_of(name: str) -> str:
    return name.removeprefix("^").partition(":")[0]

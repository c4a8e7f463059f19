"""Finding patterns in one body, and replacing them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.alternatives import swappable_functions
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.evaluate import evaluate
from export_pipeline.transforms.graph.flow import Place
from export_pipeline.transforms.graph.order import conditional, in_order
from export_pipeline.transforms.passes.optimize.constants import Constants, Weight
from export_pipeline.transforms.passes.xla import compiled_functions
from export_pipeline.transforms.savedmodel.draft import Draft

Shape = tuple[int | None, ...]


def editable_bodies(draft: Draft) -> list[Body]:
    """Those that requests run, less those that loading, XLA, cuDNN or a dataset runs too.

    A TF2 model's top graph only calls its signatures, and Python's loader ignores it.
    """
    model, program = draft.model, draft.program
    reach = model.reach()
    opaque = [
        function.name
        for body, node in program.nodes(reach)
        if not program.calls(body, node)
        for function in program.functions_of(node)
    ]
    fixed = program.reach([*model.init_nodes, *draft.custom], opaque).functions
    fixed |= swappable_functions(program) | compiled_functions(program, reach)
    functions = [program.functions[name] for name in sorted(reach.functions - fixed)]
    return functions if draft.objects else [draft.top, *functions]


def editors(draft: Draft, keep: Patterns) -> list["Editor"]:
    constants = Constants(draft, keep)
    return [Editor(body, constants, keep) for body in editable_bodies(draft)]


class Editor:
    """Hides the nodes that must stay as they are, and drops those that an edit leaves unread.

    Hidden are nodes that wait for others, that `keep` names, or that lie in TF1 control flow.
    """

    def __init__(self, body: Body, constants: Constants, keep: Patterns) -> None:
        self.body, self.constants, self._keep = body, constants, keep
        self._conditional = conditional(body)
        self._dropped: set[str] = set()
        self._pinned = {name for node in body.nodes.values() for name in body.controls(node)}
        if body.function:
            self._pinned |= set(body.function.control_ret.values())
        else:
            draft, model = constants.draft, constants.draft.model
            self._pinned |= {ref.node for ref in draft.endpoints()}
            self._pinned |= body.ancestors([*model.init_nodes, *draft.custom, *model.asset_nodes])
        for node in in_order(body):  # In this order, none of these calls goes deep.
            constants.sources(Place(body, Ref(node.name)))

    def nodes(self, among: Collection[str] | None = None) -> Iterator[NodeDef]:
        """The nodes of these ops, inputs first. They may be edited meanwhile."""
        for node in in_order(self.body):
            if (among is None or node.op in among) and self._is_visible(node):
                yield node

    def producer(self, ref: Ref, among: Collection[str]) -> NodeDef | None:
        """The node that gives this tensor, if it is of one of these ops and cannot be fed."""
        node = self.body.nodes.get(ref.node)
        is_match = node and node.op in among and self._is_visible(node)
        return node if is_match and ref.node not in self._pinned else None

    def readers(self, ref: Ref) -> list[NodeDef] | None:
        """All that needs this tensor, or None if that is more than nodes that can be edited."""
        readers = [node for node, _ in self.body.readers(ref)]
        is_closed = ref.node not in self._pinned and ref not in self.body.returns
        return readers if is_closed and all(map(self._is_visible, readers)) else None

    def only_reader(self, ref: Ref) -> NodeDef | None:
        readers = self.readers(ref) or []
        return readers[0] if len(readers) == 1 else None

    def is_constant(self, ref: Ref) -> bool:
        return self.constants.sources(Place(self.body, ref)) is not None

    def value(self, ref: Ref) -> np.ndarray | None:
        return self.known(ref) if self.is_constant(ref) else None

    def known(self, ref: Ref) -> np.ndarray:
        """The value of a tensor that is known to be constant."""
        assert self.is_constant(ref)
        return self.constants.value(Place(self.body, ref))

    def weight(self, ref: Ref) -> Weight | None:
        return self.constants.weight(self.body, ref)

    def shape(self, ref: Ref) -> Shape | None:
        """As recorded when the model was saved. None if not even the rank is known."""
        if weight := self.weight(ref):
            return weight.shape
        if (recorded := self.body.shape(ref)) is not None:
            return recorded
        value = self.value(ref)
        return None if value is None else value.shape

    def region(self, start: Ref, among: Collection[str]) -> list[NodeDef]:
        """The nodes of these ops that need nothing but `start` and constants, inputs first."""
        inside, found = [start], []
        for ref in inside:
            for node, _ in self.body.readers(ref):
                if (
                    node.op in among
                    and Ref(node.name) not in inside
                    and self._is_visible(node)
                    and all(r in inside or self.is_constant(r) for r in self.body.inputs(node))
                ):
                    found.append(node)
                    inside += [] if node.name in self._pinned else [Ref(node.name)]
        return list({node.name: node for node in found}.values())

    def run(self, nodes: Sequence[NodeDef], given: Mapping[Ref, Any]) -> dict[Ref, np.ndarray]:
        """What a region gives for this input, in float64."""
        known = dict(given)
        for node in nodes:
            inputs = [known[r] if r in known else self.known(r) for r in self.body.inputs(node)]
            wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in inputs]
            known[Ref(node.name)] = evaluate(node, wide)
        return known

    def add(
        self, beside: NodeDef, op: str, *inputs: Any, shape: Shape | None = None, **attrs: Any
    ) -> Ref:
        """Adds a node under the name, and on the device, of another. Arrays become constants."""
        refs = [x if isinstance(x, Ref) else self.constant(beside, x) for x in inputs]
        ref = self.body.add(op, f"{beside.name}/{op.lstrip('_')}", refs, **attrs)
        node = self.body.nodes[ref.node]
        node.device = beside.device
        if shape is not None and len(self.body.output_slots(node)) == 1:
            node.attr["_output_shapes"].list.shape.append(tf.TensorShape(shape).as_proto())
        return ref

    def constant(self, beside: NodeDef, value: Any) -> Ref:
        """Numbers become int32 or float32."""
        array = np.asarray(value)
        array = array.astype(np.int32 if array.dtype.kind == "i" else np.float32)
        return self.add(beside, "Const", value=array, dtype=tf.as_dtype(array.dtype))

    def reshape(self, beside: NodeDef, x: Ref, sizes: Any, shape: Shape | None = None) -> Ref:
        if not isinstance(sizes, Ref):
            shape = tuple(None if size < 0 else size for size in sizes)
        index = self.body.dtype(sizes) if isinstance(sizes, Ref) else tf.int32
        return self.add(
            beside, "Reshape", x, sizes, shape=shape, T=self.body.dtype(x), Tshape=index
        )

    def vector(self, beside: NodeDef, ref: Ref) -> Ref:
        """A constant tensor at rank 1. If it was made from a variable of that rank, that."""
        weight = self.weight(ref)
        if weight and len(self.constants.draft.weights[weight.key].tensor.shape) == 1:
            return weight.read
        return self.constant(beside, np.ravel(self.known(ref)))

    def set_input(self, node: NodeDef, position: int, ref: Ref) -> None:
        old = self.body.input(node, position)
        self.body.set_input(node, position, ref)
        self.drop_if_unread(old.node)

    def replace(self, node: NodeDef, new: Ref) -> None:
        """Puts `new` in the place of the node's first output. No other may be in use."""
        body, sources = self.body, self.body.inputs(node)
        if node.name in self._pinned:
            body.set_op(node, "Identity", T=body.dtype(new))
            body.set_inputs(node, [new])
            node.attr.pop("_output_shapes", None)
        else:
            body.redirect(Ref(node.name), new)
        self.drop_if_unread(node.name, *(ref.node for ref in sources))

    def drop_if_unread(self, *names: str) -> None:
        body, pending = self.body, list(names)
        while pending:
            node = body.nodes.get(name := pending.pop())
            if node and self._is_visible(node) and self._is_unread(node):
                pending += [ref.node for ref in body.inputs(node)]
                body.set_inputs(node, [])
                self._dropped.add(name)

    def finish(self) -> None:
        """Removes the dropped nodes, all at once since each removal walks the whole body."""
        self.body.remove(self._dropped)
        self._dropped = set()

    def _is_unread(self, node: NodeDef) -> bool:
        definition = ops.registered(node.op)
        return (
            bool(definition and (not definition.is_stateful or node.op == "ReadVariableOp"))
            and node.name not in self._pinned
            and not self.body.consumers(node)
            and all(ref.node != node.name for ref in self.body.returns)
            and bool(node.input or node.op in ("Const", "NoOp"))
        )

    def _is_visible(self, node: NodeDef) -> bool:
        return not (
            node.name in self._dropped
            or node.name in self._conditional
            or self.body.controls(node)
            or self._keep.match(node.name, node.op)
        )


def is_float32(node: NodeDef) -> bool:
    return ops.attr(node, "T").type == tf.float32.as_datatype_enum


def is_channels_last(node: NodeDef) -> bool:
    return not ops.attr(node, "data_format").s.startswith(b"NC")


def is_per_channel(value: np.ndarray, channels: int, rank: int) -> bool:
    """Whether it broadcasts as one number for each position on the last axis."""
    return value.ndim <= rank and value.shape[-1:] == (channels,) and value.size == channels

"""A concrete function as protos that can be edited, and made callable again."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObjectGraph

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.compat.tf_private import call_flat
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body
from export_pipeline.transforms.graph.flow import Flows, Place
from export_pipeline.transforms.graph.hoist import Hoister
from export_pipeline.transforms.graph.origins import origins
from export_pipeline.transforms.graph.program import Program, Reach
from export_pipeline.transforms.passes.servable import users_line
from export_pipeline.transforms.traversal import reachable

Supplier = Callable[[], tf.Tensor]
"""Gives what a function gets in the place of one of its captures."""
FlatFunction = Callable[[Sequence[Any], Sequence[Any]], list[tf.Tensor]]
"""Takes the inputs and the captures, as flat lists, and gives the outputs as one."""


@dataclass(frozen=True, eq=False)
class Same:
    """Supplies a tensor that already exists."""

    tensor: tf.Tensor

    def __call__(self) -> tf.Tensor:
        return self.tensor


class Editable:
    """`root`'s last arguments are `captures`: eager tensors, or variables to be read."""

    def __init__(self, functions: Sequence[FunctionDef], captures: Sequence[Any]) -> None:
        meta_graph = MetaGraphDef()
        meta_graph.graph_def.library.function.extend(functions)
        self.program = Program(meta_graph)
        self.root = self.program.functions[functions[0].signature.name]
        self.captures = list(captures)
        self.concrete: Any = None
        self.edited = True

    @classmethod
    def of(cls, concrete: Any) -> Self:
        context = tf_private.context.context()
        definition = functools.cache(context.get_function_def)
        names = reachable(
            [concrete.function_def.signature.name],
            lambda name: filter(context.has_function, _named_by(definition(name))),
        )
        editable = cls([*map(definition, names)], [*map(_as_tensor, concrete.captured_inputs)])
        editable.concrete, editable.edited = concrete, False
        return editable

    @property
    def reach(self) -> Reach:
        return self.program.reach([], [self.root.name])

    def nodes(self) -> Iterator[tuple[Body, NodeDef]]:
        return self.program.nodes(self.reach)

    def capture_at(self, place: Place) -> Any:
        """What is captured into this tensor, if it is one of the root's last arguments."""
        if place.body is not self.root or place.ref.node in self.root.nodes:
            return None
        from_end = len(self.root.arguments) - self.root.arguments.index(place.ref.node)
        return self.captures[-from_end] if from_end <= len(self.captures) else None

    def capture_behind(self, flows: Flows, place: Place) -> Any:
        """The capture that this tensor always is, if there is one."""
        found = origins(flows, place)
        return self.capture_at(found[0]) if len(found) == 1 else None

    def source_line(self, body: Body, node: NodeDef) -> str | None:
        return users_line(tf_private.context.context().get_graph_debug_info(body.name), body, node)

    def hoist(self, place: Place, capture: Any) -> bool:
        """Replaces a node's output with a new capture, passed down through every call on the way.

        Returns False, and changes nothing, if some op on the way cannot pass anything down.
        """
        hoister = Hoister(self.program, self.reach)
        if (affected := hoister.affected(place.body)) is None:
            return False
        arguments = hoister.hand_down(affected, tf.TensorSpec(capture.shape, capture.dtype))
        place.body.redirect(place.ref, arguments[place.body])
        remove_unused(place.body, place.ref.node)
        self.captures.append(capture)
        self.edited = True
        return True

    def excerpt(self, body: Body, node: NodeDef, captures: dict[str, Any]) -> "Editable":
        """A function that runs just `node`. `captures` stand for the arguments that it needs."""
        function = FunctionDef()
        function.signature.name, function.signature.is_stateful = f"{body.name}_part_0", True
        for name, capture in captures.items():
            function.signature.input_arg.add(name=name, type=capture.dtype.as_datatype_enum)
        needed = body.ancestors([node.name], controls=False)
        for kept in (kept for name, kept in body.nodes.items() if name in needed):
            function.node_def.append(kept)
            function.node_def[-1].input[:] = [name for name in kept.input if name[0] != "^"]
            function.node_def[-1].attr.pop("_class", None)
        function.signature.control_output.append("done")
        function.control_ret["done"] = node.name
        called = self.program.reach([], set(_named_by(function)) & self.program.functions.keys())
        others = [self.program.functions[name].function for name in sorted(called.functions)]
        return Editable([function, *others], list(captures.values()))

    def compile(self) -> FlatFunction:
        if not self.edited:
            return functools.partial(call_flat, self.concrete)
        function = self._load()
        return lambda inputs, captures: call_flat(function, [*inputs, *captures], [])

    def _load(self) -> Any:
        assert self.root.function
        signature = self.root.function.signature
        described = SavedObjectGraph()
        encode = tf_private.encode_structure
        inputs, outputs = (
            [tf.TensorSpec(None, argument.type) for argument in arguments]
            for arguments in (signature.input_arg, signature.output_arg)
        )
        types = described.concrete_functions[self.root.name]
        types.canonicalized_input_signature.CopyFrom(encode((tuple(inputs), {})))
        types.output_signature.CopyFrom(encode(outputs))
        functions = [self.program.functions[name].function for name in sorted(self.reach.functions)]
        load = tf_private.function_deserialization.load_function_def_library
        return load(FunctionDefLibrary(function=functions), described)[self.root.name]


def shaped_as(concrete: Any, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Gives a compiled function's outputs the shapes that were traced, which editing loses."""
    for output, traced in zip(outputs, concrete.outputs, strict=False):
        output.set_shape(traced.shape)
    return outputs


def remove_unused(body: Body, name: str) -> None:
    """Removes a node whose readers are gone, and whatever only it needed."""
    candidates = body.ancestors([name], controls=False) & body.nodes.keys()
    others = (body.nodes.keys() - candidates) | {ref.node for ref in body.returns}
    body.remove(candidates - body.ancestors(others, controls=False))


def _named_by(function: FunctionDef) -> Iterator[str]:
    for node in function.node_def:
        yield from (named.name for named in ops.function_attrs(node))
        if not ops.registered(node.op):
            yield node.op


def _as_tensor(capture: Any) -> tf.Tensor:
    """A function that was loaded under a distribution strategy captures whole variables."""
    return (
        getattr(capture, "values", [capture])[0].handle
        if isinstance(capture, tf.Variable)
        else capture
    )

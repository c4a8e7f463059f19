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
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Flows, Place
from export_pipeline.transforms.graph.origins import origins, runners
from export_pipeline.transforms.graph.program import LOOPS, Program, Reach
from export_pipeline.transforms.passes.servable import users_line

Supplier = Callable[[], tf.Tensor]
"""Gives what a function gets in the place of one of its captures."""
FlatFunction = Callable[[Sequence[Any], Sequence[Any]], list[tf.Tensor]]
"""Takes the inputs and the captures, as flat lists, and gives the outputs as one."""

# The type lists of the inputs that ops pass on as their functions' last arguments.
_PASSED_ON = ("Tin", "Targuments", "T")
# These tie a function to twins with the same arguments.
_TWIN_ATTRS = ("api_implements", "forward_function_name", "backward_function_name")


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
        functions, pending = {}, [concrete.function_def.signature.name]
        while pending:
            if (name := pending.pop()) not in functions:
                functions[name] = context.get_function_def(name)
                pending += [n for n in _named_by(functions[name]) if context.has_function(n)]
        editable = cls(list(functions.values()), [*map(_as_tensor, concrete.captured_inputs)])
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
        running = runners(self.program, self.reach)
        affected, nodes, pending = [], {}, [place.body]
        while pending:
            if (body := pending.pop()) not in affected:
                affected.append(body)
                for caller, node in running[body.name]:
                    nodes[caller, node.name] = node
                    pending += [caller, *self.program.functions_of(node)]
        if not all(self._can_pass_down(node) for node in nodes.values()):
            return False
        # Inputs are spelt by their ops' definitions, so they are read before those change.
        calls = [
            (caller, node, self._end_of_list(caller, node)) for (caller, _), node in nodes.items()
        ]
        bodies = {body: _add_argument(body, capture) for body in affected}
        for caller, node, position in calls:
            node.input.insert(position, bodies[caller].node)
            self._extend_types(node, capture, bodies)
        place.body.redirect(place.ref, bodies[place.body])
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
        encode = tf.__internal__.saved_model.encode_structure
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

    def _passed_on(self, node: NodeDef) -> str | None:
        definition = self.program.op_def(node.op)
        lists = [argument.type_list_attr for argument in definition.input_arg] if definition else []
        return next((name for name in _PASSED_ON if name in lists), None)

    def _can_pass_down(self, node: NodeDef) -> bool:
        is_call = node.op in self.program.functions
        return is_call or (node.op != "BatchFunction" and self._passed_on(node) is not None)

    def _end_of_list(self, caller: Body, node: NodeDef) -> int:
        definition, name = self.program.op_def(node.op), self._passed_on(node)
        if not definition or not name:
            return len(caller.inputs(node))
        last = [argument.type_list_attr for argument in definition.input_arg].index(name)
        return len(ops.Slots(node, definition.input_arg[: last + 1]))

    def _extend_types(self, node: NodeDef, capture: Any, arguments: dict[Body, Ref]) -> None:
        if name := self._passed_on(node):
            node.attr[name].list.type.append(capture.dtype.as_datatype_enum)
        if node.op in LOOPS:  # A loop hands every argument on to its next round.
            for key in ("output_shapes", "_output_shapes"):
                if key in node.attr and node.attr[key].list.shape:
                    node.attr[key].list.shape.append(capture.shape.as_proto())
            step = self.program.functions[node.attr["body"].func.name]
            assert step.function
            results = step.function.signature.output_arg
            if len(results) < len(step.arguments):
                name = f"{arguments[step].node}_passed_on"
                results.add(name=name, type=capture.dtype.as_datatype_enum)
                step.function.ret[name] = arguments[step].node


def call_flat(concrete: Any, inputs: Sequence[Any], captures: Sequence[Any]) -> list[tf.Tensor]:
    """Calls a concrete function with other captures than its own."""
    outputs = concrete._call_flat(list(inputs), list(captures))
    flat = tf.nest.flatten(outputs, expand_composites=True)
    return [output for output in flat if isinstance(output, tf.Tensor)]


def remove_unused(body: Body, name: str) -> None:
    """Removes a node whose readers are gone, and whatever only it needed."""
    candidates = body.ancestors([name], controls=False) & body.nodes.keys()
    others = (body.nodes.keys() - candidates) | {ref.node for ref in body.returns}
    body.remove(candidates - body.ancestors(others, controls=False))


def _add_argument(body: Body, capture: Any) -> Ref:
    assert body.function
    function, shape = body.function, capture.shape.as_proto()
    function.arg_attr[len(body.arguments)].attr["_output_shapes"].list.shape.append(shape)
    argument = body.add_argument("hoisted", capture.dtype)
    if "_input_shapes" in function.attr:
        function.attr["_input_shapes"].list.shape[-1].CopyFrom(shape)
    for key in _TWIN_ATTRS:
        function.attr.pop(key, None)
    return argument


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

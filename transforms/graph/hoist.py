"""Giving functions one more argument, which every call that leads to them passes down."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.program import LOOPS, Program, Reach
from export_pipeline.transforms.traversal import reachable

# The type lists of the inputs that ops pass on as their functions' last arguments.
_PASSED_ON = ("Tin", "Targuments", "T")
# These tie a function to others that must take the same arguments.
_TWIN_ATTRS = ("api_implements", "forward_function_name", "backward_function_name")


class Hoister:
    def __init__(self, program: Program, within: Reach) -> None:
        self._program, self._users = program, program.users(within)

    def affected(self, body: Body) -> list[Body] | None:
        """The functions that would gain an argument, or None if a caller cannot pass one.

        Those are the function's callers, and its siblings: all branches take the same arguments.
        """

        def tied_to(function: Body) -> list[Body]:
            users = self._users[function.name]
            return [
                b for caller, node in users for b in (caller, *self._program.functions_of(node))
            ]

        found = [function for function in reachable([body], tied_to) if function.function]
        return found if all(self._can_pass(node) for _, node in self.calls(found)) else None

    def calls(self, functions: Sequence[Body]) -> list[tuple[Body, NodeDef]]:
        """The nodes that run any of these functions, each once."""
        users = (user for function in functions for user in self._users[function.name])
        return list({(caller, node.name): (caller, node) for caller, node in users}.values())

    def hand_down(
        self, affected: Sequence[Body], spec: tf.TensorSpec, from_top: Ref | None = None
    ) -> dict[Body, Ref]:
        """Gives each function a last argument, and returns those. The top passes `from_top`."""
        arguments = {body: _add_argument(body, spec) for body in affected}
        sources = arguments | ({self._program.top: from_top} if from_top else {})
        steps = set()
        for caller, node in self.calls(affected):
            inputs = caller.inputs(node)
            if passed_on := self._passed_on(node):
                attr, end = passed_on
                node.attr[attr].list.type.append(spec.dtype.as_datatype_enum)
            inputs.insert(end if passed_on else len(inputs), sources[caller])
            caller.set_inputs(node, inputs)
            if node.op in LOOPS:
                steps.add(self._program.functions[node.attr["body"].func.name])
                node.ClearField("experimental_type")
                for key in ("output_shapes", "_output_shapes"):
                    if key in node.attr and node.attr[key].list.shape:
                        node.attr[key].list.shape.append(spec.shape.as_proto())
        for step in steps:  # A loop hands every argument on to its next round.
            step.add_return(arguments[step])
        return arguments

    def _can_pass(self, node: NodeDef) -> bool:
        is_call = node.op in self._program.functions
        return is_call or (node.op != "BatchFunction" and self._passed_on(node) is not None)

    def _passed_on(self, node: NodeDef) -> tuple[str, int] | None:
        """The attribute that lists the types of the inputs passed on, and where those end."""
        definition = self._program.op_def(node.op)
        arguments = definition.input_arg if definition else []
        lists = [argument.type_list_attr for argument in arguments]
        attr = next((name for name in _PASSED_ON if name in lists), None)
        return (attr, len(ops.Slots(node, arguments[: lists.index(attr) + 1]))) if attr else None


def _add_argument(body: Body, spec: tf.TensorSpec) -> Ref:
    assert body.function
    function, shape = body.function, spec.shape.as_proto()
    function.arg_attr[len(body.arguments)].attr["_output_shapes"].list.shape.append(shape)
    if "_input_shapes" in function.attr:
        function.attr["_input_shapes"].list.shape.append(shape)
    for key in _TWIN_ATTRS:
        function.attr.pop(key, None)
    return body.add_argument("hoisted", spec.dtype)

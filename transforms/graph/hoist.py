"""Handing a tensor of the top graph to a function, through every call that leads there."""

from collections.abc import Mapping

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.program import BRANCHES, LOOPS, PLAIN_CALLS, Program, Reach


class Hoister:
    def __init__(self, program: Program, within: Reach) -> None:
        self._program = program
        self._users: dict[str, list[tuple[Body, NodeDef]]] = {name: [] for name in within.functions}
        for body, node in program.nodes(within):
            for function in program.functions_of(node):
                self._users[function.name].append((body, node))

    def affected(self, body: Body) -> dict[str, Body] | None:
        """The functions that would gain an argument, or None if a caller cannot pass one.

        Those are the function's callers, and its siblings: all branches take the same arguments.
        """
        found, pending = {}, [body]
        while pending:
            if (function := pending.pop()).function and function.name not in found:
                found[function.name] = function
                for caller, node in self._users[function.name]:
                    if node.op not in PLAIN_CALLS | LOOPS | BRANCHES:
                        return None
                    pending += [caller, *self._program.functions_of(node)]
        return found

    def hand_down(self, ref: Ref, dtype: tf.DType, affected: Mapping[str, Body]) -> dict[str, Ref]:
        """Gives each function a last argument that is `ref`. Returns those, by function."""
        arguments = {name: body.add_argument("hoisted", dtype) for name, body in affected.items()}
        calls = {(c.name, n.name): (c, n) for name in affected for c, n in self._users[name]}
        for caller, node in calls.values():
            caller.set_inputs(node, [*caller.inputs(node), arguments.get(caller.name, ref)])
            node.attr["T" if node.op in LOOPS else "Tin"].list.type.append(dtype.as_datatype_enum)
            if node.op in LOOPS:
                node.ClearField("experimental_type")
                for key in ("output_shapes", "_output_shapes"):
                    if key in node.attr and node.attr[key].list.shape:
                        node.attr[key].list.shape.add(unknown_rank=True)
        for name in {node.attr["body"].func.name for _, node in calls.values() if node.op in LOOPS}:
            step = affected[name]
            step.add_return(step.add("Identity", "hoisted_again", [arguments[name]], T=dtype))
        return arguments

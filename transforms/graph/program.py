"""A MetaGraph's top graph and function library, and the calls that join them."""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body
from export_pipeline.transforms.traversal import reachable

PLAIN_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})


class CallSite(NamedTuple):
    """A node that hands its inputs to a function, one for one."""

    caller: Body
    node: NodeDef
    callee: Body
    first_input: int = 0
    """The node's input that becomes argument 0: a branch keeps its predicate to itself."""
    gives_outputs: bool = True
    """Whether the function's results are the node's outputs. A loop's condition's are not."""


@dataclass(frozen=True)
class Reach:
    """A part of a program: some nodes of the top graph, and every function that they can run."""

    top: frozenset[str]
    functions: frozenset[str]

    def holds(self, body: Body, node: NodeDef) -> bool:
        return body.name in self.functions if body.function else node.name in self.top


class Program:
    def __init__(self, meta_graph: MetaGraphDef) -> None:
        self.meta_graph = meta_graph
        self.top = Body(meta_graph.graph_def, self.op_def)
        self.functions = {
            function.signature.name: Body(function, self.op_def)
            for function in meta_graph.graph_def.library.function
        }

    @property
    def bodies(self) -> list[Body]:
        return [self.top, *self.functions.values()]

    def op_def(self, op: str) -> OpDef | None:
        """None for an op that is not registered. In TF1 graphs a function's name is an op."""
        return self.functions[op].signature if op in self.functions else ops.registered(op)

    def nodes(self, within: Reach | None = None) -> Iterator[tuple[Body, NodeDef]]:
        for body in self.bodies:
            if not (within and body.function) or body.name in within.functions:
                for node in list(body.nodes.values()):
                    if not within or within.holds(body, node):
                        yield body, node

    def functions_of(self, node: NodeDef) -> list[Body]:
        """Every function that the node can run, in whatever way (a dataset's map, say)."""
        names = [node.op, *(function.name for function in ops.function_attrs(node))]
        return [self.functions[name] for name in names if name in self.functions]

    def calls(self, body: Body, node: NodeDef) -> list[CallSite]:
        """The calls that a node makes, if we know how its inputs reach its functions."""
        if node.op in LOOPS:
            return [
                CallSite(body, node, self.functions[node.attr[role].func.name], 0, role == "body")
                for role in ("cond", "body")
            ]
        if node.op in (*PLAIN_CALLS, *BRANCHES, "BatchFunction") or node.op in self.functions:
            return [
                CallSite(body, node, f, int(node.op in BRANCHES)) for f in self.functions_of(node)
            ]
        return []

    def callers(self, within: Reach | None = None) -> dict[str, list[CallSite]]:
        """The calls of each function, by its name."""
        found = collections.defaultdict(list)
        for body, node in self.nodes(within):
            for call in self.calls(body, node):
                found[call.callee.name].append(call)
        return found

    def users(self, within: Reach) -> dict[str, list[tuple[Body, NodeDef]]]:
        """The nodes that run each function, by its name: calls, and also datasets and the like."""
        found = collections.defaultdict(list)
        for body, node in self.nodes(within):
            for function in self.functions_of(node):
                found[function.name].append((body, node))
        return found

    def reach(self, roots: Iterable[str], functions: Iterable[str] = ()) -> Reach:
        """All that these top-graph nodes, and these functions, need in order to run."""
        top = self.top.ancestors(roots) & self.top.nodes.keys()
        starts = [f for name in top for f in self.functions_of(self.top.nodes[name])]
        starts += [self.functions[name] for name in functions]
        reached = reachable(
            starts,
            lambda body: [f for node in body.nodes.values() for f in self.functions_of(node)],
        )
        return Reach(frozenset(top), frozenset(body.name for body in reached))

    def add_function(self, name: str) -> Body:
        """An empty function. Its name ends in a number, as fingerprinting requires."""
        names = (f"{name}_{n}" for n in itertools.count(len(self.functions)))
        function: FunctionDef = self.meta_graph.graph_def.library.function.add()
        function.signature.name = next(n for n in names if n not in self.functions)
        self.functions[function.signature.name] = body = Body(function, self.op_def)
        return body

    def remove_functions(self, names: Collection[str]) -> None:
        library = self.meta_graph.graph_def.library.function
        for position in reversed(range(len(library))):
            if (name := library[position].signature.name) in names:
                del self.functions[name], library[position]

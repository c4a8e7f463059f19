"""The order in which a body's nodes run, and which of them may not."""

import graphlib

from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph.body import Body
from export_pipeline.transforms.traversal import reachable


def in_order(body: Body) -> list[NodeDef]:
    """Each node after its inputs, but for the edge that closes a TF1 loop."""
    sources = {
        name: [] if node.op.endswith("NextIteration") else [r.node for r in body.inputs(node)]
        for name, node in body.nodes.items()
    }
    names = graphlib.TopologicalSorter(sources).static_order()
    return [body.nodes[name] for name in names if name in body.nodes]


def conditional(body: Body) -> set[str]:
    """The nodes of TF1's loops and branches, whose tensors exist only at times."""

    def followers(name: str) -> list[str]:
        node = body.nodes[name]
        ends = node.op.endswith(("Merge", "Exit"))
        return [] if ends else [reader.name for reader, _ in body.consumers(node)]

    starts = [name for name, node in body.nodes.items() if node.op.endswith(("Switch", "Enter"))]
    return set(reachable(starts, followers))

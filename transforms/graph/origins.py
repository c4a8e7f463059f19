"""Where a tensor comes from, through identities, calls, loops and branches."""

import collections

from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph.body import Body
from export_pipeline.transforms.graph.flow import Flows, Place
from export_pipeline.transforms.graph.program import Program, Reach


def origins(flows: Flows, place: Place) -> list[Place]:
    """The tensors that may be passed on, unchanged, to become this one."""
    found, seen, pending = [], {place}, [place]
    while pending:
        current = pending.pop()
        sources = flows.sources(current)
        if not sources:
            found.append(current)
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return found


def runners(program: Program, within: Reach) -> dict[str, list[tuple[Body, NodeDef]]]:
    """The nodes that run each function, by its name: calls, and also datasets and the like."""
    found = collections.defaultdict(list)
    for body, node in program.nodes(within):
        for function in program.functions_of(node):
            found[function.name].append((body, node))
    return found

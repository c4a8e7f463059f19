"""Where a tensor comes from, through identities, calls, loops and branches."""

from export_pipeline.transforms.graph.flow import Flows, Place
from export_pipeline.transforms.traversal import reachable


def origins(flows: Flows, place: Place) -> list[Place]:
    """The tensors that may be passed on, unchanged, to become this one."""
    return [found for found in reachable([place], flows.sources) if not flows.sources(found)]

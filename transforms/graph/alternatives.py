"""Functions that Grappler may swap for one another, as it does for Keras 2's cuDNN kernels.

Nothing calls an alternative, yet it must be kept, and take what the function that it replaces does.
"""

import collections

from export_pipeline.transforms.graph.body import Body
from export_pipeline.transforms.graph.program import Program


def alternatives(program: Program, reached: frozenset[str]) -> set[str]:
    return {name for names in _families(program) if names & reached for name in names} - reached


def swappable_functions(program: Program) -> frozenset[str]:
    """Every function that has an alternative, and all that those call."""
    return program.reach([], set().union(*_families(program))).functions


def _families(program: Program) -> list[set[str]]:
    by_api = collections.defaultdict(set)
    for name, body in program.functions.items():
        by_api[_api(body)].add(name)
    return [names for api, names in by_api.items() if api and len(names) > 1]


def _api(body: Body) -> bytes:
    assert body.function
    attrs = body.function.attr
    for_training = "forward_function_name" in attrs or "backward_function_name" in attrs
    return attrs["api_implements"].s if "api_implements" in attrs and not for_training else b""

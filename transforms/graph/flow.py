"""Where a tensor goes: through identities, calls, loops and branches, to the ops that use it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.program import LOOPS, CallSite, Program, Reach
from export_pipeline.transforms.traversal import reachable

VARIABLES = frozenset({"VarHandleOp", "VariableV2", "Variable"})
GATHERS = frozenset({"ResourceGather", "GatherV2", "Gather"})
SHAPES = frozenset({"VariableShape", "Shape"})

# Ops whose output 0 is their input 0; reading a variable counts, so that one flow covers
# a variable's handle and its value.
_RELAYS = frozenset(
    {"Identity", "RefIdentity", "StopGradient", "Snapshot", "ReadVariableOp", "EnsureShape"}
    | {"Enter", "RefEnter", "Exit", "RefExit", "NextIteration", "RefNextIteration"}
)
_HANDLE_READERS = frozenset(
    {"ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
    | {"IsVariableInitialized", "DisableCopyOnRead"}
)


class Place(NamedTuple):
    body: Body
    ref: Ref


class Use(NamedTuple):
    body: Body
    node: NodeDef
    position: int


@dataclass
class Flow:
    """One tensor's way through a program."""

    places: dict[Place, None] = field(default_factory=dict)
    """Every tensor that may be this one (for a variable: its handle or its whole value)."""

    relays: list[Use] = field(default_factory=list)
    """The inputs through which it is passed on unchanged."""

    uses: list[Use] = field(default_factory=list)
    """The inputs at which something is done with it."""

    returns: list[tuple[Body, int]] = field(default_factory=list)
    """The function results that it becomes."""

    exclusive: bool = True
    """Whether those places hold nothing else. A function that two weights share breaks this."""


class Flows:
    """Follows tensors within one part of a program. Make a new one after adding calls."""

    def __init__(self, program: Program, within: Reach | None = None) -> None:
        self._program, self._within = program, within
        self._callers = program.callers(within)

    def follow(self, body: Body, *refs: Ref) -> Flow:
        """The flow of one tensor, or of several taken as one."""
        starts = [Place(body, ref) for ref in refs]
        flow = Flow()
        flow.places = dict.fromkeys(reachable(starts, lambda place: self._next(place, flow)))
        passed_on = [place for place in flow.places if place not in starts]
        flow.exclusive = all(s in flow.places for place in passed_on for s in self.sources(place))
        return flow

    def of_variable(self, *names: str) -> Flow:
        return self.follow(self._program.top, *map(Ref, names))

    def sources(self, place: Place) -> list[Place]:
        """One step backwards: the tensors that this one is passed on from, if any."""
        body, ref = place
        if ref.node not in body.nodes:
            position = body.position_of(ref.node)
            return [s for call in self._callers[body.name] for s in self._feeding(call, position)]
        node = body.nodes[ref.node]
        if calls := self._program.calls(body, node):
            if node.op in LOOPS:
                return self._feeding(calls[0], ref.output)
            return [Place(call.callee, call.callee.returns[ref.output]) for call in calls]
        return [
            Place(body, source)
            for position, source in enumerate(body.inputs(node))
            if ref.output in _relayed_to(node, position)
        ]

    def _feeding(self, call: CallSite, position: int) -> list[Place]:
        found = [Place(call.caller, call.caller.input(call.node, call.first_input + position))]
        if call.node.op in LOOPS:
            step = self._program.calls(call.caller, call.node)[1].callee
            found.append(Place(step, step.returns[position]))
        return found

    def _next(self, place: Place, flow: Flow) -> Iterator[Place]:
        body, ref = place
        for node, position in body.readers(ref):
            if not self._within or self._within.holds(body, node):
                onward = list(self._through(body, node, position))
                (flow.relays if onward else flow.uses).append(Use(body, node, position))
                yield from onward
        for position, returned in enumerate(body.returns):
            if returned == ref:
                flow.returns.append((body, position))
                for call in self._callers[body.name]:
                    if call.gives_outputs and call.node.op in LOOPS:
                        yield from self._through(call.caller, call.node, position)
                    elif call.gives_outputs:
                        yield Place(call.caller, Ref(call.node.name, position))

    def _through(self, body: Body, node: NodeDef, position: int) -> Iterator[Place]:
        for call in self._program.calls(body, node):
            if position >= call.first_input:
                yield Place(call.callee, call.callee.argument_at(position - call.first_input))
        outputs = [position] if node.op in LOOPS else _relayed_to(node, position)
        yield from (Place(body, Ref(node.name, output)) for output in outputs)


def may_write(program: Program, use: Use) -> bool:
    """Whether this use of a variable can change it. An op that we do not know might."""
    body, node, position = use
    definition = program.op_def(node.op)
    if node.op in _HANDLE_READERS:
        return False
    if definition and body.input_slots(node)[position].argument in (
        argument.name for argument in definition.input_arg if argument.is_ref
    ):
        return True
    dtype = body.dtype(body.input(node, position))
    return dtype is not None and dtype.name == "resource"


def _relayed_to(node: NodeDef, position: int) -> list[int]:
    if node.op == "IdentityN":
        return [position]
    if node.op in ("Merge", "RefMerge"):
        return [0]
    if node.op in ("Switch", "RefSwitch") and position == 0:
        return [0, 1]
    return [0] if node.op in _RELAYS and position == 0 else []

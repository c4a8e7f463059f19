"""Tells the side effects that some output depends on from those that none does."""

from collections.abc import Iterable
from typing import Literal

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body
from export_pipeline.transforms.graph.flow import Flows, Place, Use, may_write
from export_pipeline.transforms.graph.origins import origins
from export_pipeline.transforms.graph.program import BRANCHES, LOOPS, Program, Reach

Kind = Literal["assert", "print", "write"]

TABLE_FILLS = frozenset(
    {"LookupTableImportV2", "InitializeTableV2", "InitializeTableFromTextFileV2"}
    | {"InitializeTableFromDataset", "InitializeTable", "InitializeTableFromTextFile"}
)
_ASSERTS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
_PRINTS = frozenset({"Print", "PrintV2"})
_HARMLESS = frozenset(
    {"ReadVariableOp", "Identity", "IdentityN", "RefIdentity", "Enter", "RefEnter", "Switch"}
    | {"RefSwitch", "Merge", "RefMerge", "Exit", "NextIteration"}
    | {"LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2", "LookupTableFind"}
)
_PYTHON = frozenset({"PyFunc", "EagerPyFunc"})
_DISK, _UNKNOWN = "the disk", "unknown"

State = Place | str
"""A variable, table or other resource: its shared name, or else the tensor that it starts as."""


class Effects:
    """The asserts, prints and writes in a part of a program.

    Attributes:
        needless: those that no output depends on, by body and node name.
        running: by body, the nodes that must run although no tensor of theirs may be needed.
    """

    def __init__(self, program: Program, within: Reach, outputs: Iterable[Place]) -> None:
        self._program, self._flows = program, Flows(program, within)
        self._users = program.users(within)
        self._live: set[Place] = set()
        self._read: set[State] = set()
        self.running: dict[Body, set[str]] = {body: set() for body in program.bodies}
        self.needless: dict[tuple[Body, str], Kind] = {}
        writes: dict[tuple[Body, str], list[State]] = {}
        self._need(outputs)
        for body, node in program.nodes(within):
            if node.op in _ASSERTS | _PRINTS:
                self.needless[body, node.name] = "assert" if node.op in _ASSERTS else "print"
            elif node.op in TABLE_FILLS | _PYTHON or not program.op_def(node.op):
                self._run(body, node)
            elif states := self.written_by(body, node):
                writes[body, node.name] = states
        # A write that stays needs its own inputs, and so may keep further writes.
        while kept := [write for write, states in writes.items() if self._is_read(states)]:
            for body, name in kept:
                del writes[body, name]
                self._run(body, body.nodes[name])
        self.needless |= dict.fromkeys(writes, "write")

    def written_by(self, body: Body, node: NodeDef) -> list[State]:
        if node.op == "WriteFile":
            return [_DISK]
        if node.op in _HARMLESS or self._program.calls(body, node):
            return []
        return [
            self._state(origin)
            for position, ref in enumerate(body.inputs(node))
            if may_write(self._program, Use(body, node, position))
            for origin in origins(self._flows, Place(body, ref))
        ]

    def _is_read(self, states: list[State]) -> bool:
        return _UNKNOWN in self._read or _UNKNOWN in states or not self._read.isdisjoint(states)

    def _state(self, place: Place) -> State:
        body, ref = place
        if (node := body.nodes.get(ref.node)) is None:
            return _UNKNOWN if self._users[body.name] else place
        if name := ops.attr(node, "shared_name").s:
            return name.decode(errors="replace")
        is_made_here = (definition := self._program.op_def(node.op)) and definition.is_stateful
        return place if is_made_here else _UNKNOWN

    def _run(self, body: Body, node: NodeDef) -> None:
        """Keeps a node, and the calls on the way to it."""
        if node.name not in self.running[body]:
            self.running[body].add(node.name)
            self._need(self._always_needed(body, node))
            for caller, runner in self._users[body.name]:
                self._run(caller, runner)

    def _need(self, places: Iterable[Place]) -> None:
        pending = list(places)
        while pending:
            if (place := pending.pop()) in self._live:
                continue
            self._live.add(place)
            sources = self._flows.sources(place)
            node = place.body.nodes.get(place.ref.node)
            pending += sources + (self._always_needed(place.body, node) if node else [])
            if node and node.op == "ReadFile":
                self._read.add(_DISK)
            if not sources and self._holds_state(place, node):
                self._read.add(self._state(place))

    def _holds_state(self, place: Place, node: NodeDef | None) -> bool:
        definition = self._program.op_def(node.op) if node else None
        if node and definition and any(output.is_ref for output in definition.output_arg):
            return not place.body.inputs(node)
        return place.body.dtype(place.ref) == tf.resource

    def _always_needed(self, body: Body, node: NodeDef) -> list[Place]:
        """What a node needs whichever of its results is wanted. A call needs little."""
        inputs = [Place(body, ref) for ref in body.inputs(node)]
        calls = self._program.calls(body, node)
        if node.op in LOOPS:
            return [Place(calls[0].callee, calls[0].callee.returns[0])]
        if calls:
            return inputs[:1] if node.op in BRANCHES else []
        functions = self._program.functions_of(node)
        return inputs + [Place(function, ref) for function in functions for ref in function.returns]

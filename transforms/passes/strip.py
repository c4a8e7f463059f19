"""Drops the asserts, prints and writes that feed no output.

Rules:
1. It reaches every function that a signature can run: nested calls, branches and loops.
2. A write stays if any signature's outputs read that state, directly or through another write.
3. Filling a table stays, and so does all that loading runs.
4. What stays runs in the order in which it did.
"""

from collections.abc import Iterable
from typing import Any

from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Flows, Place
from export_pipeline.transforms.graph.origins import origins
from export_pipeline.transforms.graph.program import Program, Reach
from export_pipeline.transforms.passes.effects import Effects, Kind
from export_pipeline.transforms.passes.files import SUMMARY_OPS
from export_pipeline.transforms.savedmodel.model import TABLE_INITIALIZERS, SavedModel
from export_pipeline.transforms.traversal import reachable

Dropped = dict[str, Any]
"""`kind` (assert, print or write), `op`, `node`, `function`, and a `detail` for people."""

_DETAIL_LENGTH = 120


def strip_control_dependencies(model: SavedModel) -> list[Dropped]:
    """Strips the model's signatures, and returns what it dropped."""
    program = model.program
    outputs = [Place(program.top, ref) for ref in model.tensors()]
    roots = [*model.init_nodes, model.restore_op, *model.collection(TABLE_INITIALIZERS)]
    return strip(program, model.reach(), outputs, loading=program.reach(roots))


def drop_summaries(program: Program) -> list[Dropped]:
    """Nothing can read a summary back, so these go even from loading, with their folder's name."""
    found = [(body, node) for body, node in program.nodes() if node.op in SUMMARY_OPS]
    for body, node in found:
        if node.op.startswith("Create"):
            _forget_folder(program, Place(body, body.input(node, 1)))
    dropped = [_dropped(body, node, "write", "a summary") for body, node in found]
    for body, node in found:
        body.set_inputs(node, [])
        body.set_op(node, "NoOp")
    return dropped


def strip(
    program: Program, within: Reach, outputs: list[Place], loading: Reach | None = None
) -> list[Dropped]:
    """Strips a part of a program down to what `outputs` need. `loading` is left alone."""
    effects = Effects(program, within, outputs)
    loading = loading or Reach(frozenset(), frozenset())
    functions = [program.functions[name] for name in sorted(within.functions - loading.functions)]
    # Described first, since naming a write's variable takes the callers as they were.
    described = {key: _describe(effects, *key, kind) for key, kind in effects.needless.items()}
    dropped: list[Dropped] = []
    for body in (program.top, *functions):
        names = [name for name, node in body.nodes.items() if within.holds(body, node)]
        names = [name for name in names if not loading.holds(body, body.nodes[name])]
        roots = [ref.node for ref in body.returns] + [p.ref.node for p in outputs if p.body is body]
        passing = _silence_prints(body, names)
        needed = body.ancestors([*roots, *effects.running[body]], controls=False)
        doomed = {name for name in names if name not in needed}
        if any(body.nodes[name].op in ("Switch", "RefSwitch") for name in names):
            doomed &= _computed_from(body, {n for n in doomed if (body, n) in effects.needless})
        gone = [name for name in names if name in doomed or name in passing]
        dropped += [described[body, name] for name in gone if (body, name) in described]
        _bypass(body, doomed, [name for name in names if name not in doomed])
    return dropped


def _forget_folder(program: Program, folder: Place) -> None:
    flows = Flows(program, program.reach(program.top.nodes, program.functions))
    for body, ref in origins(flows, folder):
        node = body.nodes.get(ref.node)
        is_private = all(use.node.op in SUMMARY_OPS for use in flows.follow(body, ref).uses)
        if node and node.op == "Const" and is_private:
            node.attr["value"].tensor.string_val[:] = [b""]


def _silence_prints(body: Body, names: Iterable[str]) -> set[str]:
    """TF1's `Print` passes a tensor on, so it becomes an `Identity`."""
    prints = {name for name in names if body.nodes[name].op == "Print"}
    for node in map(body.nodes.__getitem__, prints):
        body.set_inputs(node, body.inputs(node)[:1])
        body.set_op(node, "Identity", T=body.dtype(Ref(node.name)))
    return prints


def _computed_from(body: Body, names: set[str]) -> set[str]:
    """In TF1's control flow, edges also mark branches and frames: so only these nodes can go."""
    found = set(
        reachable(names, lambda name: [n.name for n, _ in body.consumers(body.nodes[name])])
    )
    # A merge marks the end of a branch, so whatever it takes has to stay.
    merges = [name for name in found if body.nodes[name].op.endswith("Merge")]
    return found - body.ancestors(merges, controls=False)


def _bypass(body: Body, doomed: set[str], staying: list[str]) -> None:
    """Makes whatever waited for a doomed node wait for what that node waited for."""
    for node in map(body.nodes.__getitem__, staying):
        if not doomed.isdisjoint(after := body.controls(node)):
            body.set_inputs(node, body.inputs(node), _survivors(body, after, doomed))
    if function := body.function:
        final = _survivors(body, function.control_ret.values(), doomed)
        body.remove(doomed)
        for name in final:
            if name not in function.control_ret.values():
                body.add_control_return(name)


def _survivors(body: Body, names: Iterable[str], doomed: set[str]) -> list[str]:
    """The nearest nodes, among these and their ancestors, that stay."""

    def sources(name: str) -> list[str]:
        node = body.nodes[name] if name in doomed else None
        return [*(ref.node for ref in body.inputs(node)), *body.controls(node)] if node else []

    return sorted(name for name in set(reachable(names, sources)) - doomed if name in body.nodes)


def _describe(effects: Effects, body: Body, name: str, kind: Kind) -> Dropped:
    node = body.nodes[name]
    if kind == "write":
        states = effects.written_by(body, node)
        detail = ", ".join(state if isinstance(state, str) else state.ref.node for state in states)
    else:
        detail = _message(body, node)
    return _dropped(body, node, kind, " ".join(detail.split())[:_DETAIL_LENGTH])


def _dropped(body: Body, node: NodeDef, kind: Kind, detail: str) -> Dropped:
    where = {"op": node.op, "node": node.name, "function": body.name or None}
    return {"kind": kind, **where, "detail": detail}


def _message(body: Body, node: NodeDef) -> str:
    """The fixed words of an assert or a print."""
    words = [ops.attr(node, "message").s]
    for ref in body.inputs(node):
        if source := body.nodes.get(ref.node):
            words.append(ops.attr(source, "template").s)
            words += ops.attr(source, "value").tensor.string_val
    return b" ".join(words).decode(errors="replace")

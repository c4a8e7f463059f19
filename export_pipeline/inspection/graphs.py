"""Whether two graphs compute the same, whatever their nodes and functions are called.

A graph is spelt out as a walk from its outputs, with nodes numbered as they are met. Ops,
attributes, constants and wiring all count. Save and restore functions, and all else that serving
never runs, do not.
"""

import collections
import hashlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.inspection.contents import Contents
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.hashing import file_digest
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.tracing.digest import GENERATED_ATTRIBUTES
from export_pipeline.transforms.weights.names import in_natural_order

# All that an unchanged builder may vary in, and settings of the process that saved the model.
_INCIDENTAL = GENERATED_ATTRIBUTES | {
    *("container", "frame_name", "token", "use_node_name_sharing"),
    *("allowed_devices", "config", "executor_type"),
}
_MOST_DETAILS = 3
_MOST_VALUES_SHOWN = 6


def graph_changes(a: Contents, b: Contents, pairs: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each difference. `pairs` gives B's checkpoint key for each of A's."""
    old = _Graph(
        a, {node: pairs.get(key, key) for node, key in a.variables.items()}, _renamed(a, b)
    )
    new = _Graph(b, b.variables, {})
    if not (a.saved_model and b.saved_model):
        yield from _changes("The graph", old.whole(), new.whole())
    else:
        shared = [name for name in a.signatures if name in b.signatures]
        found = [
            change
            for name in shared
            for change in _changes(f"Signature {name!r}", old.serving([name]), new.serving([name]))
        ]
        # In one walk with the signatures, it shows which of their tables each step fills.
        loading = (graph.serving(shared, loading=True) for graph in (old, new))
        yield from found or _changes("Loading the model", *loading)
        if sorted(a.saved_model.tags) != sorted(b.saved_model.tags):
            yield f"The tags were {a.saved_model.tags}, and are {b.saved_model.tags}."
    if a.devices.keys() != b.devices.keys():
        before, after = (", ".join(sorted(side.devices)) or "no device" for side in (a, b))
        yield f"Ops were pinned to {before}, and are pinned to {after}."


def _renamed(a: Contents, b: Contents) -> dict[str, str]:
    """B's name for each asset that has only changed its name, as a temporary file does."""
    new = {file_digest(b.assets[name]): name for name in b.assets.keys() - a.assets.keys()}
    gone = a.assets.keys() - b.assets.keys()
    return {name: new.get(file_digest(a.assets[name]), name) for name in gone}


class _Walk:
    """A digest, and the nodes behind it by what each does on its own."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.nodes: dict[bytes, list[NodeDef]] = collections.defaultdict(list)
        self.functions: dict[str, int] = {}

    def say(self, *words: object) -> None:
        self.digest.update(repr(words).encode())


class _Graph:
    def __init__(
        self, contents: Contents, variables: Mapping[str, str], renamed: Mapping[str, str]
    ) -> None:
        assert contents.program
        self._program, self._model = contents.program, contents.saved_model
        self._variables = variables
        assets = self._model.assets if self._model else []
        self._assets = {
            Ref.parse(asset.tensor_info.name).node: renamed.get(asset.filename, asset.filename)
            for asset in assets
        }

    def whole(self) -> _Walk:
        """All of a TF1 checkpoint's graph but its savers, which hold the names of files."""
        names = [n for n in self._program.top.nodes if not n.partition("/")[0].startswith("save")]
        return self._walk(list(map(Ref, sorted(names, key=in_natural_order))), {})

    def serving(self, signatures: Sequence[str], loading: bool = False) -> _Walk:
        assert self._model
        chosen = [self._model.signatures[name] for name in signatures]
        roots = [Ref.parse(end.tensor) for one in chosen for end in endpoints(one.outputs).values()]
        if loading:
            roots += map(Ref, self._model.init_nodes)
        fed = {
            Ref.parse(e.tensor): name for one in chosen for name, e in endpoints(one.inputs).items()
        }
        return self._walk(roots, fed)

    def _walk(self, roots: list[Ref], fed: Mapping[Ref, str]) -> _Walk:
        walk = _Walk()
        self._spell(walk, self._program.top, roots, fed)
        done = 0
        while done < len(walk.functions):  # Spelling one function can meet more.
            body = self._program.functions[list(walk.functions)[done]]
            assert body.function
            effects = sorted(body.function.control_ret.values(), key=in_natural_order)
            arguments = {Ref(name): str(position) for position, name in enumerate(body.arguments)}
            self._spell(walk, body, [*body.returns, *map(Ref, effects)], arguments)
            done += 1
        return walk

    def _spell(self, walk: _Walk, body: Body, roots: list[Ref], fed: Mapping[Ref, str]) -> None:
        numbers: dict[str, int] = {}
        met: list[str] = []

        def refer(refs: Iterable[Ref]) -> list[object]:
            spelt: list[object] = []
            for ref in refs:
                if ref not in fed and numbers.setdefault(ref.node, len(met)) == len(met):
                    met.append(ref.node)
                spelt.append(fed[ref] if ref in fed else (numbers[ref.node], ref.output))
            return spelt

        walk.say(refer(roots))
        for name in met:  # It grows as it is read.
            node = body.nodes[name]
            own = self._describe(body, node)
            walk.nodes[own].append(node)
            after = map(Ref, sorted(body.controls(node), key=in_natural_order))
            calls = [
                walk.functions.setdefault(name, len(walk.functions))
                for name in _called(node, self._program.functions)
            ]
            walk.say(own, calls, refer(body.inputs(node)), refer(after))

    def _describe(self, body: Body, node: NodeDef) -> bytes:
        """What a node does, apart from its inputs and its functions."""
        if not body.function and node.name in self._assets:
            return f"asset {self._assets[node.name]}".encode()
        digest = hashlib.sha256(b"call" if node.op in self._program.functions else node.op.encode())
        if not body.function:
            digest.update(self._variables.get(node.name, "").encode())
        for name, value in _attributes(node).items():
            digest.update(name.encode() + value.SerializeToString(deterministic=True))
        return digest.digest()


def _called(node: NodeDef, known: Container[str]) -> list[str]:
    """The node's functions in a fixed order: a map of attributes has none."""
    values = (node.attr[name] for name in sorted(node.attr))
    names = [node.op, *(f.name for value in values for f in (value.func, *value.list.func))]
    return [name for name in names if name in known]


def _attributes(node: NodeDef) -> dict[str, Any]:
    """The attributes that decide the result. One that is absent equals its default."""
    bare = NodeDef(op=node.op)
    return {
        name: value
        for name, value in sorted(node.attr.items())
        if not (name.startswith("_") or name in _INCIDENTAL)
        and not (value.HasField("func") or value.list.func)
        and value != ops.attr(bare, name)
    }


def _changes(what: str, old: _Walk, new: _Walk) -> Iterator[str]:
    if old.digest.digest() == new.digest.digest():
        return
    gone, come = _surplus(old, new), _surplus(new, old)
    edits = [_edit(gone[name], come[name]) for name in gone if name in come]
    details = [_some(edits, "; ")] if edits else []
    for nodes, others, verb in ((gone, come, "lost"), (come, gone, "gained")):
        if kinds := sorted({node.op for name, node in nodes.items() if name not in others}):
            details.append(f"it {verb} {_some(kinds, ', ')}")
    yield f"{what} computes differently: {'; '.join(details) or 'its ops are wired another way'}."


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_DETAILS} more"] if len(items) > _MOST_DETAILS else []
    return separator.join([*items[:_MOST_DETAILS], *more])


def _surplus(walk: _Walk, other: _Walk) -> dict[str, NodeDef]:
    """By name, the nodes that have no equal in the other walk."""
    found: dict[str, NodeDef] = {}
    for own, nodes in walk.nodes.items():
        equals = other.nodes.get(own, [])
        names = {node.name for node in equals}
        likeliest = sorted(nodes, key=lambda node: node.name not in names)[len(equals) :]
        found |= {node.name: node for node in likeliest}
    return found


def _edit(old: NodeDef, new: NodeDef) -> str:
    if old.op != new.op:
        return f"{old.name} was {old.op}, and is {new.op}"
    if old.op == "Const" and (values := [_small_value(old), _small_value(new)]) and all(values):
        return f"the constant {old.name} was {values[0]}, and is {values[1]}"
    before, after = _attributes(old), _attributes(new)
    names = [name for name in before | after if before.get(name) != after.get(name)]
    return f"{old.name} has another {', '.join(names) or 'source'}"


def _small_value(node: NodeDef) -> str | None:
    tensor = node.attr["value"].tensor
    is_small = tf.TensorShape(tensor.tensor_shape).num_elements() <= _MOST_VALUES_SHOWN
    return str(tf.make_ndarray(tensor)) if is_small and tensor.ByteSize() < 200 else None

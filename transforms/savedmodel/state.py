"""Which stored tensors serving reads, and where the restore op puts each."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.checkpoint.decoder import DECODER, own_key
from export_pipeline.transforms.checkpoint.index import Box
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import VARIABLES
from export_pipeline.transforms.graph.inline import inline
from export_pipeline.transforms.graph.program import PLAIN_CALLS, Reach
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.objects import Objects

_ASSIGNS = ("AssignVariableOp", "Assign")


@dataclass(frozen=True)
class Variable:
    """A variable node of the top graph that takes a stored tensor's value as it is."""

    node: str
    part: Box | None = None
    """What it holds of the tensor, if it is one partition among several."""

    def shape_in(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(len, self.part)) if self.part else whole


@dataclass
class StoredState:
    variables: dict[str, list[Variable]] = field(default_factory=dict)
    """By checkpoint key: the variables that serving reaches."""

    custom: dict[str, set[str]] = field(default_factory=dict)
    """The nodes that restore any other state that serving reaches (mutable tables, say),
    each with the keys that it reads."""

    @property
    def keys(self) -> set[str]:
        """Every stored tensor that serving needs. The rest is dead weight."""
        return set(self.variables).union(*self.custom.values())


def read_state(model: SavedModel) -> StoredState:
    """Finds the model's state. On the way, its restore function is inlined into the top graph."""
    if not model.restore_op or not model.checkpoint:
        return StoredState()
    top, reach = model.program.top, model.serving_reach()
    serving, aliased = reach.top, _aliased(model, reach)
    writers = collections.defaultdict(list)
    for name in sorted(_flatten_restore(model) - serving):
        node = top.nodes[name]
        targets = tuple(t for t in _targets(top, node) if t in serving or t in aliased)
        if targets and (reads := _reads(model, node)):
            writers[targets].append((node, reads))
    state = StoredState()
    for targets, found in writers.items():
        (node, reads), *others = found
        key, spec = reads[0]
        if not others and aliased.isdisjoint(targets) and _is_plain(model, node, reads):
            variable = Variable(targets[0], _part(model, key, spec, top, node))
            state.variables.setdefault(key, []).append(variable)
        else:
            state.custom |= {node.name: {key for key, _ in reads} for node, reads in found}
    if model.is_tf2:
        _add_overlooked(model, state, set().union(*writers))
    for key in state.keys:
        if not _fits(model, key, state.variables.get(key, [])):
            raise ExportError(
                f"{model.file} restores {key}, which {model.checkpoint.prefix}.index lacks or "
                "holds in another shape or type. The graph and the variables come from different "
                "saves: copy the model again."
            )
    return state


def restored_by(top: Body, ref: Ref) -> tuple[str, str]:
    """The key and the slice specification that an output of a `RestoreV2` reads."""
    lists = [top.nodes[source.node] for source in top.inputs(top.nodes[ref.node])[1:]]
    if any(node.op != "Const" for node in lists):
        raise ExportError(
            f"{ref.node} computes the names of the tensors that it restores, so they cannot be "
            "told apart. Load the model in a builder and return its functions."
        )
    # A constant leaves out a tail of equal values. Decoding all of it for each key is too slow.
    keys, specs = (node.attr["value"].tensor.string_val or [b""] for node in lists)
    key, spec = (texts[min(ref.output, len(texts) - 1)].decode() for texts in (keys, specs))
    return own_key(key), spec


def _add_overlooked(model: SavedModel, state: StoredState, restored: set[str]) -> None:
    """Adds the variables that only Python's loader restores, so that a server's does too.

    `tf.saved_model.save` of a Keras 3 model restores into copies that no signature reads.
    """
    keys = {node_id: key for key, node_id in Objects(model).variables().items()}
    for node, node_id in captured_objects(model):
        if node_id in keys and node not in restored:
            restored.add(node)
            state.variables.setdefault(keys[node_id], []).append(Variable(node))


def captured_objects(model: SavedModel) -> Iterator[tuple[str, int]]:
    """Each variable node that serving hands a function, with the object that Python hands it."""
    top = model.program.top
    for name in sorted(model.serving_reach().top):
        for call in model.program.calls(top, top.nodes[name]):
            saved = model.meta_graph.object_graph_def.concrete_functions.get(call.callee.name)
            captures = reversed(saved.bound_inputs if saved else [])
            for ref, node_id in zip(reversed(top.inputs(call.node)), captures, strict=False):
                if top.nodes[ref.node].op in VARIABLES:
                    yield ref.node, node_id


def _fits(model: SavedModel, key: str, variables: list[Variable]) -> bool:
    assert model.checkpoint
    if key in model.checkpoint.encodings:
        return True
    if not (entry := model.checkpoint.entries.get(key)):
        return False
    for variable in variables:
        node = model.program.top.nodes[variable.node]
        shape = variable.shape_in(entry.shape)
        declared = tf.TensorShape(ops.attr(node, "shape").shape)
        # The first `Variable` op wrote an unknown shape as a scalar's.
        if ops.attr(node, "dtype").type != entry.dtype.as_datatype_enum or not (
            declared.is_compatible_with(shape) or node.op == "Variable"
        ):
            return False
    return True


def _flatten_restore(model: SavedModel) -> set[str]:
    """Inlines calls until every `RestoreV2` lies in the top graph. Returns the restore's nodes."""
    program, top = model.program, model.program.top
    while True:
        names = top.ancestors([model.restore_op]) & top.nodes.keys()
        calls = [
            call
            for name in sorted(names)
            if top.nodes[name].op in PLAIN_CALLS
            for call in program.calls(top, top.nodes[name])
            if any(
                node.op == "RestoreV2"
                for _, node in program.nodes(program.reach([], [call.callee.name]))
            )
        ]
        if not calls:
            return names
        for call in calls:
            inline(call)


def _aliased(model: SavedModel, reach: Reach) -> set[str]:
    """Top nodes whose resource serving also opens through another node, by its shared name."""
    users = collections.defaultdict(set)
    for body, node in model.program.nodes(reach):
        if "shared_name" in node.attr and node.attr["shared_name"].s:
            users[node.op, node.attr["shared_name"].s].add((body.name, node.name))
    return {
        name
        for name, node in model.program.top.nodes.items()
        if "shared_name" in node.attr and users[node.op, node.attr["shared_name"].s] - {("", name)}
    }


def _targets(top: Body, node: NodeDef) -> list[str]:
    """The variables and other resources that a node of the restore is handed."""
    if node.op in ("Identity", "IdentityN"):
        return []
    found = []
    for ref in top.inputs(node):
        while (source := top.nodes[ref.node]).op == "Identity":
            ref = top.inputs(source)[0]
        definition = ops.registered(source.op)
        by_reference = definition and any(output.is_ref for output in definition.output_arg)
        if top.dtype(ref) in (tf.resource, None) or (by_reference and not source.input):
            found.append(ref.node)
    return found


def _reads(model: SavedModel, node: NodeDef) -> list[tuple[str, str]]:
    """The stored tensors that reach a node's inputs. A re-saved port's decoders read nothing."""
    top = model.program.top
    reads = {
        restored_by(top, ref)
        for name in top.ancestors([node.name], controls=False)
        for ref in top.inputs(top.nodes[name])
        if top.nodes[ref.node].op == "RestoreV2"
    }
    return sorted(read for read in reads if DECODER not in read[0])


def _is_plain(model: SavedModel, node: NodeDef, reads: list[tuple[str, str]]) -> bool:
    top, (key, _) = model.program.top, reads[0]
    if node.op not in _ASSIGNS or top.nodes[top.inputs(node)[0].node].op not in VARIABLES:
        return False
    if model.checkpoint and key in model.checkpoint.encodings:
        return True
    between = top.ancestors([top.inputs(node)[1].node], controls=False)
    kinds = {top.nodes[name].op for name in between}
    feeds = {"Const", "Placeholder", "PlaceholderWithDefault"}
    return len(reads) == 1 and kinds <= {"Identity", "RestoreV2", "Slice", *feeds}


def _part(model: SavedModel, key: str, spec: str, top: Body, assign: NodeDef) -> Box | None:
    """A partition's box, from TensorFlow's `8 4 0,2:-` or from the `Slice` in a port of ours."""
    assert model.checkpoint
    if key not in model.checkpoint.tensors:
        return None
    whole = tuple(map(range, model.checkpoint.tensors[key].shape))
    source = top.nodes[top.inputs(assign)[1].node]
    if spec:
        extents = [e.split(",") for e in spec.split()[-1].split(":")]
        box = tuple(
            axis if extent == ["-"] else range(int(extent[0]), int(extent[0]) + int(extent[1]))
            for extent, axis in zip(extents, whole, strict=True)
        )
    elif source.op == "Slice":
        starts, sizes = (top.constant(ref) for ref in top.inputs(source)[1:])
        assert starts is not None
        assert sizes is not None
        box = tuple(
            axis if size < 0 else range(start, start + size)
            for start, size, axis in zip(starts.tolist(), sizes.tolist(), whole, strict=True)
        )
    else:
        return None
    return None if box == whole else box

"""Opens SavedModels and checkpoints as protos and streams, so even those that cannot load."""

import collections
import functools
from collections.abc import Collection

import tensorflow as tf

from export_pipeline.inspection.contents import Contents, Role, Stored
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.graph.program import Program, Reach
from export_pipeline.transforms.savedmodel.interface import interface_of
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.state import read_state
from export_pipeline.transforms.sources.meta_graph import meta_file, read_meta_graph
from export_pipeline.transforms.sources.saved_model import SavedModelSource
from export_pipeline.transforms.sources.source import Source
from export_pipeline.transforms.weights.inventory import Weight, inventory
from export_pipeline.transforms.weights.names import in_natural_order, own_path, readable_names


def open_saved_model(source: SavedModelSource) -> Contents:
    model = SavedModel(source.saved_model)
    title = f"{'TF2' if model.is_tf2 else 'TF1'} {source.title}"
    contents = Contents(source, title, saved_model=model)
    _add_graph(contents, model.program, model.serving_reach())
    contents.signatures = interface_of(model)
    folder = model.folder / "assets"
    names = [file.relative_to(folder).as_posix() for file in source.files if folder in file.parents]
    names += [asset.filename for asset in model.assets]
    contents.assets = {name: folder / name for name in sorted(names)}
    if model.checkpoint:
        state = read_state(model)
        contents.variables = {v.node: key for key, parts in state.variables.items() for v in parts}
        contents.tensors = _stored_tensors(
            model.checkpoint, state.keys if model.signatures else None
        )
    return contents


def open_checkpoint(source: Source) -> Contents:
    checkpoint = Checkpoint(source.path)
    contents = Contents(source, "TF2 checkpoint" if checkpoint.object_graph else "TF1 checkpoint")
    contents.tensors = _stored_tensors(checkpoint)
    if (meta := meta_file(source.path)).is_file():
        _add_graph(contents, Program(read_meta_graph(meta)), None)
        contents.format += " with its graph"
    return contents


def _stored_tensors(checkpoint: Checkpoint, needed: Collection[str] | None = None) -> list[Stored]:
    """`needed` are the keys that serving reads; without a graph to tell, the structure decides."""
    weights = inventory(checkpoint)
    names = readable_names(weights)
    found = []
    for key, tensor in checkpoint.tensors.items():
        weight = weights[key]
        has_values = tensor.is_numeric or tensor.dtype == tf.string
        read = checkpoint.chunks if has_values else checkpoint.opaque_bytes
        stored = Stored(
            name=names[key],
            path=own_path(weight),
            key=key,
            shape=tensor.shape,
            dtype=tensor.dtype.name,
            stored_dtype=tensor.stored_dtype.name,
            stored_bytes=tensor.stored_bytes,
            role=_role(weight, needed),
            is_numeric=tensor.is_numeric,
            chunks=functools.partial(read, key),
        )
        found.append(stored)
    return sorted(found, key=lambda tensor: in_natural_order(tensor.path))


def _role(weight: Weight, needed: Collection[str] | None) -> Role:
    if weight.role == "weight" if needed is None else weight.key in needed:
        return "weight"
    return "optimizer" if weight.role in ("slot", "optimizer") else "unused"


def _add_graph(contents: Contents, program: Program, within: Reach | None) -> None:
    nodes = [node for _, node in program.nodes(within)]
    contents.program = program
    contents.ops = collections.Counter(n.op for n in nodes if n.op not in program.functions)
    contents.devices = collections.Counter(node.device for node in nodes if node.device)
    if version := program.meta_graph.meta_info_def.tensorflow_version:
        contents.written_by = f"TensorFlow {version}"

"""Edits that make a model testable. They go into a temporary graph, beside links to its files.

Each edit changes the model in memory and returns whether it had anything to do. A model that needs
no edit is run from its own folder.
"""

import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.passes import xla
from export_pipeline.transforms.passes.convolutions import own_attrs, unportable_nodes
from export_pipeline.transforms.passes.devices import place
from export_pipeline.transforms.runtime.effects import CLOCK, is_random
from export_pipeline.transforms.savedmodel.model import SERVE, SavedModel


def write_patched(model: SavedModel, folder: Path) -> None:
    """Writes the edited graph into an empty folder."""
    proto = saved_model_pb2.SavedModel(saved_model_schema_version=1, meta_graphs=[model.meta_graph])
    (folder / "saved_model.pb").write_bytes(proto.SerializeToString())
    for name in ("variables", "assets"):
        if (model.folder / name).exists():
            (folder / name).symlink_to((model.folder / name).resolve())


def make_loadable(model: SavedModel, signatures: Collection[str]) -> bool:
    """Mends in a source what a port mends too: tags, placements, table set-up, ops."""
    edits = (_tag, _clear_devices, SavedModel.ensure_init_op, _compile_unportable_ops)
    changed = [edit(model) for edit in edits]
    return _drop_foreign_ops(model, signatures) or any(changed)


def fix_randomness(model: SavedModel) -> bool:
    """Seeds each unseeded op by its name and stops the clock, so that every load runs alike."""
    nodes = list(model.program.nodes(model.serving_reach()))
    random_ops = [(body, node) for body, node in nodes if is_random(node.op)]
    for body, node in random_ops:
        if node.op == CLOCK:
            body.set_op(node, "Const", value=np.array(1.7e9), dtype=tf.float64)
        elif not (ops.attr(node, "seed").i or ops.attr(node, "seed2").i):
            node.attr["seed"].i, node.attr["seed2"].i = 1, zlib.crc32(node.name.encode())
    # Iterations that overlap draw in any order, and XLA ignores seeds.
    for _, node in nodes if random_ops else ():
        if node.op in ("While", "Enter"):
            node.attr["parallel_iterations"].i = 1
    if random_ops:
        xla.remove_marks(model)
    return bool(random_ops)


def _tag(model: SavedModel) -> bool:
    if model.tags == [SERVE]:
        return False
    model.meta_graph.meta_info_def.tags[:] = [SERVE]
    return True


def _clear_devices(model: SavedModel) -> bool:
    # Every saver pins its own ops to the CPU, which is harmless.
    harmless = ("", "/device:CPU:0", "/cpu:0")
    if all(node.device in harmless for _, node in model.program.nodes()):
        return False
    place(model, None)
    return True


def _compile_unportable_ops(model: SavedModel) -> bool:
    """XLA runs them as they are written, so the port's rewrite is not compared with itself."""
    found = list(unportable_nodes(model))
    for body, node in found:
        takes, (gives,) = (
            [s.dtype for s in slots(node)] for slots in (body.input_slots, body.output_slots)
        )
        function = model.program.add_function("compiled")
        arguments = [function.add_argument("input", dtype) for dtype in takes]
        function.add_return(function.add(node.op, "op", arguments, **own_attrs(node)))
        call = {"f": ops.function_value(function.name), xla.MARK: True}
        body.set_op(node, "PartitionedCall", Tin=takes, Tout=[gives], **call)
    return bool(found)


def _drop_foreign_ops(model: SavedModel, signatures: Collection[str]) -> bool:
    """One unregistered op stops a load, even if only training or a dropped signature uses it."""
    program = model.program
    if all(program.op_def(node.op) for _, node in program.nodes()):
        return False
    for name in model.signatures.keys() - set(signatures):
        del model.meta_graph.signature_def[name]
    saver = model.meta_graph.saver_def
    restore = [Ref.parse(n).node for n in (saver.restore_op_name, saver.filename_tensor_name) if n]
    needed = program.reach([*model.serving_reach().top, *restore])
    program.top.remove(program.top.nodes.keys() - needed.top)
    program.remove_functions(program.functions.keys() - needed.functions)
    return True

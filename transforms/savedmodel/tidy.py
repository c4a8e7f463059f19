"""Making a draft's MetaGraph consistent again, once the passes are done with it."""

import copy
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.alternatives import alternatives
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.program import Program
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.model import ASSET_COLLECTION, SERVE
from export_pipeline.transforms.savedmodel.paths import forget_folders

_VARIABLE_COLLECTIONS = ("variables", "trainable_variables", "local_variables", "model_variables")
_SAVE_REFUSAL = b"A published model has no save op. Make a new Saver for its variables."


def tidy(draft: Draft, restores: Mapping[str, str]) -> None:
    """`restores` maps each variable node to the node that restores it."""
    meta_graph = draft.model.meta_graph
    _write_saver(draft, [*restores.values(), *draft.custom])
    _tidy_collections(draft, restores)
    _prune_library(draft)
    _list_ops(draft.program)
    meta_graph.meta_info_def.tags[:] = [SERVE]
    forget_folders(draft.model)


def _write_saver(draft: Draft, restores: list[str]) -> None:
    top, meta_graph = draft.top, draft.model.meta_graph
    meta_graph.ClearField("saver_def")
    if not restores:
        top.remove({draft.prefix.node})
        return
    # A SaverDef must name a save op. This one fails, rather than write what it could not restore.
    refusal = [
        top.add_constant("save/allowed", np.array(False)),
        top.add_constant("save/why", np.array(_SAVE_REFUSAL, dtype=object)),
    ]
    check = top.add("Assert", "save/refuse", refusal, T=[tf.string])
    save = top.add("Identity", "save/prefix", [draft.prefix], [check.node], T=tf.string)
    saver = meta_graph.saver_def
    saver.filename_tensor_name, saver.save_tensor_name = str(draft.prefix), str(save)
    saver.restore_op_name = top.add("NoOp", "restore/all", after=restores).node
    saver.version = saver.V2


def _tidy_collections(draft: Draft, restores: Mapping[str, str]) -> None:
    """Keeps what still names a node. Training's collections (savers, loop contexts) go."""
    collections, top = draft.model.meta_graph.collection_def, draft.top
    for key in sorted(collections):
        nodes, blobs = collections[key].node_list.value, collections[key].bytes_list.value
        if key in _VARIABLE_COLLECTIONS:
            old = [VariableDef.FromString(blob) for blob in blobs]
            new = [v for v in old if _describe_variable(top, v, restores)]
            blobs[:] = [variable.SerializeToString() for variable in new]
        elif nodes:
            nodes[:] = [name for name in nodes if Ref.parse(name).node in top.nodes]
        if not (nodes or key == ASSET_COLLECTION or (blobs and key in _VARIABLE_COLLECTIONS)):
            del collections[key]
    if not draft.objects:
        for weight in draft.weights.values():
            if weight.value is not None:
                variable = VariableDef(
                    variable_name=f"{weight.variables[0].node}:0", is_resource=True
                )
                _describe_variable(top, variable, restores)
                collections["variables"].bytes_list.value.append(variable.SerializeToString())


def _describe_variable(top: Body, variable: VariableDef, restores: Mapping[str, str]) -> bool:
    """Points a TF1 variable's record at nodes that exist. Returns False if it has none left."""
    name = Ref.parse(variable.variable_name).node
    initializer = restores.get(name, Ref.parse(variable.initializer_name).node)
    if name not in top.nodes or initializer not in top.nodes:
        return False
    if Ref.parse(variable.snapshot_name).node not in top.nodes:
        dtype = ops.attr(top.nodes[name], "dtype")
        op, attr = ("ReadVariableOp", "dtype") if variable.is_resource else ("Identity", "T")
        snapshot = f"{name}/snapshot"
        if snapshot not in top.nodes:
            top.add(op, snapshot, [Ref(name)], **{attr: dtype})
        variable.snapshot_name = f"{snapshot}:0"
    variable.initializer_name, variable.initial_value_name = initializer, ""
    return True


def _prune_library(draft: Draft) -> None:
    program, meta_graph = draft.program, draft.model.meta_graph
    exposed = draft.objects.functions() if draft.objects else set()
    reached = program.reach(program.top.nodes, exposed).functions
    kept = program.reach([], reached | alternatives(program, reached)).functions
    program.remove_functions(program.functions.keys() - kept)
    for name in set(meta_graph.meta_info_def.function_aliases) - kept:
        del meta_graph.meta_info_def.function_aliases[name]
    meta_graph.graph_def.library.ClearField("gradient")
    meta_graph.graph_def.library.ClearField("registered_gradients")
    for _, node in program.nodes():
        node.attr.pop("_gradient_op_type", None)


def _list_ops(program: Program) -> None:
    listed = program.meta_graph.meta_info_def.stripped_op_list.op
    known = {definition.name: copy.deepcopy(definition) for definition in listed}
    del listed[:]
    for op in sorted({node.op for _, node in program.nodes()}):
        if definition := known.get(op) or ops.registered(op):
            listed.append(definition)

"""Choosing and renaming a SavedModel's signatures."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedBareConcreteFunction, SavedObject

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.model import INIT_SIGNATURE, SavedModel
from export_pipeline.transforms.text import suggestion


def select_signatures(model: SavedModel, wanted: Mapping[str, str] | None) -> None:
    """Keeps only `wanted`, which maps new names to old. None keeps every endpoint."""
    endpoints = model.signatures
    if not endpoints:
        raise ExportError(
            f"{model.folder} has no signature, so a server could answer nothing. Save it with "
            "`signatures=`, or load it in a builder that returns the function to serve."
        )
    if wanted:
        check_selection(wanted, endpoints, model.folder)
    wanted = wanted or {name: name for name in endpoints}
    chosen = {new: copy.deepcopy(endpoints[old]) for new, old in wanted.items()}
    every = model.meta_graph.signature_def
    for name in set(every) - {INIT_SIGNATURE}:
        del every[name]
    for name, signature in chosen.items():
        every[name].CopyFrom(signature)
    if holder := _holder(model):
        ids = {child.local_name: child.node_id for child in holder.children}
        del holder.children[:]
        for new, old in wanted.items():
            if old in ids:
                holder.children.add(local_name=new, node_id=ids[old])


def check_selection(wanted: Mapping[str, str], offered: Collection[str], source: object) -> None:
    """Checks a map from new names to those that `source` offers."""
    if not wanted:
        raise ExportError("There is no signature to export. A model needs at least one.")
    for new, old in wanted.items():
        if not new or new.startswith("__saved_model"):
            raise ExportError(f"{new!r} cannot be a signature's name. Choose another.")
        if old not in offered:
            raise ExportError(
                f"{source} has no signature {old!r}. It has: {', '.join(sorted(offered))}. "
                + suggestion(old, offered, "In `signatures`, each new name maps to an old one.")
            )


def python_functions(model: SavedModel) -> dict[str, SavedBareConcreteFunction]:
    """What Python's loader makes each signature from. A TF1 model has none."""
    nodes, holder = model.meta_graph.object_graph_def.nodes, _holder(model)
    children = holder.children if holder else ()
    return {child.local_name: nodes[child.node_id].bare_concrete_function for child in children}


def rekey(entries: Any, names: Mapping[str, str]) -> None:
    """Renames the keys of a map of messages. `names` maps old to new."""
    values = {names[key]: copy.deepcopy(value) for key, value in entries.items()}
    entries.clear()
    for key, value in values.items():
        entries[key].CopyFrom(value)


def _holder(model: SavedModel) -> SavedObject | None:
    """Python's loader has a map of signatures of its own, in the object graph."""
    nodes = model.meta_graph.object_graph_def.nodes
    children = nodes[0].children if nodes else ()
    return next((nodes[c.node_id] for c in children if c.local_name == "signatures"), None)

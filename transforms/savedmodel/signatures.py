"""Choosing and renaming a SavedModel's signatures."""

import copy
from collections.abc import Mapping

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.model import INIT_SIGNATURE, SavedModel


def select_signatures(model: SavedModel, wanted: Mapping[str, str] | None) -> None:
    """Keeps only `wanted`, which maps new names to old. None keeps every endpoint."""
    endpoints = model.signatures
    if not endpoints:
        raise ExportError(
            f"{model.folder} has no signature, so a server could answer nothing. Save it with "
            "`signatures=`, or load it in a builder that returns the function to serve."
        )
    wanted = wanted or {name: name for name in endpoints}
    for old in wanted.values():
        if old not in endpoints:
            raise ExportError(
                f"{model.folder} has no signature {old!r}. It has: {', '.join(endpoints)}. "
                "In `signatures`, each new name maps to an old one."
            )
    chosen = {new: copy.deepcopy(endpoints[old]) for new, old in wanted.items()}
    every = model.meta_graph.signature_def
    for name in set(every) - {INIT_SIGNATURE}:
        del every[name]
    for name, signature in chosen.items():
        every[name].CopyFrom(signature)
    if model.is_tf2:
        _select_functions(model, wanted)


def _select_functions(model: SavedModel, wanted: Mapping[str, str]) -> None:
    """Python's loader has a map of signatures of its own, in the object graph."""
    nodes = model.meta_graph.object_graph_def.nodes
    for holder in (nodes[c.node_id] for c in nodes[0].children if c.local_name == "signatures"):
        ids = {child.local_name: child.node_id for child in holder.children}
        del holder.children[:]
        for new, old in wanted.items():
            if old in ids:
                holder.children.add(local_name=new, node_id=ids[old])

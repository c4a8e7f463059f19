"""Keeps a loaded model from writing any file, and from reading one that is not its own.

A model with such ops is loaded from an edited copy of its graph. There, each path is checked as
the op receives it, however it was computed. Any other model is loaded from its own folder.
"""

import os
import re
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf import saved_model_pb2

from export_pipeline.transforms.errors import Refused, brief
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Flows, Place
from export_pipeline.transforms.passes import files
from export_pipeline.transforms.savedmodel.model import CHECKPOINT, SavedModel
from export_pipeline.transforms.traversal import reachable

# No file system has this scheme, so even an op that overlooks a missing file fails on it.
_BARRED = "outside://"
_BARRED_PATH = re.compile(f"{_BARRED}([^'\"]*)")
_NAMES_BELOW = r"(?:/+(?:\.?[^/.][^/]*|\.)?)*"
"""The rest of a path that never goes up."""
_MOST_NAMED_FILES = 2000
"""Of more, the folders are named, as RE2 limits the size of a pattern."""


class Confined:
    """`folder` is what to load. It lasts as long as this object."""

    def __init__(
        self, folder: str | Path, readable: Collection[str] = (), *, skips_writes: bool = True
    ) -> None:
        """The `readable` files may be read too. A write that is not skipped fails."""
        model = SavedModel(folder)
        self.folder, self._own, self.tags = model.folder, model.folder, model.tags
        if not (nodes := _file_ops(model)):
            return
        self._scratch = tempfile.TemporaryDirectory(prefix="confined-")
        self.folder = Path(self._scratch.name)
        own = [
            _literal(self.folder / "assets") + _NAMES_BELOW,
            _literal(self.folder / CHECKPOINT) + "[^/]*",
        ]
        allowed = "|".join([*own, *_patterns(readable)])
        for body, node in nodes:
            _confine(body, node, allowed, skips_writes)
        proto = saved_model_pb2.SavedModel(meta_graphs=[model.meta_graph])
        (self.folder / "saved_model.pb").write_bytes(proto.SerializeToString())
        for name in _own_files(model):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).symlink_to((model.folder / name).absolute())

    def explain(self, error: BaseException) -> str:
        """`brief`, in terms of the model's own folder."""
        text = brief(error)
        if barred := _BARRED_PATH.search(text):
            return (
                f"It uses the file {barred[1]} which lies outside the export, so a server will "
                "not have it. A model may only read, and only its own tf.saved_model.Assets."
            )
        return text.replace(str(self.folder), str(self._own))


def load_for_saving(folder: Path) -> Any:
    """The model unedited, once a confined copy has shown that loading it touches no other file.

    Calling it is not confined.
    """
    confined = Confined(folder, skips_writes=False)
    try:
        loaded = tf.saved_model.load(str(confined.folder), tags=confined.tags)
    except tf.errors.OpError as error:
        if _BARRED in str(error):
            raise Refused(f"{folder} is not loaded. {confined.explain(error)}") from None
        raise
    if confined.folder == folder:
        return loaded
    del loaded
    return tf.saved_model.load(str(folder), tags=confined.tags)


def _file_ops(model: SavedModel) -> list[tuple[Body, NodeDef]]:
    """Those that either loader may run, but for the restoring of the model's own checkpoint."""
    program, meta_graph = model.program, model.meta_graph
    callable_in_python = {
        *meta_graph.object_graph_def.concrete_functions,
        *(entry.gradient_func for entry in meta_graph.graph_def.library.gradient),
        *(entry.gradient_func for entry in meta_graph.graph_def.library.registered_gradients),
    }
    running = program.reach(
        model.serving_reach().top, callable_in_python & program.functions.keys()
    )
    found = [(body, node) for body, node in program.nodes(running) if files.uses_files(body, node)]
    restoring = program.reach([model.restore_op])
    flows = Flows(program, restoring)
    prefix = Place(program.top, Ref.parse(meta_graph.saver_def.filename_tensor_name))

    def sources(place: Place) -> list[Place]:
        return [] if place == prefix else flows.sources(place)

    def restores_own(body: Body, node: NodeDef) -> bool:
        behind = reachable([Place(body, ref) for ref in body.inputs(node)[:1]], sources)
        return node.op == "RestoreV2" and [p for p in behind if not sources(p)] == [prefix]

    return found + [
        (body, node)
        for body, node in program.nodes(restoring)
        if files.uses_files(body, node)
        and not (running.holds(body, node) or restores_own(body, node))
    ]


def _confine(body: Body, node: NodeDef, allowed: str, skips_writes: bool) -> None:
    if node.op in files.UNCHECKABLE:
        raise Refused(
            f"The model uses the op {node.op}, of which we cannot tell what it reads or writes, "
            "so it is not run. Export the model again without it."
        )
    writes = files.writes(body, node)
    if writes and skips_writes and not len(body.output_slots(node)):
        before = [*(ref.node for ref in body.inputs(node)), *body.controls(node)]
        body.set_inputs(node, [], [name for name in dict.fromkeys(before) if name in body.nodes])
        body.set_op(node, "NoOp")
    elif node.op in files.DEBUG_DUMPS:
        node.attr["debug_urls"].list.ClearField("s")
    elif node.op == "PrintV2":
        node.attr["output_stream"].s = b"stderr"
    elif name := files.PATH_ATTRIBUTES.get(node.op):
        node.attr[name].s = _BARRED.encode() + node.attr[name].s
    else:
        rules = {"^": _BARRED, f"^{_BARRED}({'' if writes else allowed})$": r"\1"}
        for position in (files.READS | files.LISTINGS | files.WRITES)[node.op]:
            path = body.input(node, position)
            for pattern, rewrite in rules.items():
                attrs: dict[str, Any] = {"pattern": pattern, "rewrite": rewrite}
                path = body.add(
                    "StaticRegexReplace", "confine", [path], replace_global=False, **attrs
                )
            body.set_input(node, position, path)


def _own_files(model: SavedModel) -> set[Path]:
    """Of links, only those that the graph names are the model's."""
    names = {Path("assets", asset.filename) for asset in model.assets}
    names = {name for name in names if names.isdisjoint(name.parents)}
    assets = model.folder / "assets"
    is_own = assets.resolve().parent in (model.folder.resolve(), model.file.resolve().parent)
    for folder, _, found in os.walk(assets) if is_own else ():
        plain = (Path(folder, name) for name in found if not Path(folder, name).is_symlink())
        paths = (path.relative_to(model.folder) for path in plain)
        names.update([path for path in paths if names.isdisjoint(path.parents)])
    return {name for name in (*names, CHECKPOINT.parent) if (model.folder / name).exists()}


def _patterns(paths: Collection[str]) -> Iterable[str]:
    if len(paths) <= _MOST_NAMED_FILES:
        return map(_literal, paths)
    return {_literal(path[: path.rfind("/") + 1]) + "[^/]+" for path in paths}


def _literal(path: str | Path) -> str:
    """RE2 rejects some of the escapes that `re.escape` writes."""
    text = os.fsencode(path).decode(errors="replace")
    return re.sub(r"[!-/:-@\[-`{-~]", lambda match: rf"\{match[0]}", text)

"""Where a SavedModel holds a vocabulary: in assets, or in the constants that fill a table."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Flows, Use
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.weights.tokens import read_tokens

_FROM_FILE = ("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")


@dataclass(frozen=True)
class Copies:
    """Every copy of one list of tokens in a model."""

    tokens: list[str]
    assets: list[str]
    initializers: list[NodeDef]
    """The ops that read those assets into tables."""
    words: list[NodeDef]
    ids: list[NodeDef]
    """Constants that count up beside the `words`."""

    def __bool__(self) -> bool:
        return bool(self.assets or self.words)

    @property
    def offset(self) -> int:
        """The id of the first token."""
        offsets = [ops.attr(node, "offset").i for node in self.initializers]
        return max([0, *offsets, *(int(value_of(node)[0]) for node in self.ids)])

    def replace(self, tokens: list[str]) -> dict[str, bytes]:
        """Edits the graph, and returns the new content of each asset."""
        for node in self.initializers:
            if ops.attr(node, "vocab_size").i == len(self.tokens):
                node.attr["vocab_size"].i = len(tokens)
        for node in self.words:
            set_value(node, np.array([token.encode() for token in tokens], object))
        for node in self.ids:
            first = value_of(node)[0]
            set_value(node, np.arange(first, first + len(tokens), dtype=first.dtype))
        return dict.fromkeys(self.assets, "".join(f"{token}\n" for token in tokens).encode())


def find_copies(model: SavedModel, tokens: list[str]) -> Copies:
    flows, encoded = Flows(model.program), [token.encode() for token in tokens]
    assets = [asset for asset in model.assets if _holds(model, asset.filename, tokens)]
    readers = [
        use.node
        for asset in assets
        for use in _uses_of_asset(model, flows, Ref.parse(asset.tensor_info.name))
        if use.node.op in _FROM_FILE
    ]
    words = [
        (body, node)
        for body, node in model.program.nodes()
        if _is_vector(node, len(tokens)) and list(node.attr["value"].tensor.string_val) == encoded
    ]
    ids = {id(node): node for place in words for node in _ids_beside(flows, *place)}
    names = sorted({asset.filename for asset in assets})
    return Copies(tokens, names, readers, [node for _, node in words], list(ids.values()))


def value_of(node: NodeDef) -> np.ndarray:
    return tf.make_ndarray(node.attr["value"].tensor)


def set_value(node: NodeDef, value: np.ndarray) -> None:
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))


def _holds(model: SavedModel, asset: str, tokens: list[str]) -> bool:
    file = model.folder / "assets" / asset
    # Another encoding or line ending can make the file longer, but not by this much.
    if not file.is_file() or file.stat().st_size > 4 * sum(len(token) + 2 for token in tokens) + 64:
        return False
    try:
        return read_tokens(file) == tokens
    except ExportError:
        return False


def _uses_of_asset(model: SavedModel, flows: Flows, fed: Ref) -> list[Use]:
    """TF2 graphs keep the path in a variable."""
    top = model.program.top
    uses = flows.follow(top, fed).uses
    keepers = [top.inputs(u.node)[0].node for u in uses if u.node.op == "AssignVariableOp"]
    return uses + (flows.of_variable(*keepers).uses if keepers else [])


def _is_vector(node: NodeDef, size: int) -> bool:
    return node.op == "Const" and ops.shape_of(node.attr["value"].tensor.tensor_shape) == (size,)


def _ids_beside(flows: Flows, body: Body, words: NodeDef) -> Iterator[NodeDef]:
    """A table's keys and values enter one op, or one call, together."""
    flow, size = flows.follow(body, Ref(words.name)), len(value_of(words))
    for holder, reader, _ in (*flow.uses, *flow.relays):
        for node in (holder.nodes.get(ref.node) for ref in holder.inputs(reader)):
            ids = value_of(node) if node and _is_vector(node, size) else np.empty(0)
            if node and ids.dtype.kind == "i" and (np.diff(ids) == 1).all():
                yield node

"""Hashes what a traced model computes, and not the names that were generated on the way.

Nodes, arguments, tables and assets count by position, and functions by content. Where it cannot be
told whether two graphs are the same, their digests differ.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.program import Program
from export_pipeline.transforms.hashing import file_digest, json_digest, text_digest
from export_pipeline.transforms.savedmodel.model import SavedModel

# These hold generated names, and decide nothing about the answers. `diff` leaves them out too.
# Stored holds are matched by the digests, so the set cannot change.
GENERATED_ATTRIBUTES = frozenset(
    {"_class", "_gradient_op_type", "_user_specified_name", "metadata", "api_implements"}
    | {"forward_function_name", "backward_function_name", "_original_func_name", "_XlaScope"}
    | {"config_proto", "_construction_context", "_acd_function_control_output"}
    | {"shared_name", "debug_name"}
)
_TABLE_KEYS, _TABLE_VALUES = "-keys", "-values"


class Digests(NamedTuple):
    whole: str
    weights: str
    """Of the weights and assets alone, which a library upgrade leaves as they are."""


def digests(
    model: SavedModel, with_names: bool = False, stored: dict[str, str] | None = None
) -> Digests:
    """`with_names` counts the names of ops and variables too, for settings that go by them.

    `stored` has a digest for each checkpoint key, to count in place of what the model holds.
    """
    if stored is None and (checkpoint := model.checkpoint):
        stored = {key: stored_digest(checkpoint, key) for key in checkpoint.tensors}
    assets = [file_digest(model.folder / "assets" / asset.filename) for asset in model.assets]
    # Restoring says which stored tensor each variable gets; saving only adds generated names.
    roots = [*filter(None, [model.restore_op]), *model.serving_reach().top]
    hasher = _GraphHasher(model.program, roots, with_names)
    signatures = {
        name: [
            (side, key, hasher.top_tensor(info.name), info.dtype, str(info.tensor_shape))
            for side, infos in (("in", signature.inputs), ("out", signature.outputs))
            for key, info in sorted(infos.items())
        ]
        for name, signature in model.signatures.items()
    }
    fed = [hasher.top_tensor(asset.tensor_info.name) for asset in model.assets]
    objects = model.meta_graph.object_graph_def.nodes
    trainable = [node.variable.trainable for node in objects if node.HasField("variable")]
    graph = [hasher.top(), signatures, fed, trainable]
    return Digests(json_digest([graph, stored, assets]), json_digest([stored, sorted(set(assets))]))


class _GraphHasher:
    """Hashes the part of a program that some nodes of its top graph need."""

    def __init__(self, program: Program, roots: list[str], with_names: bool) -> None:
        self._program, self._with_names = program, with_names
        self._functions: dict[str, str] = {}
        self._shared_names: dict[bytes, int] = {}
        needed = program.top.ancestors(roots)
        self._top = {n: at for at, n in enumerate(n for n in program.top.nodes if n in needed)}

    def top(self) -> str:
        return self._body(self._program.top, list(self._top), ())

    def top_tensor(self, name: str) -> tuple[int | None, int]:
        ref = Ref.parse(name)  # A sparse tensor has no name, and an asset may go unused.
        return self._top.get(ref.node), ref.output

    def _body(self, body: Body, names: list[str], results: Iterable[Ref]) -> str:
        index = {name: position for position, name in enumerate([*body.arguments, *names])}
        parts: list[Any] = [self._node(body, body.nodes[name], index) for name in names]
        parts.append([(index[ref.node], ref.output) for ref in results])
        if function := body.function:
            parts.append([argument.type for argument in function.signature.input_arg])
            parts.append(sorted(index[name] for name in function.control_ret.values()))
            parts.append(self._attributes(function.attr))
        return json_digest(parts)

    def _node(self, body: Body, node: NodeDef, index: dict[str, int]) -> list[Any]:
        # Long numbers in the names of a function's nodes are counters of this process.
        name = re.sub(r"\d{2,}", "", node.name) if body.function else node.name
        return [
            self._function(node.op),
            name if self._with_names else "",
            node.device,
            [(index[ref.node], ref.output) for ref in body.inputs(node)],
            sorted(index[name] for name in body.controls(node)),
            self._attributes(node.attr, ops.attr(node, "shared_name").s or None),
        ]

    def _attributes(self, attrs: Any, shared_name: bytes | None = None) -> dict[str, Any]:
        found = {k: self._value(attrs[k]) for k in sorted(attrs) if k not in GENERATED_ATTRIBUTES}
        if shared_name:
            found["shared"] = self._shared_names.setdefault(shared_name, len(self._shared_names))
        return found

    def _value(self, value: AttrValue) -> Any:
        if functions := [value.func] if value.HasField("func") else value.list.func:
            return [(self._function(f.name), self._attributes(f.attr)) for f in functions]
        return text_digest(value.SerializeToString(deterministic=True))

    def _function(self, name: str) -> str:
        if name in self._program.functions and name not in self._functions:
            self._functions[name] = "recursive"
            body = self._program.functions[name]
            self._functions[name] = self._body(body, list(body.nodes), body.returns)
        return self._functions.get(name, name)


def stored_digest(checkpoint: Checkpoint, key: str) -> str:
    tensor = checkpoint.tensors[key]
    return values_digest(tensor.dtype, tensor.shape, _values(checkpoint, key))


def values_digest(dtype: tf.DType, shape: tuple[int, ...], chunks: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(f"{dtype.name} {shape}".encode())
    for chunk in chunks:
        if chunk.dtype == object:
            digest.update(np.array([len(text) for text in chunk.flat], np.int64).tobytes())
            digest.update(b"".join(chunk.flat))
        else:
            digest.update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _values(checkpoint: Checkpoint, key: str) -> Iterable[np.ndarray]:
    if checkpoint.tensors[key].dtype == tf.variant:
        return checkpoint.opaque_bytes(key)
    table = key.removesuffix(_TABLE_KEYS).removesuffix(_TABLE_VALUES)
    keys, values = (checkpoint.tensors.get(table + end) for end in (_TABLE_KEYS, _TABLE_VALUES))
    if table != key and keys and values and keys.shape == values.shape[:1]:
        # A mutable table is saved in an order that differs from one process to the next.
        return [checkpoint.read(key)[np.argsort(checkpoint.read(keys.key), kind="stable")]]
    return checkpoint.chunks(key)

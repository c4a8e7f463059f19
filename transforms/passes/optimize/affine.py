"""Folds a batch norm, or any scale and shift for each channel, into the product before it.

What is left is the product, with its weight scaled, and one `BiasAdd`.

Left alone: a batch norm in training mode, single numbers (one may be an epsilon), and a weight
that something else uses too or that is not scaled alike wherever it is used.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.passes.optimize.editor import (
    Editor,
    is_channels_last,
    is_float32,
    is_per_channel,
)

_RANKS = {"MatMul": 2, "Conv2D": 4, "DepthwiseConv2dNative": 4, "Conv3D": 5}
_ADDS = ("Add", "AddV2", "BiasAdd")


@dataclass(frozen=True)
class Affine:
    """A run of nodes that computes `x * scale + shift`."""

    nodes: list[NodeDef]
    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True)
class _Product:
    editor: Editor
    node: NodeDef
    affine: Affine
    weight_scale: np.ndarray
    """`affine.scale`, broadcast to the weight."""


def affine_after(editor: Editor, start: Ref, channels: int, rank: int) -> Affine:
    """The longest run that nothing else reads from. It may be empty."""
    found, x = Affine([], np.ones(channels), np.zeros(channels)), start
    while (node := editor.only_reader(x)) and (step := _step(editor, node, x, channels, rank)):
        scale, shift = step
        if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
            break
        found = Affine([*found.nodes, node], found.scale * scale, found.shift * scale + shift)
        x = Ref(node.name)
    return found


def fold_affines(editors: Sequence[Editor], may_round: bool) -> int:
    """A weight that is stored narrow is scaled only if it `may_round` anew."""
    by_weight, count = collections.defaultdict(list), 0
    for editor in editors:
        for node in editor.nodes(_RANKS):
            if not (product := _product(editor, node)):
                continue
            kernel = editor.body.input(node, 1)
            if np.all(product.affine.scale == 1):
                count += _leave_bias(product)
            elif weight := editor.weight(kernel):
                by_weight[weight.key].append(product)
            else:
                scaled = product.weight_scale * editor.known(kernel)
                editor.set_input(node, 1, editor.constant(node, scaled))
                count += _leave_bias(product)
    for key, products in by_weight.items():
        constants, scale = products[0].editor.constants, products[0].weight_scale
        stored = constants.draft.weights[key]
        if (
            (may_round or not stored.encoding)
            and constants.uses(key) == {(p.editor.body, p.node.name) for p in products}
            and all(np.array_equal(p.weight_scale, scale) for p in products[1:])
        ):
            stored.scale = scale
            count += sum(map(_leave_bias, products))
    return count


def _product(editor: Editor, node: NodeDef) -> _Product | None:
    x, kernel = editor.body.inputs(node)
    is_layer = editor.is_constant(kernel) and not editor.is_constant(x)
    shape = tuple(size or 0 for size in editor.shape(kernel) or ()) if is_layer else ()
    if not shape or not all(shape) or not is_float32(node) or not is_channels_last(node):
        return None
    if node.op == "DepthwiseConv2dNative":
        if ops.attr(node, "padding").s == b"EXPLICIT":  # See `padding.py`.
            return None
        layout = shape[2:]
    else:
        layout = (shape[0], 1) if ops.attr(node, "transpose_b").b else shape[-1:]
    affine = affine_after(editor, Ref(node.name), int(np.prod(layout)), _RANKS[node.op])
    scale = np.broadcast_to(affine.scale.astype(np.float32).reshape(layout), shape)
    return _Product(editor, node, affine, scale) if affine.nodes else None


def _leave_bias(product: _Product) -> bool:
    editor, first, last = product.editor, product.affine.nodes[0], product.affine.nodes[-1]
    result = Ref(product.node.name)
    if len(product.affine.nodes) == 1 and first.op in _ADDS:
        if first.op == "BiasAdd":
            return False
        (other,) = (ref for ref in editor.body.inputs(first) if ref != result)
        bias = editor.vector(last, other)
    else:
        bias = editor.constant(last, product.affine.shift)
    shape = editor.shape(result)
    editor.replace(last, editor.add(last, "BiasAdd", result, bias, shape=shape, T=tf.float32))
    return True


def _step(
    editor: Editor, node: NodeDef, x: Ref, channels: int, rank: int
) -> tuple[np.ndarray | int, np.ndarray | int] | None:
    """The scale and the shift that a node applies to `x`."""
    inputs, is_norm = editor.body.inputs(node), node.op.startswith("FusedBatchNorm")
    if not (is_norm or node.op in (*_ADDS, "Sub", "Mul", "RealDiv")) or not is_channels_last(node):
        return None
    values = []
    for value in (editor.value(ref) for ref in inputs if ref != x):
        if value is None or not is_per_channel(value, channels, rank):
            return None
        values.append(value.reshape(-1).astype(np.float64))
    if is_norm:
        has_others = len(editor.body.consumers(node)) > len(editor.body.readers(Ref(node.name)))
        if ops.attr(node, "is_training").b or has_others or inputs[0] != x:
            return None
        gamma, beta, mean, variance = values
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + ops.attr(node, "epsilon").f)
            return scale, beta - mean * scale
    (value,) = values
    if node.op == "Sub":
        return (1, -value) if inputs[0] == x else (-1, value)
    if node.op == "RealDiv":
        return (1 / value, 0) if inputs[0] == x and value.all() else None
    return (value, 0) if node.op == "Mul" else (1, value)

"""Replaces the dozen ops of a layer norm with oneDNN's one kernel, and back.

A formula is recognised by what it computes, however it is written.

Left alone: norms over anything but the last axis, and those whose width is not known.
"""

import math

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.passes.builds import LAYER_NORM
from export_pipeline.transforms.passes.optimize.affine import affine_after
from export_pipeline.transforms.passes.optimize.constants import ARITHMETIC
from export_pipeline.transforms.passes.optimize.editor import (
    Editor,
    Shape,
    is_channels_last,
    is_float32,
    is_per_channel,
)


def fuse_layer_norms(editor: Editor) -> int:
    count = 0
    for node in editor.nodes(["Mean", "FusedBatchNormV3"]):
        if is_float32(node):
            count += (_fuse_formula if node.op == "Mean" else _fuse_batch_norm)(editor, node)
    return count


def unfuse_layer_norms(body: Body) -> None:
    """Spells each kernel out in ops that every build has."""
    for node in [node for node in body.nodes.values() if node.op == LAYER_NORM]:

        def add(op: str, *inputs: Ref, name: str = node.name, **attrs: object) -> Ref:
            ref = body.add(op, f"{name}/{op}", inputs, T=tf.float32, **attrs)  # type: ignore[arg-type]
            body.nodes[ref.node].device = body.nodes[name].device
            return ref

        x, gamma, beta = body.inputs(node)
        last = body.add_constant(f"{node.name}/axis", np.array(-1, np.int32))
        epsilon = np.array(ops.attr(node, "epsilon").f, np.float32)
        centred = add("Sub", x, add("Mean", x, last, keep_dims=True))
        variance = add("Mean", add("Square", centred), last, keep_dims=True)
        padded = add("AddV2", variance, body.add_constant(f"{node.name}/epsilon", epsilon))
        scaled = add("Mul", add("Mul", centred, add("Rsqrt", padded)), gamma)
        body.set_op(node, "AddV2", T=tf.float32)
        body.set_inputs(node, [scaled, beta])


def _fuse_formula(editor: Editor, mean: NodeDef) -> bool:
    body = editor.body
    x = body.input(mean, 0)
    shape = editor.shape(x)
    if not shape or len(shape) < 2 or (width := shape[-1] or 0) < 2:
        return False
    region: list[NodeDef] = []
    inside = {x}
    for node in editor.region(x, ARITHMETIC | {"Mean"}):
        others = [editor.value(ref) for ref in body.inputs(node) if ref not in inside]
        if all(value is not None and _suits(node, value, shape) for value in others):
            region.append(node)
            inside.add(Ref(node.name))
    if (epsilon := _epsilon(editor, region)) is None:
        return False

    rows = np.random.default_rng(0).standard_normal((4, width))
    rows = np.stack([rows[0], -rows[0], rows[1] + 3, 30 * rows[2], rows[3] * epsilon**0.5 + 1e-3])
    centred = rows - rows.mean(-1, keepdims=True)
    normal = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + epsilon)
    probe = rows.reshape((1,) * (len(shape) - 2) + rows.shape)
    results = editor.run(region, {x: probe})
    for node in reversed(region):
        y = results[Ref(node.name)]
        if y.shape == probe.shape and np.isfinite(y).all():
            y = y.reshape(rows.shape)
            beta, gamma = (y[0] + y[1]) / 2, (y[0] - y[1]) / (2 * normal[0])
            if np.allclose(y, normal * gamma + beta, rtol=0, atol=1e-6 * np.abs(gamma).max()):
                _replace(editor, node, x, shape, gamma, beta, epsilon)
                return True
    return False


def _suits(node: NodeDef, value: np.ndarray, shape: Shape) -> bool:
    """Whether this constant input lets the node treat each row alone, and all rows alike."""
    if node.op == "Mean":
        is_last = value.size == 1 and value.item() in (-1, len(shape) - 1)
        return is_last and ops.attr(node, "keep_dims").b
    is_scalar = value.size == 1 and value.ndim <= len(shape)
    return is_channels_last(node) and (
        is_scalar or is_per_channel(value, shape[-1] or 0, len(shape))
    )


def _epsilon(editor: Editor, region: list[NodeDef]) -> float | None:
    """What is added under the first root."""
    for root in (node for node in region if node.op in ("Sqrt", "Rsqrt")):
        if add := editor.producer(editor.body.input(root, 0), ["Add", "AddV2"]):
            for value in map(editor.value, editor.body.inputs(add)):
                if value is not None and value.size == 1 and value.item() > 0:
                    return value.item()
    return None


def _fuse_batch_norm(editor: Editor, node: NodeDef) -> bool:
    """Keras 2 makes each row a channel of one image, and runs a batch norm in training mode."""
    body = editor.body
    image, scale, offset = body.inputs(node)[:3]
    before, after = editor.producer(image, ["Reshape"]), editor.only_reader(Ref(node.name))
    if not (before and after and after.op == "Reshape") or len(body.consumers(node)) > 1:
        return False
    x = body.input(before, 0)
    shape = editor.shape(x)
    if not shape or not shape[-1] or len(shape) < 2:
        return False
    probe = [size or 3 + 2 * axis for axis, size in enumerate(shape)]
    if not (
        _reshapes(editor, before, x, probe, [1, math.prod(probe[:-1]), shape[-1], 1])
        and _reshapes(editor, after, x, probe, probe)
        and ops.attr(node, "is_training").b
        and not is_channels_last(node)
        and _is_filled(editor, scale, 1)
        and _is_filled(editor, offset, 0)
    ):
        return False
    affine = affine_after(editor, Ref(after.name), shape[-1], len(shape))
    last, epsilon = [after, *affine.nodes][-1], ops.attr(node, "epsilon").f
    _replace(editor, last, x, shape, affine.scale, affine.shift, epsilon)
    return True


def _reshapes(editor: Editor, node: NodeDef, x: Ref, probe: list[int], wanted: list[int]) -> bool:
    """Whether a `Reshape` gives the shape `wanted`, if `x` has the shape `probe`."""
    sizes = editor.body.input(node, 1)
    value = editor.value(sizes)
    for reader, _ in editor.body.readers(x):
        if value is None and reader.op == "Shape":
            start = Ref(reader.name)
            region = editor.region(start, ["StridedSlice", "Prod", "Mul", "Pack"])
            value = editor.run(region, {start: np.array(probe, np.int32)}).get(sizes)
    if value is None or len(value) != len(wanted):
        return False
    return all(size in (-1, other) for size, other in zip(value, wanted, strict=True))


def _is_filled(editor: Editor, ref: Ref, number: float) -> bool:
    fill = editor.producer(ref, ["Fill"])
    value = editor.value(editor.body.input(fill, 1) if fill else ref)
    return value is not None and bool(np.all(value == number))


def _replace(
    editor: Editor,
    node: NodeDef,
    x: Ref,
    shape: Shape,
    gamma: np.ndarray,
    beta: np.ndarray,
    epsilon: float,
) -> None:
    is_flat = len(shape) <= 3  # The kernel takes no more axes than that.
    rows = x if is_flat else editor.reshape(node, x, [-1, shape[-1]])
    attrs = {"T": tf.float32, "epsilon": float(epsilon)}
    y = editor.add(node, LAYER_NORM, rows, gamma, beta, shape=editor.shape(rows), **attrs)
    if not is_flat:
        y = editor.reshape(node, y, editor.add(node, "Shape", x, T=tf.float32), shape)
    editor.replace(node, y)

"""Makes each product with a weight a rank-2 `MatMul`, and keeps it so through its activation.

Kernels fuse a bias and an activation only where no `Reshape` stands between.

Left alone: products of two activations, and einsums that would need a transpose.
"""

import math

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.passes.convolutions import own_attrs
from export_pipeline.transforms.passes.optimize.constants import ELEMENTWISE, VIEWS
from export_pipeline.transforms.passes.optimize.editor import Editor, is_channels_last, is_float32

_BATCHED = ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
_PICK_SIZES = ("StridedSlice", "GatherV2", "Prod", "Cast")


def flatten_products(editor: Editor) -> int:
    body, count = editor.body, 0
    for node in editor.nodes(("Einsum", *_BATCHED)):
        inputs = body.inputs(node)
        if len(inputs) == 2 and all(body.dtype(ref) == tf.float32 for ref in inputs):
            count += _flatten(editor, node)
    for node in editor.nodes(["MatMul"]):
        flip = editor.producer(body.input(node, 1), ["Transpose"])
        order = editor.value(body.input(flip, 1)) if flip else None
        if flip and order is not None and order.tolist() == [1, 0]:
            node.attr["transpose_b"].b = not ops.attr(node, "transpose_b").b
            editor.set_input(node, 1, body.input(flip, 0))
    return count


def delay_reshapes(editor: Editor) -> int:
    """Moves the reshape after a product past the elementwise ops that follow it."""
    body, count = editor.body, 0
    products: dict[Ref, tuple[str, int]] = {}  # The product that a tensor is shaped as; its width.
    rows: dict[tuple[Ref, int], Ref] = {}
    for node in editor.nodes():
        if node.op == "MatMul":
            _feed_rows(editor, node, products, rows)
        if (width := _width(editor, node)) is not None:
            products[Ref(node.name)] = node.name, width
        elif node.op == "Reshape" and (inner := editor.producer(body.input(node, 0), VIEWS)):
            editor.set_input(node, 0, body.input(inner, 0))
        elif node.op == "Shape":
            _reuse_sizes(editor, node)
        elif node.op in ELEMENTWISE and is_channels_last(node):
            count += _delay(editor, node, products)
    return count


def _flatten(editor: Editor, node: NodeDef) -> bool:
    x, kernel = editor.body.inputs(node)
    if node.op != "Einsum":
        left, right = "...k", "nk" if ops.attr(node, "adj_y").b else "kn"
        result = "" if ops.attr(node, "adj_x").b else "...n"
    else:
        operands, _, result = node.attr["equation"].s.decode().partition("->")
        left, right = operands.split(",")
    if node.op == "Einsum" and editor.is_constant(x):
        x, kernel, left, right = kernel, x, right, left
    shape = editor.shape(kernel) if editor.is_constant(kernel) else None
    if shape is None or "." in right or not len(shape) == len(right) == len(set(right)):
        return False
    summed = "".join(letter for letter in right if letter in left)
    made = "".join(letter for letter in right if letter not in left)
    if (
        not (summed and made and left.endswith(summed))
        or right not in (summed + made, made + summed)
        or result != left.removesuffix(summed) + made
        or not set(summed).isdisjoint(result)
    ):
        return False
    sizes = {letter: size or 0 for letter, size in zip(right, shape, strict=True)}
    depth, width = (math.prod(sizes[letter] for letter in part) for part in (summed, made))
    if not depth * width:
        return False
    is_flipped = right != summed + made
    if len(right) > 2:
        kernel = editor.reshape(node, kernel, [width, depth] if is_flipped else [depth, width])
    rows = editor.reshape(node, x, [-1, depth])
    product = editor.add(
        node, "MatMul", rows, kernel, shape=(None, width), T=tf.float32, transpose_b=is_flipped
    )
    integers = {"T": tf.int32, "Index": tf.int32}
    whole = editor.add(node, "Shape", x, T=tf.float32)
    batch = editor.add(node, "StridedSlice", whole, [0], [-len(summed)], [1], **integers)
    last = [sizes[letter] for letter in made]
    target = editor.add(node, "ConcatV2", batch, last, 0, N=2, T=tf.int32)
    editor.replace(node, editor.reshape(node, product, target, editor.shape(Ref(node.name))))
    return True


def _width(editor: Editor, node: NodeDef) -> int | None:
    """How many channels a product with a weight gives."""
    if node.op not in ("MatMul", "Conv2D", "DepthwiseConv2dNative") or not is_float32(node):
        return None
    kernel = editor.body.input(node, 1)
    shape = editor.shape(kernel) if editor.is_constant(kernel) else None
    if not shape or not is_channels_last(node):
        return None
    if node.op == "DepthwiseConv2dNative":
        return (shape[2] or 0) * (shape[3] or 0)
    return shape[0 if ops.attr(node, "transpose_b").b else -1]


def _feed_rows(
    editor: Editor,
    node: NodeDef,
    products: dict[Ref, tuple[str, int]],
    rows: dict[tuple[Ref, int], Ref],
) -> None:
    """Feeds a product straight from another, or else from one reshape that its siblings share."""
    body = editor.body
    reshape = editor.producer(body.input(node, 0), ["Reshape"])
    shape = editor.shape(body.input(node, 1))
    depth = shape[ops.attr(node, "transpose_b").b] if shape else None
    if not reshape or not depth or ops.attr(node, "transpose_a").b:
        return
    source = body.input(reshape, 0)
    name, width = products.get(source, (node.name, None))
    if body.nodes[name].op == "MatMul" and width == depth:
        rows[source, depth] = source
    elif (source, depth) not in rows:
        rows[source, depth] = editor.reshape(node, source, [-1, depth])
    editor.set_input(node, 0, rows[source, depth])


def _reuse_sizes(editor: Editor, node: NodeDef) -> None:
    """The shape of a reshaped tensor is what was asked for, unless that may hold a -1."""
    body = editor.body

    def is_spelt_out(ref: Ref) -> bool:
        if (value := editor.value(ref)) is not None:
            return bool(np.all(value >= 0))
        if picker := editor.producer(ref, _PICK_SIZES):
            return is_spelt_out(body.input(picker, 0))
        if joiner := editor.producer(ref, ["ConcatV2", "Pack"]):
            return all(map(is_spelt_out, body.inputs(joiner)[: joiner.attr["N"].i]))
        return bool(editor.producer(ref, ["Shape"]))

    if reshape := editor.producer(body.input(node, 0), ["Reshape"]):
        sizes = body.input(reshape, 1)
        if body.dtype(sizes) == body.dtype(Ref(node.name)) and is_spelt_out(sizes):
            editor.replace(node, sizes)


def _delay(editor: Editor, node: NodeDef, products: dict[Ref, tuple[str, int]]) -> bool:
    body = editor.body
    varying = [ref for ref in body.inputs(node) if not editor.is_constant(ref)]
    if varying and len({products.get(ref) for ref in varying}) == 1 and varying[0] in products:
        # With no reshape in the way, it only has to be known whether the shape stays.
        values = [editor.known(ref) for ref in body.inputs(node) if ref not in varying]
        if all(np.ndim(value) <= 1 for value in values) and products[varying[0]][1] > 1:
            products[Ref(node.name)] = products[varying[0]]
        return False
    views = [v for ref in varying if (v := editor.producer(ref, ["Reshape", "Squeeze"]))]
    origins = {(products.get(body.input(v, 0)), v.op, *body.inputs(v)[1:]) for v in views}
    if len(views) < len(varying) or len(origins) != 1:
        return False
    view, shape = views[0], editor.shape(varying[0])
    product = products.get(body.input(view, 0))
    constants = {ref: editor.known(ref) for ref in body.inputs(node) if ref not in varying}
    if not product or not shape or not all(_fits(v, shape, product[1]) for v in constants.values()):
        return False
    sources = {Ref(view.name): body.input(view, 0) for view in views}
    for ref, value in constants.items():
        is_scalar = np.size(value) == 1 and node.op != "BiasAdd"
        sources[ref] = (
            editor.constant(node, np.reshape(value, ())) if is_scalar else editor.vector(node, ref)
        )
    inputs = [sources[ref] for ref in body.inputs(node)]
    early = editor.add(node, node.op, *inputs, **own_attrs(node))
    products[early] = product
    late = editor.add(node, view.op, early, *body.inputs(view)[1:], shape=shape, **own_attrs(view))
    editor.replace(node, late)
    return True


def _fits(value: np.ndarray, shape: tuple[int | None, ...], width: int) -> bool:
    """Whether a constant is one number, or covers just the axes that a product's row becomes."""
    sizes = tuple(np.trim_zeros(np.subtract(value.shape, 1), "f") + 1)
    covers_row = value.size == width and sizes == shape[len(shape) - len(sizes) :]
    return value.ndim <= len(shape) and (value.size == 1 or covers_row)

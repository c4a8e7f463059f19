"""Finds the products that int8 kernels can take over, with their bias, sum and activation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.passes.builds import INT8_KERNELS
from export_pipeline.transforms.passes.optimize.constants import ARITHMETIC, VIEWS
from export_pipeline.transforms.passes.optimize.editor import (
    Editor,
    editors,
    is_channels_last,
    is_float32,
)
from export_pipeline.transforms.passes.optimize.unused import drop_unused_weights
from export_pipeline.transforms.precision.int8.plan import GELUS, Extent, Layer, Site
from export_pipeline.transforms.precision.plan import OpPlan
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.precision.usage import PRODUCTS
from export_pipeline.transforms.savedmodel.draft import Draft

_LEAST_OUTPUTS, _LEAST_MATRIX, _LEAST_FILTER, _LEAST_FOR_A_PIXEL = 16, 1024, 128, 2**16
"""Below these, rounding the input takes longer than the product saves."""


@dataclass
class Found:
    layers: list[Layer] = field(default_factory=list)
    """Each after those that it reads."""
    left: list[OpPlan] = field(default_factory=list)
    """The other products, each with the reason."""
    read_otherwise: set[Site] = field(default_factory=set)
    """The layers' results that something other than a layer reads."""


def freeze_biases(draft: Draft, keep: Patterns) -> None:
    """A kernel's bias is in units of its own, so a variable that held it would be left unread."""
    for editor in editors(draft, keep):
        for node in editor.nodes(["BiasAdd"]):
            x, bias = editor.body.inputs(node)
            if editor.producer(x, INT8_KERNELS) and editor.weight(bias):
                editor.set_input(node, 1, editor.constant(node, editor.known(bias)))
        editor.finish()
    drop_unused_weights(draft)


def find_layers(planner: PrecisionPlanner) -> Found:
    draft, found = planner.draft, Found()
    every = editors(draft, planner.keep)
    reasons: dict[tuple[str, str], str] = {}
    usable: dict[str, set[tuple[object, ...]]] = {}
    for editor in every:
        for node in editor.nodes(PRODUCTS):
            reason = reasons[editor.body.name, node.name] = _why_not(editor, node, planner)
            if not reason:
                weight = editor.weight(editor.body.input(node, 1))
                assert weight
                form = node.op, weight.shape, ops.attr(node, "transpose_b").b
                usable.setdefault(weight.key, set()).add(form)
    for key, forms in usable.items():
        uses = {(body.name, name) for body, name in every[0].constants.uses(key)}
        if len(forms) > 1 or any(reasons.get(use, "no product") for use in uses):
            for use in uses & reasons.keys():
                reasons[use] = reasons[use] or "its weight is used in another way too"
    for editor in every:
        nodes = [n for n in editor.nodes(INT8_KERNELS) if not reasons[editor.body.name, n.name]]
        _Finder(editor, found).add(nodes)
    for body, node in draft.program.nodes(draft.model.reach()):
        if node.op in PRODUCTS:
            pattern = planner.keep.match(node.name, node.op)
            other = f"keep_float32 has {pattern!r}" if pattern else _OUT_OF_REACH
            if reason := reasons.get((body.name, node.name), other):
                found.left.append(OpPlan(body.name, node.name, node.op, False, reason))
    return found


_OUT_OF_REACH = "it waits for another op, or lies in TF1 control flow or code for XLA or cuDNN"


def moved_from(editor: Editor, ref: Ref) -> NodeDef | None:
    """The node that gives this tensor, if it could as well work on bytes."""
    node = editor.producer(ref, {"Pad", "MaxPool", *VIEWS})
    if not node or not is_channels_last(node):
        return None
    before, after = editor.shape(editor.body.input(node, 0)), editor.shape(ref)
    if node.op == "Pad":
        amounts = editor.value(editor.body.input(node, 1))
        return node if amounts is not None and not amounts[-1].any() else None
    if node.op == "MaxPool":
        return node if ops.attr(node, "ksize").list.i[-1] == 1 else None
    return node if before and after and before[-1] and before[-1] == after[-1] else None


def padding_of(editor: Editor, node: NodeDef, view: tuple[int, ...]) -> np.ndarray | None:
    """What a convolution adds on each side of each axis. None if that depends on the request."""
    if (padding := ops.attr(node, "padding").s) != b"SAME":
        amounts = ops.attr(node, "explicit_paddings").list.i if padding == b"EXPLICIT" else [0] * 8
        return np.reshape(amounts, (4, 2))
    shape, sides = editor.shape(editor.body.input(node, 0)) or (None,) * 4, []
    for size, (reach, stride) in zip(shape[1:3], _windows(node, view), strict=True):
        if not size and stride > 1 and reach > 1:
            return None
        total = max(reach - 1 - ((size or 1) - 1) % stride, 0)
        sides.append((total // 2, total - total // 2))
    return np.array([(0, 0), *sides, (0, 0)])


def _windows(node: NodeDef, view: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """How far the window reaches, and its stride, down and across."""
    strides, dilations = (ops.attr(node, name).list.i[1:3] for name in ("strides", "dilations"))
    for size, stride, dilation in zip(view[:2], strides, dilations, strict=True):
        yield (size - 1) * dilation + 1, stride


def _why_not(editor: Editor, node: NodeDef, planner: PrecisionPlanner) -> str:
    inputs = editor.body.inputs(node)
    if not any(map(editor.is_constant, inputs)):
        return "neither side is a weight that may be rounded"
    if node.op not in INT8_KERNELS or not is_float32(node) or not is_channels_last(node):
        return "no int8 kernel"
    weight = editor.weight(inputs[1])
    if not weight or editor.is_constant(inputs[0]) or ops.attr(node, "transpose_a").b:
        return "its weight is small, computed, or on the wrong side for the int8 kernel"
    if node.op == "DepthwiseConv2dNative" and weight.shape[-1] > 1:
        return "no fast int8 kernel for a depth multiplier"
    size, image = math.prod(weight.shape), editor.shape(inputs[0]) or ()
    if node.op == "MatMul":
        outputs = weight.shape[0 if ops.attr(node, "transpose_b").b else 1]
        is_small = size < _LEAST_MATRIX or outputs < _LEAST_OUTPUTS
    else:
        is_small = size < (_LEAST_FOR_A_PIXEL if image[1:3] == (1, 1) else _LEAST_FILTER)
    if is_small:
        return "too small to gain"
    return planner.why_not_int8(weight.key) or ""


class _Finder:
    def __init__(self, editor: Editor, found: Found) -> None:
        self._editor, self._body, self._found = editor, editor.body, found
        self._results: dict[Ref, Layer] = {}
        self._extents: dict[Ref, Extent] = {}
        self._takers: set[str] = set()
        """The products and the sums of layers."""

    def add(self, nodes: list[NodeDef]) -> None:
        for node in nodes:
            self._found.layers.append(layer := self._layer(node))
            if self._editor.readers(layer.result.ref) is not None:
                self._results[layer.result.ref] = layer
        self._found.read_otherwise |= {
            layer.result for ref, layer in self._results.items() if self._is_read_otherwise(ref)
        }

    def _layer(self, node: NodeDef) -> Layer:
        editor, body = self._editor, self._body
        x, kernel = body.inputs(node)
        weight, transposed = editor.weight(kernel), ops.attr(node, "transpose_b").b
        assert weight
        is_image = node.op != "MatMul"
        outputs = weight.shape[2 if node.op == "DepthwiseConv2dNative" else transposed - 1]
        bias, biased = np.zeros(outputs, np.float32), Ref(node.name)
        after = editor.only_reader(biased)
        if after and after.op == "BiasAdd" and is_channels_last(after):
            value = editor.value(body.input(after, 1))
            if value is not None and np.isfinite(value).all():
                bias, biased = value, Ref(after.name)
        extent = self._extent_after(node, weight.shape) if is_image else None
        summand, end = self._sum(biased, extent, outputs) if node.op == "Conv2D" else (None, biased)
        activation, end = self._activation(end, is_image, bool(summand))
        self._takers.add(node.name)
        if extent:
            self._extents[end] = extent
        return Layer(
            node.op,
            self._site(Ref(node.name)),
            weight.key,
            weight.shape,
            transposed,
            self._site(x),
            self._site(self._origin(x) or x),
            bias,
            self._site(biased),
            self._site(summand) if summand else None,
            self._site(self._origin(summand) or summand) if summand else None,
            activation,
            self._site(end),
            extent,
            can_pad=not is_image or padding_of(editor, node, weight.shape) is not None,
        )

    def _sum(self, biased: Ref, extent: Extent | None, channels: int) -> tuple[Ref | None, Ref]:
        """The kernel writes over its summand unchecked, so their shapes must be sure to agree."""
        add = self._editor.only_reader(biased)
        if add and add.op in ("Add", "AddV2"):
            (other,) = (ref for ref in self._body.inputs(add) if ref != biased)
            origin = self._origin(other)
            is_alike = origin and len(self._results[origin].bias) == channels
            if is_alike and self._extent(other) == extent:
                self._takers.add(add.name)
                return other, Ref(add.name)
        return None, biased

    def _activation(self, start: Ref, is_image: bool, has_sum: bool) -> tuple[str | None, Ref]:
        node = self._editor.only_reader(start)
        if node and (node.op == "Relu" or (node.op == "Relu6" and not has_sum)):
            return node.op, Ref(node.name)
        return (None if is_image else self._gelu(start)) or (None, start)

    def _gelu(self, start: Ref) -> tuple[str, Ref] | None:
        """A formula is recognised by what it computes, however it is written."""
        editor, body = self._editor, self._body
        region = editor.region(start, ARITHMETIC - {"BiasAdd"})
        constants = (r for node in region for r in body.inputs(node) if editor.is_constant(r))
        if any(editor.known(ref).size > 1 or editor.known(ref).ndim > 2 for ref in constants):
            return None
        x = np.linspace(-9, 9, 61)
        exact = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
        rough = x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        results = editor.run(region, {start: x})
        for end in (Ref(node.name) for node in region):
            for name, wanted in zip(GELUS, (exact, rough), strict=True):
                if np.allclose(results[end], wanted, rtol=1e-5, atol=1e-5):
                    inside = body.ancestors([end.node]) & {ref.node for ref in results}
                    readers = [editor.readers(Ref(step)) for step in inside - {end.node}]
                    if all(r and {node.name for node in r} <= inside for r in readers):
                        return name, end
        return None

    def _origin(self, ref: Ref) -> Ref | None:
        while ref not in self._results and (move := moved_from(self._editor, ref)):
            ref = self._body.input(move, 0)
        return ref if ref in self._results else None

    def _is_read_otherwise(self, ref: Ref) -> bool:
        readers = self._editor.readers(ref)
        return readers is None or any(
            not moved_from(self._editor, Ref(node.name)) or self._is_read_otherwise(Ref(node.name))
            for node in readers
            if node.name not in self._takers
        )

    def _extent(self, ref: Ref) -> Extent:
        if (pad := moved_from(self._editor, ref)) and pad.op == "Pad":
            image, amounts = self._body.inputs(pad)
            root, sides = self._extent(image)
            batch, *added, _ = self._editor.known(amounts).sum(1)
            if not batch:
                return root, tuple(
                    (a + int(n) * b, b) for (a, b), n in zip(sides, added, strict=True)
                )
        return self._extents.get(ref, (ref, ((0, 1), (0, 1))))

    def _extent_after(self, node: NodeDef, view: tuple[int, ...]) -> Extent:
        root, sides = self._extent(self._body.input(node, 0))
        is_same = ops.attr(node, "padding").s == b"SAME"
        amounts = None if is_same else padding_of(self._editor, node, view)
        after = []
        for axis, (reach, stride) in enumerate(_windows(node, view)):
            (a, b), padded = sides[axis], reach - 1 if amounts is None else amounts[axis + 1].sum()
            after.append((int(a + (padded - reach + stride) * b), b * stride))
        return root, tuple(after)

    def _site(self, ref: Ref) -> Site:
        return Site(self._body.name, ref)

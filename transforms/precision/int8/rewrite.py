"""Puts int8 kernels in the place of layers, as planned. `undo.py` reads the marks left here.

Every kernel is told that its bytes run from 0 to 255, and gets all scaling in its weight's range
and its bias. Those are constant, so oneDNN builds each primitive once.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.checkpoint.int8_kernel import factors_of
from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.passes.builds import INT8_KERNELS
from export_pipeline.transforms.passes.convolutions import own_attrs
from export_pipeline.transforms.passes.optimize.editor import Editor, editors
from export_pipeline.transforms.precision.int8.layers import moved_from, padding_of
from export_pipeline.transforms.precision.int8.plan import (
    ACTIVATION,
    ADDED,
    BIAS,
    GELUS,
    GEOMETRY,
    TOP,
    Grid,
    Layer,
    LayerPlan,
)
from export_pipeline.transforms.savedmodel.draft import Draft

_BYTES = 0.0, float(TOP)


def rewrite_layers(draft: Draft, plans: Sequence[LayerPlan]) -> None:
    """The variables must be made int8 afterwards."""
    for editor in editors(draft, Patterns(())):
        own = [plan for plan in plans if plan.layer.product.function == editor.body.name]
        _Rewrite(editor).apply(own)


class _Rewrite:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._body = editor, editor.body
        self._bytes: dict[Ref, Ref] = {}
        """For a float32 tensor, the same as bytes."""
        self._beside = NodeDef()

    def apply(self, plans: Sequence[LayerPlan]) -> None:
        editor, body, old = self._editor, self._body, set(self._body.nodes)
        # The float32 nodes stay until all are built, since the plans name them.
        built = [(plan, *self._layer(plan)) for plan in plans]
        for _, _, end, floats in reversed(built):
            editor.replace(body.nodes[end.node], floats)
        editor.drop_if_unread(*sorted(body.nodes.keys() - old))
        editor.finish()
        uses = collections.Counter(plan.layer.key for plan in plans)
        # Grappler would merge two equal kernels, and so give one of them more readers.
        unique = {
            self._bytes[p.layer.result.ref] for p in plans if p.gives and uses[p.layer.key] < 2
        }
        for plan, kernel, _, _ in built:
            if plan.adds:
                self._guard_summand(body.nodes[kernel.node], plan.adds, unique)
        for name in body.nodes.keys() - old:
            body.nodes[name].attr[ADDED].b = True

    def _layer(self, plan: LayerPlan) -> tuple[Ref, Ref, Ref]:
        """The kernel, the last tensor that it stands for, and the float32 value of that."""
        layer = plan.layer
        self._beside = self._body.nodes[layer.product.ref.node]
        if plan.by_row:
            x, peaks = self._bytes_by_row(layer.x.ref, plan.takes)
            kernel = self._kernel(plan, x, plan.gains, plan.offsets)
            return kernel, layer.product.ref, self._times(kernel, peaks, layer.product.ref)
        x, end = self._as_bytes(layer.x.ref, plan.takes, layer.origin.ref), layer.result.ref
        activation, offsets = layer.activation, layer.bias + plan.offsets
        if grid := plan.gives:
            kernel = self._byte_kernel(plan, grid, x, offsets)
            self._bytes[end] = self._shaped(kernel, layer)
            floats = self._as_floats(self._bytes[end], grid, end)
        elif layer.op == "MatMul":
            floats = kernel = self._kernel(plan, x, plan.gains, offsets, activation, shape_of=end)
        else:
            if layer.summand or activation != "Relu":
                activation, end = None, layer.biased.ref
            kernel = self._kernel(plan, x, plan.gains, offsets, activation, tf.qint32)
            # With oneDNN on, `Dequantize` is swapped for a kernel that takes no 32-bit sums.
            sums = self._add("Bitcast", self._shaped(kernel, layer), T=tf.qint32, type=tf.int32)
            floats = self._add("Cast", sums, SrcT=tf.int32, DstT=tf.float32)
            floats = self._times(floats, plan.gains.max(), end)  # The kernel counts in these.
        marks = self._body.nodes[kernel.node].attr
        marks[BIAS].CopyFrom(ops.attr_value(layer.bias))
        marks[ACTIVATION].s = (activation or "").encode()
        return kernel, end, floats

    def _byte_kernel(self, plan: LayerPlan, grid: Grid, x: Ref, offsets: np.ndarray) -> Ref:
        layer = plan.layer
        if layer.activation in GELUS:
            return self._kernel(
                plan, x, plan.gains, offsets, layer.activation, tf.quint8, grid.span
            )
        # A byte cannot be negative or pass the top, which is all that a ReLU or a ReLU6 asks.
        gains, offsets = plan.gains / grid.steps, offsets / grid.steps + grid.zero
        if not (plan.adds and layer.summand and layer.summand_origin):
            return self._kernel(plan, x, gains, offsets, None, tf.quint8, _BYTES)
        share = plan.adds.unit / grid.unit
        summand = self._as_bytes(layer.summand.ref, plan.adds, layer.summand_origin.ref)
        offsets, spans = offsets - share * plan.adds.zero, (0.0, TOP * share, *_BYTES)
        return self._kernel(plan, x, gains, offsets, "Relu", tf.quint8, spans, summand)

    def _kernel(
        self,
        plan: LayerPlan,
        x: Ref,
        gains: np.ndarray,
        offsets: np.ndarray,
        activation: str | None = None,
        out: tf.DType = tf.float32,
        spans: Sequence[float] = (),
        summand: Ref | None = None,
        shape_of: Ref | None = None,
    ) -> Ref:
        layer, node = plan.layer, self._beside
        attrs: dict[str, Any]
        if layer.op == "MatMul":
            attrs = {"T1": tf.quint8, "T2": tf.qint8, "Tout": out, "transpose_b": layer.transposed}
            attrs["output_quant_mode"] = "MIN_FIRST" if spans and spans[0] else "SCALED"
        else:
            attrs = {key: ops.attr(node, key) for key in GEOMETRY if key in node.attr}
            attrs |= {"Tinput": tf.quint8, "Tsummand": out, "out_type": out}
            amounts = padding_of(self._editor, node, layer.view)
            if plan.takes.zero and amounts is not None and amounts.any():
                x = self._moved("Pad", x, plan.takes, amounts)
                attrs |= {"padding": "VALID", "explicit_paddings": AttrValue(list={})}
        ranges = self._editor.constant(node, 127 * gains)
        inputs = [x, self._weight(plan), offsets, *filter(None, [summand])]
        inputs += [*_BYTES, ranges, ranges, *spans]
        refs = [i if isinstance(i, Ref) else self._editor.constant(node, i) for i in inputs]
        last = {tf.float32: "Dequantize", tf.quint8: "Requantize"}.get(out)
        return self._add(
            INT8_KERNELS[layer.op],
            *refs,
            like=shape_of,
            fused_ops=[*filter(None, ("BiasAdd", summand and "Sum", activation, last))],
            Tbias=tf.float32,
            Thost_inputs=[self._body.dtype(ref) for ref in refs],
            Thost_outputs=[out] if out == tf.float32 else [out, tf.float32, tf.float32],
            Tdevice_inputs=AttrValue(list={}),
            Tdevice_outputs=AttrValue(list={}),
            **attrs,
        )

    def _shaped(self, result: Ref, layer: Layer) -> Ref:
        """To an empty batch, a convolution's kernel answers in its input's shape."""
        if not layer.extent:
            return result
        root, ((a, b), (c, d)) = layer.extent
        root = self._bytes.get(root, root)
        # Grappler would drop a reshape to constant sizes, as one that changes nothing.
        sizes = self._add("Shape", root, T=self._body.dtype(root))
        channels = [0, a, c, len(layer.bias)]
        for op, by in (("Mul", [1, 1, 1, 0]), ("AddV2", channels), ("FloorDiv", [1, b, d, 1])):
            sizes = self._add(op, sizes, by, T=tf.int32)
        return self._add("Reshape", result, sizes, T=self._body.dtype(result))

    def _weight(self, plan: LayerPlan) -> Ref:
        weight = self._editor.weight(self._body.input(self._beside, 1))
        assert weight
        values = weight.read
        if self._editor.shape(values) != plan.layer.view:
            values = self._add("Reshape", values, plan.layer.view, T=tf.int8)
        return self._add("Bitcast", values, T=tf.int8, type=tf.qint8)

    def _as_bytes(self, ref: Ref, grid: Grid, origin: Ref) -> Ref:
        if ref not in self._bytes:
            if ref != origin and origin in self._bytes and (move := moved_from(self._editor, ref)):
                source, *others = self._body.inputs(move)
                x = self._as_bytes(source, grid, origin)
                self._bytes[ref] = self._moved(move.op, x, grid, *others, **own_attrs(move))
            else:
                self._bytes[ref] = self._quantize(self._levelled(ref, grid), grid)
        return self._bytes[ref]

    def _bytes_by_row(self, ref: Ref, grid: Grid) -> tuple[Ref, Ref]:
        x = self._levelled(ref, grid)
        sizes = self._add("Abs", x, T=tf.float32)
        peaks = self._add("Max", sizes, 1, keep_dims=True, T=tf.float32)
        peaks = self._add("Maximum", peaks, 1e-20, T=tf.float32)
        x = self._times(x, self._add("Reciprocal", peaks, T=tf.float32))
        return self._quantize(x, grid), peaks

    def _levelled(self, x: Ref, grid: Grid) -> Ref:
        return self._times(x, factors_of(-grid.levels)) if grid.levels.any() else x

    def _quantize(self, x: Ref, grid: Grid) -> Ref:
        # This mode clips before it rounds, in one pass, and oneDNN does not swap in its own.
        return self._add(
            "QuantizeV2", x, *grid.span, T=tf.quint8, mode="MIN_COMBINED", ensure_minimum_range=0.0
        )

    def _as_floats(self, x: Ref, grid: Grid, like: Ref) -> Ref:
        x = self._add("Dequantize", x, *grid.span, like=like, T=tf.quint8, mode="MIN_COMBINED")
        return self._times(x, factors_of(grid.levels), like) if grid.levels.any() else x

    def _moved(self, op: str, x: Ref, grid: Grid, *others: Any, **attrs: Any) -> Ref:
        """Plain bytes have faster kernels than quantized ones."""
        if op == "Pad":
            zero = self._add("Const", value=np.array(grid.zero, np.uint8), dtype=tf.uint8)
            op, others = "PadV2", (*others, zero)
        attrs["T"] = tf.uint8
        x = self._add("Bitcast", x, T=tf.quint8, type=tf.uint8)
        x = self._add(op, x, *others, **attrs)
        return self._add("Bitcast", x, T=tf.uint8, type=tf.quint8)

    def _guard_summand(self, kernel: NodeDef, grid: Grid, unique: set[Ref]) -> None:
        """A kernel writes over its summand, and crashes if anything else still holds that."""
        body, summand = self._body, self._body.input(kernel, 3)
        done = body.ancestors([body.input(kernel, 0).node], controls=False)
        others = [node for node, at in body.readers(summand) if (node.name, at) != (kernel.name, 3)]
        is_last = all(node.name in done and node.op in INT8_KERNELS.values() for node in others)
        if not (summand in unique and is_last):
            self._beside = kernel
            body.set_input(kernel, 3, self._moved("DeepCopy", summand, grid))

    def _times(self, x: Ref, factor: Ref | np.ndarray, like: Ref | None = None) -> Ref:
        return self._add("Mul", x, factor, like=like, T=tf.float32)

    def _add(self, op: str, *inputs: Any, like: Ref | None = None, **attrs: Any) -> Ref:
        shape = self._editor.shape(like) if like else None
        return self._editor.add(self._beside, op, *inputs, shape=shape, **attrs)

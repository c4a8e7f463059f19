"""Rewrites channels-first and grouped ops, which a CPU runs only with oneDNN or XLA, if at all.

A channels-first op goes between two transposes; on a GPU, Grappler takes those out again. A grouped
convolution becomes a depthwise one, or else one for each group: the CPU's grouped kernel is for two
dimensions only, and fails once Grappler has fused a bias into it.

Left alone: bias and batch norm, whose CPU kernels take both layouts; and a grouped convolution
whose shapes the graph does not record.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.builder import NodeBuilder
from export_pipeline.transforms.passes.contract import Changes
from export_pipeline.transforms.savedmodel.model import SavedModel

_CHANNELS_LAST = {"NCHW": "NHWC", "NCDHW": "NDHWC"}
_FORWARD = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "DepthToSpace", "SpaceToDepth")
_POOLS = ("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D")
_BACKWARD = ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
# By op: the position of the image among its inputs, and those of the vectors with a value an axis.
_LAYOUTS: dict[str, tuple[int, tuple[int, ...]]] = {
    **dict.fromkeys((*_FORWARD, *_POOLS), (0, ())),
    **dict.fromkeys(_BACKWARD, (2, (0,))),
    "MaxPoolV2": (0, (1, 2)),
}
_BY_AXIS = ("strides", "dilations", "ksize", "explicit_paddings")


def rewrite_convolutions(model: SavedModel) -> Changes:
    changes = []
    for body, node in list(unportable_nodes(model)):
        changes.append({"node": node.name, "op": node.op})
        _Rewrite(body, node).apply()
    return changes


def unportable_nodes(model: SavedModel) -> Iterator[tuple[Body, NodeDef]]:
    for body, node in model.program.nodes(model.serving_reach()):
        if node.op in _LAYOUTS and (_layout(node) in _CHANNELS_LAST or _groups(body, node) > 1):
            yield body, node


def own_attrs(node: NodeDef) -> dict[str, AttrValue]:
    """Those of its op, without what the runtime or an export noted on it."""
    return {key: value for key, value in node.attr.items() if not key.startswith("_")}


class _Rewrite:
    """Builds the new nodes beside the old one, which then only hands their result on."""

    def __init__(self, body: Body, node: NodeDef) -> None:
        self._body, self._node, self._inputs = body, node, body.inputs(node)
        self._attrs = own_attrs(node)
        self._image = self._inputs[_LAYOUTS[node.op][0]]
        self._build = NodeBuilder(body, node.name, beside=self._image)
        self._dtype = tf.as_dtype(ops.attr(node, "T").type)

    def apply(self) -> None:
        body, node, layout = self._body, self._node, _layout(self._node)
        groups = _groups(body, node)
        if layout in _CHANNELS_LAST:
            self._put_channels_last(layout)
        if groups > 1:
            result = self._by_group(groups)
        else:
            result = self._build.op(node.op, *self._inputs, **self._attrs)
        if layout in _CHANNELS_LAST:
            result = self._transpose(result, _CHANNELS_LAST[layout], layout)
        body.set_op(node, "Identity", T=self._dtype)
        body.set_inputs(node, [result])

    def _put_channels_last(self, old: str) -> None:
        new, (image, vectors) = _CHANNELS_LAST[old], _LAYOUTS[self._node.op]
        self._inputs[image] = self._transpose(self._image, old, new)
        for position in vectors:
            vector, formats = self._inputs[position], {"src_format": old, "dst_format": new}
            dtype = self._body.dtype(vector)
            self._inputs[position] = self._build.op(
                "DataFormatVecPermute", vector, T=dtype, **formats
            )
        self._attrs["data_format"] = ops.attr_value(new)
        for key in self._attrs.keys() & _BY_AXIS:
            by_axis = np.reshape(self._attrs[key].list.i, (len(old), -1))
            moved = by_axis[[old.index(axis) for axis in new]].reshape(-1)
            self._attrs[key] = AttrValue(list={"i": moved.tolist()})

    def _by_group(self, groups: int) -> Ref:
        build, dtype, op = self._build, self._dtype, self._node.op
        image, kernel = self._inputs
        *window, depth, filters = (size or 0 for size in self._body.shape(kernel) or ())
        _, *strides, _ = self._attrs["strides"].list.i
        is_dilated = max(ops.attr(self._node, "dilations").list.i) > 1
        if op == "Conv2D" and depth == 1 and len(set(strides)) == 1 and not is_dilated:
            kernel = build.reshape(kernel, [*window, groups, filters // groups], dtype)
            self._attrs.pop("use_cudnn_on_gpu", None)
            return build.op("DepthwiseConv2dNative", image, kernel, **self._attrs)
        last = self._body.add_constant(
            f"{self._node.name}/axis", np.array(-1, np.int32), self._image
        )
        splits = [build.op("Split", last, ref, num_split=groups, T=dtype) for ref in self._inputs]
        parts = [
            build.op(op, *(Ref(split.node, group) for split in splits), **self._attrs)
            for group in range(groups)
        ]
        return build.op("ConcatV2", *parts, last, N=groups, T=dtype, Tidx=tf.int32)

    def _transpose(self, value: Ref, old: str, new: str) -> Ref:
        order = [old.index(axis) for axis in new]
        return self._build.op("Transpose", value, order, T=self._dtype, Tperm=tf.int64)


def _layout(node: NodeDef) -> str:
    return ops.attr(node, "data_format").s.decode()


def _groups(body: Body, node: NodeDef) -> int:
    if node.op not in ("Conv2D", "Conv3D"):
        return 1
    image, kernel = map(body.shape, body.inputs(node))
    if not (image and kernel and all(kernel)):
        return 1
    return max((image[_layout(node).index("C")] or 1) // (kernel[-2] or 1), 1)

"""`checkpoint/encoding.py`'s decoding, as TensorFlow ops."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.encoding import SCALE_BYTES, Encoding, Int8
from export_pipeline.transforms.graph.body import Body, Ref


class Nodes:
    """Adds nodes under one name scope, in the frame of the tensor `beside`."""

    def __init__(self, body: Body, scope: str, beside: Ref | None = None) -> None:
        self._body, self._scope, self._beside = body, scope, beside

    def op(self, op: str, *inputs: Ref | Sequence[object] | int, **attrs: object) -> Ref:
        """Inputs that are not tensors become int64 constants."""
        refs = [i if isinstance(i, Ref) else self._constant(i) for i in inputs]
        return self._body.add(op, f"{self._scope}/{op}", refs, **attrs)  # type: ignore[arg-type]

    def reshape(self, value: Ref, shape: Ref | Sequence[int], dtype: tf.DType) -> Ref:
        return self.op("Reshape", value, shape, T=dtype, Tshape=tf.int64)

    def slice(self, value: Ref, begin: Sequence[int], size: Sequence[int], dtype: tf.DType) -> Ref:
        return self.op("Slice", value, begin, size, T=dtype, Index=tf.int64)

    def _constant(self, value: object) -> Ref:
        array = np.array(value, np.int64)
        return self._body.add_constant(f"{self._scope}/Const", array, self._beside)


def decode(nodes: Nodes, encoding: Encoding, stored: Sequence[Ref]) -> Ref:
    """The float32 value of a weight, from the tensors that `encoding.stored` lists."""
    if not isinstance(encoding, Int8):
        return nodes.op("Cast", stored[0], SrcT=tf.as_dtype(encoding.storage), DstT=tf.float32)
    return nodes.reshape(_scale(nodes, encoding, *stored), encoding.shape, tf.float32)


def unpack_rows(nodes: Nodes, encoding: Int8, rows: Ref) -> Ref:
    """The float32 values of rows that were gathered from a packed table."""
    length, blocks = encoding.view[1], encoding.blocks
    flat = nodes.reshape(rows, [-1, length + SCALE_BYTES * blocks], tf.int8)
    whole = nodes.slice(flat, [0, 0], [-1, length], tf.int8)
    scale_bytes = nodes.slice(flat, [0, length], [-1, -1], tf.int8)
    scale_bytes = nodes.reshape(scale_bytes, [-1, SCALE_BYTES], tf.int8)
    scales = nodes.op("Bitcast", scale_bytes, T=tf.int8, type=tf.float32)
    shape = nodes.op("Shape", rows, T=tf.int8, out_type=tf.int64)
    ids_shape = nodes.op("StridedSlice", shape, [0], [-1], [1], T=tf.int64, Index=tf.int64)
    shape = nodes.op("ConcatV2", ids_shape, encoding.shape[1:], 0, N=2, T=tf.int64, Tidx=tf.int64)
    return nodes.reshape(_scale(nodes, encoding, whole, scales), shape, tf.float32)


def _scale(nodes: Nodes, encoding: Int8, whole: Ref, scales: Ref) -> Ref:
    (_, length, inner), blocks, block = encoding.view, encoding.blocks, encoding.block
    if padding := blocks * block - length:
        whole = nodes.reshape(whole, [-1, length, inner], tf.int8)
        whole = nodes.op(
            "Pad", whole, [[0, 0], [0, padding], [0, 0]], T=tf.int8, Tpaddings=tf.int64
        )
    whole = nodes.reshape(whole, [-1, block, inner], tf.int8)
    wide = nodes.op("Cast", whole, SrcT=tf.int8, DstT=tf.float32)
    wide = nodes.op("Mul", wide, nodes.reshape(scales, [-1, 1, inner], tf.float32), T=tf.float32)
    if padding:
        wide = nodes.reshape(wide, [-1, blocks * block, inner], tf.float32)
        wide = nodes.slice(wide, [0, 0, 0], [-1, length, -1], tf.float32)
    return wide

"""How float32 values are stored narrow. Each encoding decodes both in NumPy and as graph ops.

The fields of these classes are written into published checkpoints.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.int8_kernel import Int8Kernel
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.builder import NodeBuilder

SCALE_BYTES = 4
BLOCK = 64
# The encoder holds whole blocks: past this many values, they run along the last axis instead.
_MAX_BLOCK_SPAN = 2**21
# Python's loader spends a millisecond on each tensor. Past this many values, it takes longer to
# cut the scales out of a weight than to load them apart.
_MAX_JOINED = 2**18


@dataclass(frozen=True)
class Half:
    """Each value, rounded to the nearest of a 16-bit type."""

    storage: Literal["float16", "bfloat16"]
    shape: tuple[int, ...]

    @property
    def range_of(self) -> str:
        """The float type whose range it covers."""
        return self.storage

    def stored(self, key: str) -> dict[str, tuple[tf.DType, tuple[int, ...]]]:
        """The dtype and shape of each tensor that holds the weight `key`."""
        return {key: (tf.as_dtype(self.storage), self.shape)}

    def encode(self, chunks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
        for chunk in chunks:
            yield (_cast(chunk, tf.as_dtype(self.storage)),)

    def decode(self, values: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (_cast(chunk, tf.float32) for chunk in values)

    def decode_ops(self, nodes: NodeBuilder, stored: Sequence[Ref]) -> Ref:
        """The float32 value of a weight, from the tensors that `stored` lists."""
        return nodes.op("Cast", stored[0], SrcT=tf.as_dtype(self.storage), DstT=tf.float32)


@dataclass(frozen=True)
class Int8:
    """Whole numbers from -127 to 127, and a float32 scale for each block of them.

    The tensor is folded to [outer, length, inner], where `length` spans the axes from `axes[0]` up
    to `axes[1]`. Each block is `block` neighbours along `length`; the last may be shorter.
    As `int10` or `int12`, each value has 2 or 4 more bits: its tail, a fraction of one step. A
    byte holds the tails of values that lie equally far apart in a block.

    In a `joined` tensor each block starts with a head: the bytes of its scales, then its tails.
    A `packed` table has its scales' bytes at the end of each row, so one gather fetches both.
    Otherwise the scales are a tensor apart.
    """

    shape: tuple[int, ...]
    axes: tuple[int, int]
    block: int
    packed: bool = False
    storage: Literal["int8", "int10", "int12"] = "int8"
    joined: bool = False

    range_of = "bfloat16"  # Beyond that, 127 times the scale might round up to infinity.

    @classmethod
    def along(cls, shape: tuple[int, ...], axes: tuple[int, int], storage: str = "int8") -> Self:
        """With blocks of about `BLOCK` values, and all of one size but the last."""
        span = min(BLOCK, math.prod(shape[slice(*axes)])) * math.prod(shape[axes[1] :])
        if span > _MAX_BLOCK_SPAN:
            axes = len(shape) - 1, len(shape)
        length = math.prod(shape[slice(*axes)])
        block = math.ceil(length / math.ceil(length / BLOCK))
        block += 0 if storage == "int8" else -block % 4  # Tails fill whole bytes.
        joined = storage != "int8" or math.prod(shape) <= _MAX_JOINED
        return cls(shape, axes, block, storage=storage, joined=joined)  # type: ignore[arg-type]

    @property
    def tail_bits(self) -> int:
        return int(self.storage.removeprefix("int")) - 8

    @property
    def folded(self) -> tuple[int, int, int]:
        first, last = self.axes
        parts = self.shape[:first], self.shape[first:last], self.shape[last:]
        return math.prod(parts[0]), math.prod(parts[1]), math.prod(parts[2])

    @property
    def blocks(self) -> int:
        return -(-self.folded[1] // self.block)

    def stored(self, key: str) -> dict[str, tuple[tf.DType, tuple[int, ...]]]:
        outer, length, inner = self.folded
        if self.packed:
            return {key: (tf.int8, (outer, length + SCALE_BYTES * self.blocks))}
        if self.joined:
            return {key: (tf.int8, (outer, length + self._head * self.blocks, inner))}
        return {
            key: (tf.int8, self.shape),
            f"{key}_SCALES": (tf.float32, (outer, self.blocks, inner)),
        }

    def encode(self, chunks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
        source = ChunkReader(chunks)
        for outer, length, inner in self._steps():
            values = source.take(outer * length * inner).astype(np.float32, copy=False)
            blocks = _blocked(values.reshape(outer, length, inner), self.block)
            scales = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
            whole, *tails = self._round(blocks / np.where(scales > 0, scales, 1))
            if self.packed:
                rows = _unblocked(whole, length)[..., 0]
                yield (np.concatenate([rows, scales.reshape(outer, -1).view(np.int8)], axis=1),)
            elif self.joined:
                scale_bytes = scales.view(np.int8).reshape(outer, -1, SCALE_BYTES, inner)
                joined = np.concatenate([scale_bytes, *tails, whole], axis=2)
                yield (_unblocked(joined, length + self._head * joined.shape[1]),)
            else:
                yield _unblocked(whole, length), scales

    def decode(
        self, values: Iterable[np.ndarray], scales: Iterable[np.ndarray] = ()
    ) -> Iterator[np.ndarray]:
        value_source, scale_source = ChunkReader(values), ChunkReader(scales)
        for outer, length, inner in self._steps():
            blocks = -(-length // self.block)
            stored_length = length + self._head * blocks * (self.packed or self.joined)
            stored = value_source.take(outer * stored_length * inner).reshape(outer, -1, inner)
            if self.packed:
                steps, scale = _blocked(stored[:, :length], self.block), _floats(stored[:, length:])
            elif self.joined:
                stored = _blocked(stored, self._head + self.block)
                scale, tails, steps = np.split(stored, [SCALE_BYTES, self._head], axis=2)
                scale = _floats(scale)
                if self.tail_bits:
                    steps = steps + self._fractions(tails).reshape(steps.shape)
            else:
                steps = _blocked(stored, self.block)
                scale = scale_source.take(outer * blocks * inner)
            yield _unblocked(steps * scale.reshape(outer, blocks, 1, inner), length).reshape(-1)

    def decode_ops(self, nodes: NodeBuilder, stored: Sequence[Ref]) -> Ref:
        inner = self.folded[2]
        blocks = self._blocked_ops(nodes, stored[0], self._head * self.joined)

        def part(start: int, size: int) -> Ref:
            return nodes.slice(blocks, [0, start, 0], [-1, size, -1], tf.int8)

        if self.joined:
            whole, scales = part(self._head, -1), self._floats_ops(nodes, part(0, SCALE_BYTES))
        else:
            whole, scales = blocks, nodes.reshape(stored[1], [-1, 1, inner], tf.float32)
        tails = part(SCALE_BYTES, self._tail_bytes) if self.tail_bits else None
        return nodes.reshape(self._scale_ops(nodes, whole, scales, tails), self.shape, tf.float32)

    def unpack_ops(self, nodes: NodeBuilder, rows: Ref) -> Ref:
        """The float32 values of rows that were gathered from a packed table."""
        length = self.folded[1]
        flat = nodes.reshape(rows, [-1, length + SCALE_BYTES * self.blocks], tf.int8)
        whole = self._blocked_ops(nodes, nodes.slice(flat, [0, 0], [-1, length], tf.int8))
        scales = self._floats_ops(nodes, nodes.slice(flat, [0, length], [-1, -1], tf.int8))
        shape = nodes.op("Shape", rows, T=tf.int8, out_type=tf.int64)
        ids_shape = nodes.op("StridedSlice", shape, [0], [-1], [1], T=tf.int64, Index=tf.int64)
        shape = nodes.op("ConcatV2", ids_shape, self.shape[1:], 0, N=2, T=tf.int64, Tidx=tf.int64)
        return nodes.reshape(self._scale_ops(nodes, whole, scales), shape, tf.float32)

    @property
    def _tail_bytes(self) -> int:
        return self.block * self.tail_bits // 8

    @property
    def _head(self) -> int:
        return SCALE_BYTES + self._tail_bytes

    @property
    def _shifts(self) -> np.ndarray:
        return np.arange(0, 8, self.tail_bits, dtype=np.int8).reshape(-1, 1)

    def _round(self, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """Blocks of fractional steps as whole steps, and as bytes of tails if there are any."""
        # A subnormal scale is too coarse to put the largest value at exactly 127.
        np.clip(steps, -127, 127, out=steps)
        if not self.tail_bits:
            return (np.rint(steps, out=steps).astype(np.int8),)
        parts = 2**self.tail_bits
        fine = np.rint(steps * parts).astype(np.int16)
        outer, blocks, _, inner = steps.shape
        tails = (fine & (parts - 1)).astype(np.int8).reshape(outer * blocks, len(self._shifts), -1)
        tails = np.bitwise_or.reduce(tails << self._shifts, axis=1)
        return (fine >> self.tail_bits).astype(np.int8), tails.reshape(outer, blocks, -1, inner)

    def _fractions(self, tails: np.ndarray) -> np.ndarray:
        bits = tails.reshape(-1, 1, math.prod(tails.shape[2:])) >> self._shifts
        return (bits & (2**self.tail_bits - 1)) * np.float32(2**-self.tail_bits)

    def _fraction_ops(self, nodes: NodeBuilder, tails: Ref) -> Ref:
        def constant(value: object, dtype: tf.DType) -> Ref:
            return nodes.op("Cast", value, SrcT=tf.int64, DstT=dtype)  # type: ignore[arg-type]

        inner, parts = self.folded[2], 2**self.tail_bits
        bits = nodes.reshape(tails, [-1, 1, self._tail_bytes * inner], tf.int8)
        bits = nodes.op("RightShift", bits, constant(self._shifts.tolist(), tf.int8), T=tf.int8)
        bits = nodes.op("BitwiseAnd", bits, constant(parts - 1, tf.int8), T=tf.int8)
        bits = nodes.reshape(bits, [-1, self.block, inner], tf.int8)
        wide = nodes.op("Cast", bits, SrcT=tf.int8, DstT=tf.float32)
        return nodes.op("RealDiv", wide, constant(parts, tf.float32), T=tf.float32)

    def _blocked_ops(self, nodes: NodeBuilder, stored: Ref, head: int = 0) -> Ref:
        _, length, inner = self.folded
        if padding := -length % self.block:
            stored = nodes.reshape(stored, [-1, length + head * self.blocks, inner], tf.int8)
            paddings = [[0, 0], [0, padding], [0, 0]]
            stored = nodes.op("Pad", stored, paddings, T=tf.int8, Tpaddings=tf.int64)
        return nodes.reshape(stored, [-1, head + self.block, inner], tf.int8)

    def _floats_ops(self, nodes: NodeBuilder, data: Ref) -> Ref:
        data = nodes.reshape(data, [-1, 1, self.folded[2], SCALE_BYTES], tf.int8)
        return nodes.op("Bitcast", data, T=tf.int8, type=tf.float32)

    def _scale_ops(
        self, nodes: NodeBuilder, whole: Ref, scales: Ref, tails: Ref | None = None
    ) -> Ref:
        _, length, inner = self.folded
        wide = nodes.op("Cast", whole, SrcT=tf.int8, DstT=tf.float32)
        if tails:
            wide = nodes.op("AddV2", wide, self._fraction_ops(nodes, tails), T=tf.float32)
        wide = nodes.op("Mul", wide, scales, T=tf.float32)
        if padding := -length % self.block:
            wide = nodes.reshape(wide, [-1, length + padding, inner], tf.float32)
            wide = nodes.slice(wide, [0, 0, 0], [-1, length, -1], tf.float32)
        return wide

    def _steps(self, budget: int = 2**19) -> Iterator[tuple[int, int, int]]:
        """Cuts the tensor into runs of whole blocks, each of about `budget` values."""
        outer, length, inner = self.folded
        if self.packed or length * inner <= budget:
            step = max(1, budget // (length * inner))
            yield from ((min(step, outer - at), length, inner) for at in range(0, outer, step))
            return
        step = max(1, budget // (self.block * inner)) * self.block
        for _ in range(outer):
            yield from ((1, min(step, length - at), inner) for at in range(0, length, step))


Encoding = Half | Int8 | Int8Kernel


def encoding_for(storage: str, shape: tuple[int, ...], summed_axes: tuple[int, int]) -> Encoding:
    """How a weight is stored in this type. `summed_axes` are where one scale suits best."""
    if storage.startswith("int"):
        return Int8.along(shape, summed_axes, storage)
    return Half(storage, shape)  # type: ignore[arg-type]


def stored_bytes(encoding: Encoding) -> int:
    return sum(dtype.size * math.prod(shape) for dtype, shape in encoding.stored("").values())


class ChunkReader:
    """Hands out a stream of flat arrays in runs of any length."""

    def __init__(self, chunks: Iterable[np.ndarray]) -> None:
        self._chunks = iter(chunks)
        self._rest = np.empty(0)

    def take(self, count: int) -> np.ndarray:
        parts = []
        while count:
            if not self._rest.size:
                self._rest = next(self._chunks).reshape(-1)
            parts.append(self._rest[:count])
            self._rest, count = self._rest[count:], count - parts[-1].size
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _blocked(values: np.ndarray, block: int) -> np.ndarray:
    outer, length, inner = values.shape
    if padding := -length % block:
        values = np.pad(values, [(0, 0), (0, padding), (0, 0)])
    return values.reshape(outer, -1, block, inner)


def _unblocked(blocks: np.ndarray, length: int) -> np.ndarray:
    return blocks.reshape(len(blocks), -1, blocks.shape[-1])[:, :length]


def _floats(data: np.ndarray) -> np.ndarray:
    return data.flatten().view(np.float32)


def _cast(values: np.ndarray, dtype: tf.DType) -> np.ndarray:
    if tf.float16 not in (dtype, tf.as_dtype(values.dtype)):
        return values.astype(dtype.as_numpy_dtype, copy=False)
    # NumPy's float16 casts are several times slower than this op, and `tf.cast` copies more.
    with tf.device("/CPU:0"):
        return np.asarray(memoryview(tf.raw_ops.Cast(x=values, DstT=dtype)))

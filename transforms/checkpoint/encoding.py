"""How float32 values are stored narrow, and the arithmetic both ways.

`precision/decoding.py` builds the same decoding out of TensorFlow ops.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import tensorflow as tf

SCALE_BYTES = 4


@dataclass(frozen=True)
class Half:
    """Each value, rounded to the nearest of a 16-bit type."""

    storage: Literal["float16", "bfloat16"]
    shape: tuple[int, ...]

    def stored(self, key: str) -> dict[str, tuple[tf.DType, tuple[int, ...]]]:
        """The dtype and shape of each tensor that holds the weight `key`."""
        return {key: (tf.as_dtype(self.storage), self.shape)}

    def encode(self, chunks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
        for chunk in chunks:
            yield (_cast(chunk, tf.as_dtype(self.storage)),)

    def decode(self, values: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (_cast(chunk, tf.float32) for chunk in values)


@dataclass(frozen=True)
class Int8:
    """Whole numbers from -127 to 127, and a float32 scale for each block of them.

    The tensor is seen as [outer, length, inner], where `length` spans the axes from `axes[0]` up
    to `axes[1]`. Each block is `block` neighbours along `length`; the last may be shorter.
    A `packed` table has its scales' bytes at the end of each row, so one gather fetches both.
    """

    shape: tuple[int, ...]
    axes: tuple[int, int]
    block: int
    packed: bool = False
    storage: Literal["int8"] = "int8"

    @property
    def view(self) -> tuple[int, int, int]:
        first, last = self.axes
        parts = self.shape[:first], self.shape[first:last], self.shape[last:]
        return math.prod(parts[0]), math.prod(parts[1]), math.prod(parts[2])

    @property
    def blocks(self) -> int:
        return -(-self.view[1] // self.block)

    def stored(self, key: str) -> dict[str, tuple[tf.DType, tuple[int, ...]]]:
        outer, length, inner = self.view
        if self.packed:
            return {key: (tf.int8, (outer, length + SCALE_BYTES * self.blocks))}
        return {
            key: (tf.int8, self.shape),
            f"{key}_SCALES": (tf.float32, (outer, self.blocks, inner)),
        }

    def encode(self, chunks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
        source = ChunkReader(chunks)
        for shape in self._steps():
            values = source.take(math.prod(shape)).astype(np.float32, copy=False)
            blocks = self._blocked(values.reshape(shape))
            scales = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
            steps = blocks / np.where(scales > 0, scales, 1)
            # A subnormal scale is too coarse to put the largest value at exactly 127.
            np.clip(np.rint(steps, out=steps), -127, 127, out=steps)
            whole = _unblocked(steps.astype(np.int8), shape)
            if self.packed:
                scale_bytes = scales.reshape(shape[0], -1).view(np.int8)
                yield (np.concatenate([whole.reshape(shape[0], -1), scale_bytes], axis=1),)
            else:
                yield whole, scales

    def decode(
        self, values: Iterable[np.ndarray], scales: Iterable[np.ndarray] = ()
    ) -> Iterator[np.ndarray]:
        value_source, scale_source = ChunkReader(values), ChunkReader(scales)
        for shape in self._steps():
            outer, length, inner = shape
            blocks = -(-length // self.block)
            if self.packed:
                rows = value_source.take(outer * (length + SCALE_BYTES * blocks)).reshape(outer, -1)
                whole, scale = rows[:, :length], rows[:, length:].copy().view(np.float32)
            else:
                whole = value_source.take(math.prod(shape))
                scale = scale_source.take(outer * blocks * inner)
            wide = self._blocked(whole.reshape(shape)) * scale.reshape(outer, blocks, 1, inner)
            yield _unblocked(wide, shape).reshape(-1)

    def _steps(self, budget: int = 2**19) -> Iterator[tuple[int, int, int]]:
        """Cuts the view into runs of whole blocks, each of about `budget` values."""
        outer, length, inner = self.view
        if self.packed or length * inner <= budget:
            step = max(1, budget // (length * inner))
            yield from ((min(step, outer - at), length, inner) for at in range(0, outer, step))
            return
        step = max(1, budget // (self.block * inner)) * self.block
        for _ in range(outer):
            yield from ((1, min(step, length - at), inner) for at in range(0, length, step))

    def _blocked(self, values: np.ndarray) -> np.ndarray:
        outer, length, inner = values.shape
        if padding := -length % self.block:
            values = np.pad(values, [(0, 0), (0, padding), (0, 0)])
        return values.reshape(outer, -1, self.block, inner)


Encoding = Half | Int8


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


def _unblocked(blocks: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    return blocks.reshape(shape[0], -1, shape[2])[:, : shape[1]]


def _cast(values: np.ndarray, dtype: tf.DType) -> np.ndarray:
    if tf.float16 not in (dtype, tf.as_dtype(values.dtype)):
        return values.astype(dtype.as_numpy_dtype, copy=False)
    # NumPy's float16 casts are several times slower than this op, and `tf.cast` copies more.
    with tf.device("/CPU:0"):
        return np.asarray(memoryview(tf.raw_ops.Cast(x=values, DstT=dtype)))

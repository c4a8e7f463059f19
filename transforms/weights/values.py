"""Tensors as recipes for streams, so that any chain of steps costs one pass and a few chunks."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint import writer
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.errors import ExportError

BLOCK = 1 << 18
"""How many values are worked on at once."""

_OPEN_AT_ONCE = 6


@dataclass(frozen=True)
class Value:
    dtype: tf.DType
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[np.ndarray]]
    """Gives the values in row-major order, as flat arrays."""
    origin: tuple[Checkpoint, str] | None = None
    """Where it is stored, while it is unchanged."""

    @classmethod
    def stored(cls, checkpoint: Checkpoint, key: str) -> "Value":
        tensor = checkpoint.tensors[key]
        return cls(tensor.dtype, tensor.shape, lambda: checkpoint.chunks(key), (checkpoint, key))

    @classmethod
    def of(cls, array: np.ndarray) -> "Value":
        return cls(tf.as_dtype(array.dtype), array.shape, lambda: [array.reshape(-1)])

    @property
    def is_fractional(self) -> bool:
        return bool(self.dtype.is_floating or self.dtype.is_complex)

    def stream(self, key: str) -> writer.Stream:
        if self.origin and self.origin[1] not in self.origin[0].encodings:
            return writer.copy_of(*self.origin, key)
        return writer.from_chunks(key, self.dtype, self.shape, self.chunks)

    def blocks(self, size: int | None = None) -> Iterator[np.ndarray]:
        """The values in arrays of exactly `size`, but for the last."""
        size = size or BLOCK
        rest = np.empty(0, self.dtype.as_numpy_dtype)
        for chunk in self.chunks():
            rest = np.concatenate([rest, chunk]) if rest.size else chunk
            while rest.size >= size:
                yield rest[:size]
                rest = rest[size:]
        if rest.size:
            yield rest

    def cast(self, dtype: tf.DType, label: str) -> "Value":
        """Refuses, when it is read, a value that `dtype` cannot hold."""

        def chunks() -> Iterator[np.ndarray]:
            for block in self.blocks():
                with np.errstate(over="ignore"):
                    narrow = block.astype(dtype.as_numpy_dtype)
                lost = (
                    np.isinf(narrow) & ~np.isinf(block) if self.is_fractional else narrow != block
                )
                if lost.any():
                    raise ExportError(
                        f"{label} would hold {block[lost][0]}, which its type {dtype.name} cannot. "
                        "Give the model a wider type."
                    )
                yield narrow

        return self if dtype == self.dtype else Value(dtype, self.shape, chunks)


def weighted_sum(terms: Sequence[tuple[float, Value]], divisor: int = 1) -> Value:
    """The sum of factor * value, divided, in double precision."""
    dtype = tf.complex128 if terms[0][1].dtype.is_complex else tf.float64
    if len(terms) > _OPEN_AT_ONCE:
        # Every open stream holds a chunk, so the earlier terms are first summed to a file.
        earlier = _through_file(weighted_sum(terms[: 1 - _OPEN_AT_ONCE]))
        terms = [(1.0, earlier), *terms[1 - _OPEN_AT_ONCE :]]

    def chunks() -> Iterator[np.ndarray]:
        for blocks in zip(*(value.blocks() for _, value in terms), strict=True):
            total = np.zeros(blocks[0].size, dtype.as_numpy_dtype)
            for (factor, _), block in zip(terms, blocks, strict=True):
                total += factor * block.astype(total.dtype)
            yield total / divisor

    return Value(dtype, terms[0][1].shape, chunks)


def moved_rows(value: Value, rows: np.ndarray, axis: int, fill: float | range) -> Value:
    """Row i along `axis` is old row `rows[i]`; for -1, `fill` or the mean of that range."""
    count, width = value.shape[axis], math.prod(value.shape[axis + 1 :])
    dtype, step = value.dtype.as_numpy_dtype, max(1, BLOCK // max(1, width))

    def in_memory() -> Iterator[np.ndarray]:
        for block in value.blocks(
            count * width * max(1, BLOCK // max(len(rows) * width, count * width))
        ):
            slabs = block.reshape(-1, count, width)
            moved = slabs[:, rows]
            if isinstance(fill, range):
                moved[:, rows < 0] = _wide(slabs[:, fill.start : fill.stop]).mean(1, keepdims=True)
            else:
                moved[:, rows < 0] = fill
            yield moved.reshape(-1)

    def from_file() -> Iterator[np.ndarray]:
        with _spilled(value) as read:
            for first in range(0, math.prod(value.shape[: axis + 1]), count):

                def run(start: int, stop: int, first: int = first) -> np.ndarray:
                    return read((first + start) * width, (stop - start) * width).reshape(-1, width)

                new_row = fill
                if isinstance(fill, range):
                    parts = (run(at, min(at + step, fill.stop)) for at in fill[::step])
                    new_row = sum(_wide(part).sum(0) for part in parts) / len(fill)
                for at in range(0, len(rows), step):
                    yield _gathered(run, rows[at : at + step], np.full(width, new_row, dtype))

    shape = (*value.shape[:axis], len(rows), *value.shape[axis + 1 :])
    chunks = in_memory if count * width <= 4 * BLOCK else from_file
    return Value(value.dtype, shape, chunks if math.prod(shape) else list)


def _wide(values: np.ndarray) -> np.ndarray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _gathered(
    run: Callable[[int, int], np.ndarray], rows: np.ndarray, new_row: np.ndarray
) -> np.ndarray:
    """Reads neighbouring old rows together, in the file's order."""
    gathered = np.tile(new_row, (len(rows), 1))
    kept = np.flatnonzero(rows >= 0)
    kept = kept[np.argsort(rows[kept])]
    for places in np.split(kept, np.flatnonzero(np.diff(rows[kept]) != 1) + 1):
        if places.size:
            gathered[places] = run(int(rows[places[0]]), int(rows[places[-1]]) + 1)
    return gathered.reshape(-1)


def _through_file(value: Value) -> Value:
    def chunks() -> Iterator[np.ndarray]:
        with _spilled(value) as read:
            yield from (read(at, BLOCK) for at in range(0, math.prod(value.shape), BLOCK))

    return Value(value.dtype, value.shape, chunks)


@contextlib.contextmanager
def _spilled(value: Value) -> Iterator[Callable[[int, int], np.ndarray]]:
    """Gives `read(start, count)` over a temporary copy. A memory map would count as memory used."""
    dtype, size = value.dtype.as_numpy_dtype, value.dtype.size
    with tempfile.TemporaryFile() as file:
        for chunk in value.chunks():
            file.write(chunk.tobytes())
        file.flush()
        yield lambda at, count: np.frombuffer(
            os.pread(file.fileno(), count * size, at * size), dtype
        )

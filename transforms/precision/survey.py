"""What the values of weights allow, and what rounding costs them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import tee
from operator import itemgetter
from typing import TypeVar

import numpy as np

from export_pipeline.transforms.checkpoint.encoding import ChunkReader, Encoding
from export_pipeline.transforms.checkpoint.writer import THREADS
from export_pipeline.transforms.progress import Progress

T = TypeVar("T")


def for_each(label: str, sizes: Mapping[str, int], measure: Callable[[str], T]) -> dict[str, T]:
    """Measures each key, a few at a time, and shows progress by size."""
    progress = Progress(label, sum(sizes.values()))

    def one(key: str) -> T:
        result = measure(key)
        progress.advance(sizes[key])
        return result

    keys = sorted(sizes, key=lambda key: -sizes[key])
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(keys, pool.map(one, keys), strict=True))


def peak(chunks: Iterable[np.ndarray]) -> float:
    """The largest magnitude, or NaN if there is one among the values."""
    largest = np.float32(0)
    for chunk in chunks:
        values = chunk.astype(np.float32, copy=False)
        largest = np.max([largest, values.max(initial=0), -values.min(initial=0)])
    return float(largest)


def largest_whole(chunks: Iterable[np.ndarray], columns: int) -> float:
    """The largest magnitude in the columns that hold only whole numbers. Most weights have none."""
    are_whole, peaks = np.ones(columns, bool), np.zeros(columns)
    for _, rows in _rows(chunks, columns):
        are_whole &= (rows == np.rint(rows)).all(axis=0)
        if not are_whole.any():
            return 0
        peaks = np.maximum(peaks, np.abs(rows).max(axis=0, initial=0))
    return float(peaks[are_whole].max())


def peaks_along(chunks: Iterable[np.ndarray], shape: tuple[int, ...], axis: int) -> np.ndarray:
    """For each position along one axis of a matrix, the largest magnitude there."""
    peaks = np.zeros(shape[axis])
    for first, rows in _rows(chunks, shape[1]):
        part = peaks if axis else peaks[first : first + len(rows)]
        np.maximum(part, np.abs(rows).max(axis=1 - axis, initial=0), out=part)
    return peaks


def rounded(encoding: Encoding, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The values as they are after being stored and loaded."""
    copies = tee(encoding.encode(chunks), len(encoding.stored("")))
    return encoding.decode(*(map(itemgetter(n), copy) for n, copy in enumerate(copies)))


def relative_error(exact: Iterable[np.ndarray], approximate: Iterable[np.ndarray]) -> float:
    """The root mean square of the difference, over that of `exact`. Non-finite values aside."""
    other, noise, signal = ChunkReader(approximate), 0.0, 0.0
    for chunk in exact:
        wanted = chunk.astype(np.float64)
        got, finite = other.take(chunk.size).astype(np.float64), np.isfinite(wanted)
        if not finite.all():
            wanted, got = wanted[finite], got[finite]
        noise += float(np.square(got - wanted).sum())
        signal += float(np.square(wanted).sum())
    return math.sqrt(noise / signal) if signal else float(noise > 0)


def _rows(chunks: Iterable[np.ndarray], columns: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each chunk as whole rows, padded with zeros, and the number of the first."""
    start = 0
    for chunk in chunks:
        first, before = divmod(start, columns)
        rows = np.pad(chunk.astype(np.float32), (before, -(before + chunk.size) % columns))
        yield first, rows.reshape(-1, columns)
        start += chunk.size

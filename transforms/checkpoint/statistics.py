"""Figures of a tensor, and of the change between two, from chunks of any size."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from export_pipeline.transforms.errors import UsageError
from export_pipeline.transforms.regions import Region

Chunks = Iterable[NDArray[Any]]
"""A tensor's values in row-major order, as flat arrays."""

FLOAT16_MAX = 65504.0
FLOAT16_ROUNDS_TO_ZERO = 2.0**-25
# Widened to float64, this many values stay in the processor's cache through all the passes.
_BLOCK = 1 << 16


def weight_statistics(tensor: Any, regions: Any = None) -> dict[str, Any]:
    """Returns the figures of a variable, tensor or array, and under "regions" those of its parts.

    `count` counts every value. `min`, `max`, `mean` and `variance` (as `np.var`) are of the finite
    ones, and None where there are none. `zeros`, `non_finite`, `outside_float16` (too large, or so
    small that it becomes zero) and `too_large_for_float16` are shares of `count`.

    `regions` is a list of regions, or a dict of them by name. Each is a `Region` or just its
    `where`: "border", "inside", `np.s_[..., -3:]`.
    """
    values = np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    if not is_numeric(values.dtype):
        raise UsageError(f"weight_statistics needs numbers, not values of type {values.dtype}")
    return stream_statistics([values.reshape(-1)], values.shape, _named(regions))


def stream_statistics(
    chunks: Chunks, shape: Sequence[int], regions: Mapping[str, Region] | None = None
) -> dict[str, Any]:
    """`weight_statistics` in one pass over a tensor that is never held whole."""
    whole = _Tally()
    parts = {name: (region.within(shape), _Tally()) for name, region in (regions or {}).items()}
    for block in _blocks(chunks):
        values = _widened(block)
        for selection, tally in parts.values():
            tally.add(selection.pick(values, whole.count))
        whole.add(values)
    by_region = {name: tally.figures() for name, (_, tally) in parts.items()}
    return whole.figures() | ({"regions": by_region} if parts else {})


def histogram(chunks: Chunks, low: float, high: float, bins: int) -> list[int]:
    """Counts the values in `bins` equal steps from `low` to `high`; the rest are left out."""
    counts = np.zeros(bins, np.int64)
    for block in _blocks(chunks):
        values = _widened(block)
        values = values[(values >= low) & (values <= high)]
        # Halves, because the width of a float64 range can itself overflow.
        places = (values / 2 - low / 2) / (high / 2 - low / 2 or 1) * bins
        counts += np.bincount(np.minimum(places.astype(np.intp), bins - 1), minlength=bins)
    return counts.tolist()


def measure_change(before: Chunks, after: Chunks) -> dict[str, Any]:
    """How two tensors of one shape differ. NaN equals NaN, and 0 equals -0.

    `changed_values` is exact, for any dtype. `max_change` is the largest absolute difference, and
    `relative_change` is the norm of the difference over the norm of `before`. Both are None for
    text, and infinite where only one side is finite.
    """
    changed, largest, change_squares, squares, numeric = 0, 0.0, 0.0, 0.0, True
    for old, new in _side_by_side(_blocks(before), _blocks(after)):
        numeric = is_numeric(old.dtype) and is_numeric(new.dtype)
        if not numeric:
            changed += int(np.count_nonzero(old.astype(object) != new.astype(object)))
            continue
        with np.errstate(all="ignore"):
            wide = np.complex128 if "c" in (old.dtype.kind, new.dtype.kind) else np.float64
            a, b = old.astype(wide), new.astype(wide)
            # Integers past 2**53 can differ although their float64 values are equal.
            unequal = (old != new) if old.dtype == new.dtype else (a != b)
            unequal &= ~(np.isnan(a) & np.isnan(b))
            steps = np.abs(a[unequal] - b[unequal])
            steps[np.isnan(steps)] = np.inf
            changed += steps.size
            largest = max(largest, float(steps.max(initial=0)))
            change_squares += _sum_of_squares(steps)
            squares += _sum_of_squares(np.abs(a[np.isfinite(a)]))
    relative = math.sqrt(change_squares / squares) if squares else math.inf
    return {
        "changed_values": changed,
        "max_change": largest if numeric else None,
        "relative_change": (relative if changed else 0.0) if numeric else None,
    }


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Whether figures can be taken. NumPy files bfloat16 and its kin under kind V."""
    return dtype.kind in "biufc" or (dtype.kind == "V" and np.can_cast(dtype, np.float64))


@dataclass
class _Tally:
    count: int = 0
    finite: int = 0
    zeros: int = 0
    too_large: int = 0
    too_small: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    squared_deviations: float = 0.0

    def add(self, values: NDArray[np.float64]) -> None:
        self.count += values.size
        if not (finite := np.isfinite(values)).all():
            values = values[finite]
        if not values.size:
            return
        self.low = min(self.low, float(values.min()))
        self.high = max(self.high, float(values.max()))
        sizes = np.abs(values)
        zeros = int(np.count_nonzero(sizes == 0))
        self.zeros += zeros
        self.too_large += int(np.count_nonzero(sizes > FLOAT16_MAX))
        self.too_small += int(np.count_nonzero(sizes <= FLOAT16_ROUNDS_TO_ZERO)) - zeros
        self._merge_moments(values)

    def _merge_moments(self, values: NDArray[np.float64]) -> None:
        """Chan's update, which keeps its digits where the mean dwarfs the spread."""
        with np.errstate(all="ignore"):
            mean = float(values.mean())
            deviations = _sum_of_squares(values - mean)
        shift, share = mean - self.mean, values.size / (self.finite + values.size)
        self.squared_deviations += deviations + self.finite * share * shift * shift
        self.mean += shift * share
        self.finite += values.size

    def figures(self) -> dict[str, Any]:
        count = max(self.count, 1)
        of_finite = {
            "min": self.low,
            "max": self.high,
            "mean": self.mean,
            "variance": self.squared_deviations / max(self.finite, 1),
        }
        return {
            "count": self.count,
            **(of_finite if self.finite else dict.fromkeys(of_finite)),
            "zeros": self.zeros / count,
            "non_finite": (self.count - self.finite) / count,
            "outside_float16": (self.too_large + self.too_small) / count,
            "too_large_for_float16": self.too_large / count,
        }


def _sum_of_squares(values: NDArray[np.float64]) -> float:
    # Not `dot`: BLAS would wake a pool of threads for each small block.
    return float(np.einsum("i,i", values, values))


def _named(regions: Any) -> dict[str, Region]:
    def region(given: Any) -> Region:
        return given if isinstance(given, Region) else Region(given)

    if regions is None:
        return {}
    if isinstance(regions, Mapping):
        return {name: region(given) for name, given in regions.items()}
    several = isinstance(regions, list) or (
        isinstance(regions, tuple) and all(isinstance(r, str | Region | tuple) for r in regions)
    )
    named = {str(found): found for found in map(region, regions if several else [regions])}
    if several and len(named) < len(regions):
        raise UsageError("two regions have the same name; give them in a dict, by name")
    return named


def _widened(values: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):  # A signalling NaN warns when it is cast.
        return (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)


def _blocks(chunks: Chunks) -> Iterator[NDArray[Any]]:
    for chunk in chunks:
        for start in range(0, chunk.size, _BLOCK):
            yield chunk[start : start + _BLOCK]


def _side_by_side(
    left: Iterator[NDArray[Any]], right: Iterator[NDArray[Any]]
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Cuts two streams at the same places, and reads both to the end, where checksums are due."""
    a, b = next(left, None), next(right, None)
    while a is not None and b is not None:
        size = min(a.size, b.size)
        yield a[:size], b[:size]
        a = a[size:] if size < a.size else next(left, None)
        b = b[size:] if size < b.size else next(right, None)
    if a is not None or b is not None:
        raise ValueError("the tensors have different numbers of values")

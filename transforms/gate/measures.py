"""The arithmetic of the gate, on the values of one output. NumPy only."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NEAR_TIE = 0.01
"""Two classes are tied when their scores differ by less than this share of the output's scale."""

_MASK_TOLERANCE = 2.0**-7  # One step of bfloat16: a mask may be rounded, but no more.
_MASK_BELOW, _MASK_ABOVE = -9e3, 1e8  # BERT's mask is -10000, plus the score that it hides.
_MASK_GAP = 100
_MASK_LEVELS = 4


@dataclass(frozen=True)
class FloatDifference:
    """How two float arrays differ."""

    error: float | None
    """max|result - source| / max|source|; None where there is no ordinary value to compare."""

    scale: float
    new_non_finite: int
    lost_non_finite: int
    changed_masks: int


def count(marks: Array) -> int:
    return int(np.count_nonzero(marks))


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fc" or array.dtype == ml_dtypes.bfloat16


def widened(array: Array) -> Array:
    """At least float32, since NumPy's arithmetic in the half types is itself coarse."""
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def float_difference(source: Array, result: Array, limit: float) -> FloatDifference:
    """Compares flat arrays. Masks must match, to within `limit` if that is tight."""
    finite, result_finite = np.isfinite(source), np.isfinite(result)
    same = (source == result) | (np.isnan(source) & np.isnan(result))
    both = finite & result_finite
    wanted, got = source[both], result[both]
    with np.errstate(over="ignore"):
        gaps = np.minimum(np.abs(got - wanted), np.finfo(wanted.dtype).max)
    masked = masks_in(wanted)
    tolerance = min(limit, _MASK_TOLERANCE) * np.abs(wanted[masked])
    scale = float(np.abs(wanted[~masked]).max(initial=0))
    worst = float(gaps[~masked].max(initial=0))
    return FloatDifference(
        # Against all zeros there is no scale, and any difference is as good as unbounded.
        error=min(worst / max(scale, 1e-30), 1e30) if wanted.size else None,
        scale=scale,
        new_non_finite=count(~result_finite & ~same),
        lost_non_finite=count(~finite & result_finite),
        changed_masks=count(gaps[masked] > tolerance),
    )


def masks_in(values: Array) -> Array:
    """Marks values such as -1e9: huge, far from all the others, and on very few levels.

    An output that is simply large, such as a price, has no such gap and keeps its scale.
    """
    nothing = np.zeros(values.shape, bool)
    if values.dtype.kind == "c":
        return nothing
    huge = (values <= _MASK_BELOW) | (values >= _MASK_ABOVE)
    if not huge.any():
        return nothing
    sizes = np.abs(values)
    steps = np.unique(sizes[huge]).astype(np.float64)
    rest = sizes[~huge].max() if not huge.all() else np.inf
    below = np.concatenate([[rest], np.maximum(steps[:-1], 0 if huge.all() else rest)])
    for cut in np.flatnonzero(steps / _MASK_GAP >= below):
        if len(np.unique(np.round(np.log2(steps[cut:])))) <= _MASK_LEVELS:
            return huge & (sizes >= steps[cut])
    return nothing


def is_probabilities(scores: Array) -> bool:
    """Whether each row is a distribution over classes, or the chance of one class in two."""
    if scores.dtype.kind == "c" or not scores.ndim or not ((scores >= 0) & (scores <= 1)).all():
        return False
    if scores.ndim > 1 and scores.shape[-1] > 1:
        return bool(np.allclose(scores.sum(axis=-1, dtype=np.float64), 1, atol=0.02))
    return scores.ndim <= 2


def class_scores(scores: Array, probabilities: bool) -> Array:
    """Scores as [rows, classes]. A single column, a probability or a logit, becomes two."""
    if scores.ndim > 1 and scores.shape[-1] > 1:
        return scores.reshape(-1, scores.shape[-1])
    column = scores.reshape(-1)
    return np.stack([1 - column if probabilities else np.zeros_like(column), column], axis=1)


def top_class_counts(source: Array, result: Array, margin: float) -> tuple[int, int]:
    """Of [rows, classes] scores: how many rows have the same top class, and how many count.

    A row does not count if the source has classes within `margin` of its best and the result
    picks one of them: rounding may decide such a row either way.
    """
    rows, picks = np.arange(len(source)), result.argmax(axis=1)
    tied = source >= source.max(axis=1, keepdims=True) - margin
    counted = ~((tied.sum(axis=1) > 1) & tied[rows, picks])
    same = picks == source.argmax(axis=1)
    return count(same & counted), count(counted)

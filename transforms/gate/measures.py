"""What all of the gate's measures share. NumPy only."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Finding:
    """One figure of one output, and its limit."""

    name: str
    value: float
    limit: float
    setting: str
    """The key by which the user loosens it."""
    text: str
    is_share: bool = False
    """Whether 1 is best and the limit is a least, or else 0 is best and the limit is a most."""
    weighed: float | None = None
    """The excess, where it rests on more than the figure."""

    @property
    def excess(self) -> float:
        """How many times what is allowed has been lost. Over 1 fails."""
        if self.weighed is not None:
            return self.weighed
        if self.value == self.limit:
            return float(self.value != int(self.is_share))
        lost, allowed = (1 - n if self.is_share else n for n in (self.value, self.limit))
        return lost / allowed if allowed else math.inf


def count(marks: Array) -> int:
    return int(np.count_nonzero(marks))


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fc" or array.dtype == ml_dtypes.bfloat16


def widened(array: Array) -> Array:
    """At least float32, since NumPy's arithmetic in the half types is itself coarse."""
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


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

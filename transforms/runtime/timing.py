"""Timing a request, and saying how much the times spread."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

Enough = Sequence[tuple[int, float]]
"""Timing stops once it has one of these numbers of runs, in at least that many seconds."""

QUICK: Enough = ((15, 0.0), (5, 0.05), (1, 1.0))
THOROUGH: Enough = ((300, 0.0), (10, 0.5), (4, 2.0))


@dataclass(frozen=True)
class Timing:
    """The median, and the 10th and 90th percentiles."""

    ms: float
    low_ms: float
    high_ms: float
    runs: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        median, low, high = np.percentile(seconds, [50, 10, 90]) * 1000
        return cls(float(median), float(low), float(high), len(seconds))


def repeat(
    run: Callable[[], object], enough: Enough = THOROUGH, known: Sequence[float] = ()
) -> list[float]:
    """The seconds of each run, after those `known`. A first run, which is slow, must be over."""
    seconds = list(known)
    while not any(len(seconds) >= runs and sum(seconds) >= least for runs, least in enough):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return seconds

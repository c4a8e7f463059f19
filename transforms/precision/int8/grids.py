"""Chooses how tensors are rounded to bytes, by the error that this causes in the layers after.

A channel with a finer step has smaller weights, which then round worse. So each channel gets the
step that its range needs, but no finer than a floor, and a few floors are tried. Each choice is
judged on rows that did not set its ranges, since a channel may be loud only for one rare class.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from export_pipeline.transforms.checkpoint.int8_kernel import (
    LEVELS_AN_OCTAVE,
    factors_of,
    safe_scales,
)
from export_pipeline.transforms.precision.int8.calibration import Seen
from export_pipeline.transforms.precision.int8.plan import TOP, Grid, Site

_FLOORS = (0.8, 1.3, 2, 3.2, 6)
"""As multiples of the range of a typical channel."""
_COVERS = (1, 0.85, 0.7, 0.55, 1.25, 1.6)
"""How much of the range that was seen a grid covers."""
_OUTPUTS_STUDIED = 128
_TINY = 1e-12
_WORTH_A_PASS = 0.015**2, 2
"""Where steps by channel cost one more op: the least error to mend, and by what factor."""


class Reader:
    """A layer's weight, as far as it decides what the rounding of its input costs.

    Errors are mean squares, as a share of those of the layer's output for a typical row.
    """

    def __init__(self, folded: np.ndarray, is_depthwise: bool) -> None:
        self._is_depthwise = is_depthwise
        self.leverage = np.square(folded).sum(axis=(0, 1 if is_depthwise else 2))
        """What an error in each input channel does to the output."""
        self._some = folded[..., :: max(folded.shape[-1] // _OUTPUTS_STUDIED, 1)].copy()
        self._share = self._some.shape[-1] / folded.shape[-1]

    @property
    def loudness(self) -> np.ndarray | None:
        """How much each input channel presses on its outputs' scales, if it shares them."""
        if self._is_depthwise:
            return None
        squares = np.square(self._some).sum(axis=0)
        return (squares / np.maximum(squares.sum(axis=0), _TINY)).mean(axis=1)

    def error(self, tensor: "Tensor", levels: np.ndarray, squares: np.ndarray) -> float:
        """`squares` are the input's own errors, by channel."""
        error = float(self.leverage @ squares)
        if not self._is_depthwise:
            factors = factors_of(levels)
            steps = np.square(safe_scales(self._some * factors[:, None])).sum() / self._share
            error += steps / 12 * len(self._some) * float((tensor.variances / factors**2).sum())
        return error / tensor.signal(self.leverage)


class Tensor:
    """What was seen of a tensor, with the layers that read it and the cap of a ReLU6 before it."""

    def __init__(self, seen: Seen, readers: Sequence[Reader], cap: float | None) -> None:
        self.seen, self.readers, self._cap = seen, readers, cap
        self.variances = seen.sample.var(axis=0)

    def signal(self, leverage: np.ndarray) -> float:
        """By medians, so that a few huge rows do not hide the harm to the others."""
        rows = self._deviations @ leverage
        typical = max(np.median(rows), rows.mean() / 100)
        return float(max(typical, 1e-6 * (np.square(self.seen.mean) @ leverage), _TINY))

    def part(self, half: int) -> Seen:
        return self.seen.halves[half % len(self.seen.halves)]

    def grid(self, levels: np.ndarray, cover: float, seen: Seen) -> Grid:
        factors = factors_of(levels)
        sides = np.array([(-seen.low / factors).max(), (seen.high / factors).max()])
        below, above = np.minimum(max(cover, 1) * sides, cover * sides.max())
        # A coarse unit tells nothing of any one sample.
        unit = float(factors_of(_levels(np.array(max(below + above, _TINY)), 4) / 4)) / TOP
        if self._cap:  # The greatest byte then does the work of the cap.
            unit = min(unit, self._cap / TOP / float(factors.max()))
        return Grid(unit, levels, int(np.ceil(below / unit - 0.25)))

    def squares_by_row(self, grid: Grid) -> np.ndarray:
        peaks = np.abs(self.seen.sample / factors_of(grid.levels)).max(axis=1)
        return np.median(np.square(peaks)) * np.square(grid.steps) / 12

    @functools.cached_property
    def _deviations(self) -> np.ndarray:
        sample = self.seen.sample
        return np.square(sample - np.median(sample[:: max(len(sample) // 128, 1)], axis=0))


def squares_of(seen: Seen, grid: Grid) -> np.ndarray:
    """The mean squared error of each channel. The sample seldom has the extremes."""
    steps = grid.steps
    low, high = -grid.zero * steps, (TOP - grid.zero) * steps
    rounded = np.rint(np.clip(seen.sample, low, high) / steps) * steps
    beyond = np.maximum(np.maximum(seen.high - high, low - seen.low), 0)
    return np.square(rounded - seen.sample).mean(axis=0) + np.square(beyond) / seen.rows


def fit_grids(tensors: Mapping[Site, Tensor], is_free: bool) -> dict[Site, Grid]:
    """Grids with the same levels. Those cost nothing if a kernel that `is_free` writes them."""
    every = list(tensors.values())
    readers = [reader for tensor in every for reader in tensor.readers]
    halves = [_candidates([t.part(half) for t in every], readers) for half in (0, 1)]

    @functools.cache
    def error(tensor: Tensor, floor: int, cover: float) -> float:
        errors = []
        for half, candidates in enumerate(halves):
            grid = tensor.grid(candidates[floor], cover, tensor.part(half))
            squares = squares_of(tensor.part(half + 1), grid)
            # A tensor that is only added is read later, as a part of the sum.
            errors += [r.error(tensor, grid.levels, squares) for r in tensor.readers or readers[:1]]
        return float(np.mean(errors))

    totals = [np.mean([error(t, floor, 1) for t in every]) for floor in range(len(halves[0]))]
    floor = int(np.argmin(totals))
    if not is_free and totals[0] < max(_WORTH_A_PASS[0], _WORTH_A_PASS[1] * totals[floor]):
        floor = 0
    levels = _candidates([tensor.seen for tensor in every], readers)[floor]
    return {
        site: t.grid(levels, min(_COVERS, key=functools.partial(error, t, floor)), t.seen)
        for site, t in tensors.items()
    }


def row_grid(levels: np.ndarray, is_signed: bool) -> Grid:
    """For rows that were divided by their largest magnitude."""
    return Grid(1 / 127, levels, 128) if is_signed else Grid(1 / TOP, levels, 0)


def _candidates(tensors: Sequence[Seen], readers: Sequence[Reader]) -> list[np.ndarray]:
    """Levels for each floor, after those that give all channels the same step."""
    each = [np.maximum(seen.high, -seen.low) for seen in tensors]
    ranges = np.max([one / max(one.mean(), _TINY) for one in each], axis=0)
    ranges = np.maximum(ranges / max(ranges.max(), _TINY), 1e-6)
    heard = [loudness for reader in readers if (loudness := reader.loudness) is not None]
    quiet = (
        np.maximum(np.mean(heard, axis=0), _TINY) ** -0.5 if heard else np.full_like(ranges, 0.5)
    )
    live = ranges > 1e-6
    typical = np.median(ranges[live] / quiet[live]) if live.any() else 1
    floors = [floor * typical * (quiet if heard else quiet / 4) for floor in _FLOORS]
    return [_levels(np.minimum(np.maximum(ranges, floor), 1)) for floor in (1, *floors)]


def _levels(factors: np.ndarray, finer: int = 1) -> np.ndarray:
    return np.ceil(np.log2(factors) * LEVELS_AN_OCTAVE * finer).astype(int)

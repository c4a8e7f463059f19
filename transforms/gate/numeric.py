"""Measures of how far floats have moved. Each takes the batches of one output through `add`."""

from collections.abc import Iterator

import numpy as np

from export_pipeline.transforms.gate.measures import Array, Finding, count, widened
from export_pipeline.transforms.gate.profile import Profile

_MASK_TOLERANCE = 2.0**-7  # One step of bfloat16: a mask may be rounded, but no more.
_WORST_OVER_TYPICAL = 5
_CONSTANT = 2.0**-12
"""A column whose spread is under this share of its size counts as constant."""
_NEGLIGIBLE = 1e-5
_ROWS_FOR_A_SIZE, _ROWS_FOR_A_SPREAD = 4, 16
_LEAST_CHANCE = 0.02
"""A probability is judged against at least this much: nobody sees 1e-9 double."""
_OF_ONE_SIGN = 0.95


class Difference:
    """max|result - source| / max|source|, and the faults that no limit excuses."""

    def __init__(self, profile: Profile, limit: float) -> None:
        self._profile, self._mask_tolerance = profile, min(limit, _MASK_TOLERANCE)
        self._worst: float | None = None
        self.new_non_finite = self._lost_non_finite = self._changed_masks = 0

    def add(self, source: Array, result: Array) -> None:
        source, result = widened(source).reshape(-1), widened(result).reshape(-1)
        finite, result_finite = np.isfinite(source), np.isfinite(result)
        if not (both := finite & result_finite).all():
            same = (source == result) | (np.isnan(source) & np.isnan(result))
            self.new_non_finite += count(~result_finite & ~same)
            self._lost_non_finite += count(~finite & result_finite)
            source, result = source[both], result[both]
        if not source.size:
            return
        gaps = np.minimum(np.abs(result - source), np.finfo(source.dtype).max)
        if (masked := self._profile.masks_in(source)).any():
            allowed = self._mask_tolerance * np.abs(source[masked])
            self._changed_masks += count(gaps[masked] > allowed)
            gaps = gaps[~masked]
        self._worst = max(self._worst or 0.0, float(gaps.max(initial=0)))

    @property
    def error(self) -> float | None:
        """None where there is no value to compare. Against all zeros, any gap is unbounded."""
        if self._worst is None:
            return None
        return min(self._worst / max(self._profile.peak, 1e-30), 1e30)

    def faults(self) -> Iterator[str]:
        for places, fault in (
            (self.new_non_finite, "has a NaN or infinity that the source does not give"),
            (self._lost_non_finite, "is finite where the source gives a NaN or infinity"),
            (self._changed_masks, "does not have the source's mask value"),
        ):
            if places:
                yield f"{fault}, in {places} of {self._profile.size} places; no limit allows that."


class Spreads:
    """For each column of a sample, its middle and the scale against which errors in it count."""

    def __init__(self, sample: Array, peak: float, are_real_rows: bool) -> None:
        sample = sample.astype(np.float64)
        known = (~np.isnan(sample)).sum(axis=0)
        self.centres = _ranked(sample, (known - 1) // 2)
        # Of the values that differ from the middle, so that a column that is mostly zero has one.
        distances = np.abs(sample - self.centres)
        differing = (distances > 0).sum(axis=0)
        spreads = _ranked(distances, known - 1 - differing // 5) / 1.28  # A normal's deviation.
        is_known = (spreads > 0) & (differing >= min(8, len(sample) / 3))
        # A column may lie around zero by chance, while its like lie far from it and round so.
        sizes = np.abs(self.centres)
        usual = (
            float(np.median((sizes / np.where(is_known, spreads, 1))[is_known]))
            if is_known.any()
            else 0
        )
        sizes = np.maximum(sizes, spreads * max(usual, 1))
        varies = is_known & (spreads > _CONSTANT * sizes)
        is_judged_by_spread = varies & are_real_rows & (known >= _ROWS_FOR_A_SPREAD)
        # Rounding grows with a value's size, so a size far above the spread buys some room.
        scales = np.where(is_judged_by_spread, np.clip(sizes / 4, spreads, 4 * spreads), sizes)
        says_little = (
            (~is_known & ((self.centres == 0) | (not is_known.any())))
            | (sizes < _negligible(peak))
            | (known < _ROWS_FOR_A_SIZE)
        )
        others = scales[~says_little] if not says_little.all() else scales[scales > 0]
        common = np.median(others) if others.size else peak
        self.is_borrowed = says_little & (scales < common)
        """Which columns have the scale of the others, for want of their own."""
        self.scales = np.where(self.is_borrowed, common, scales)

    def as_chances(self) -> "Spreads":
        least = np.maximum(np.minimum(self.centres, 1 - self.centres), _LEAST_CHANCE)
        self.scales = np.maximum(self.scales, least)
        return self


class ColumnErrors:
    """The mean and the worst error in each column, as a share of that column's spread.

    A value far from the middle, or in a row of such values, has that much more room.
    """

    def __init__(self, profile: Profile, spreads: Spreads, limit: float, has_worst: bool) -> None:
        self._profile, self._limit, self._has_worst = profile, limit, has_worst
        dtype = np.result_type(profile.sample.dtype, np.float32)
        self._centres = spreads.centres.astype(dtype)
        self._scales = np.maximum(spreads.scales, np.finfo(dtype).tiny).astype(dtype)
        self._sums, self._counts, self._worst = np.zeros((3, len(self._scales)))

    def add(self, source: Array, result: Array) -> None:
        source, result = (widened(a).reshape(-1, len(self._scales)) for a in (source, result))
        source = self._profile.ordinary(source)
        errors = np.abs(result - source) / self._scales
        distances = np.abs(source - self._centres) / self._scales
        if (odd := ~np.isfinite(errors + distances)).any():
            errors[odd] = distances[odd] = 0
        errors /= np.maximum(distances, np.maximum(distances.mean(axis=1, keepdims=True), 1))
        self._sums += errors.sum(axis=0, dtype=np.float64)
        self._counts += len(errors) - odd.sum(axis=0)
        self._worst = np.maximum(self._worst, errors.max(axis=0))

    def findings(self) -> Iterator[Finding]:
        yield self._finding("typical", self._sums / np.maximum(self._counts, 1), self._limit)
        if self._has_worst:
            yield self._finding("worst", self._worst, _WORST_OVER_TYPICAL * self._limit)

    def _finding(self, which: str, errors: Array, limit: float) -> Finding:
        column, over = int(errors.argmax()), count(errors > limit)
        text = f"has a {which} error of {errors[column]:.3g} times its spread"
        if len(errors) > 1:
            text += f" in column {column}" + f" (one of {over} such columns)" * (over > 1)
        return Finding(f"{which}_error", float(errors[column]), limit, "max_error", text)


class SmallColumns:
    """The worst error in columns with too few values for a spread, as a share of their largest.

    Most are barely active units, which round as their neighbours do. One that is far too small for
    that is a quantity of its own.
    """

    def __init__(self, profile: Profile, spreads: Spreads, limit: float) -> None:
        self._profile, self._limit = profile, _WORST_OVER_TYPICAL * limit
        self._width, self._columns = len(spreads.scales), np.flatnonzero(spreads.is_borrowed)
        self._scales, self._least = spreads.scales[self._columns], _negligible(profile.peak)
        self._peaks, self._worst, self._active = np.zeros((3, len(self._columns)))

    def add(self, source: Array, result: Array) -> None:
        source, result = (self._profile.table(a)[:, self._columns] for a in (source, result))
        source = self._profile.ordinary(source)
        sizes, gaps = (np.nan_to_num(np.abs(a)) for a in (source, result - source))
        self._peaks = np.maximum(self._peaks, sizes.max(axis=0))
        self._worst = np.maximum(self._worst, gaps.max(axis=0))
        self._active += (sizes > self._least).sum(axis=0)

    def findings(self) -> Iterator[Finding]:
        # A unit's value is under a share s of the scale at most about 10 s of the time.
        by_chance = self._width * np.minimum(10 * self._peaks / self._scales, 1) ** self._active
        if (is_own := by_chance < 0.01).any():
            errors = is_own * self._worst / np.maximum(self._peaks, self._least)
            error, column = float(errors.max()), self._columns[errors.argmax()]
            text = f"has an error of {error:.3g} times the largest value in column {column}"
            yield Finding("small_column_error", error, self._limit, "max_error", text)


class Amounts:
    """In columns of one sign, the share of rows that are far off their own size.

    A price that doubles in most rows is damage, however many large ones widen the spread.
    """

    def __init__(self, profile: Profile, spreads: Spreads, limit: float) -> None:
        self._profile, self._far = profile, _WORST_OVER_TYPICAL * limit
        self._unseen = _LEAST_CHANCE * np.minimum(spreads.scales, 1)
        self._rows, self._positive, self._negative, self._off = np.zeros((4, len(self._unseen)))

    def add(self, source: Array, result: Array) -> None:
        source, result = map(self._profile.table, (source, result))
        source = self._profile.ordinary(source)
        allowed = np.maximum(self._far * np.abs(source), self._unseen)
        self._rows += (~np.isnan(source)).sum(axis=0)
        self._positive += (source > 0).sum(axis=0)
        self._negative += (source < 0).sum(axis=0)
        self._off += (np.abs(result - source) > allowed).sum(axis=0)

    def findings(self) -> Iterator[Finding]:
        is_amount = np.minimum(self._positive, self._negative) <= (1 - _OF_ONE_SIGN) * self._rows
        # In fewer rows, some column keeps its sign and lies near zero by chance.
        is_amount &= self._rows >= _ROWS_FOR_A_SIZE + 2 * np.log2(len(self._rows))
        if is_amount.any():
            shares = is_amount * self._off / np.maximum(self._rows, 1)
            text = f"is over {self._far:.0%} off in a share of {shares.max():.3g} of the rows"
            text += f" in column {shares.argmax()}" * (len(shares) > 1)
            yield Finding("rows_far_off", float(shares.max()), 0.5, "max_error", text)


class Cosines:
    """How far each vector along the last axis has turned, and how much its length has changed."""

    def __init__(self, profile: Profile, limit: float) -> None:
        self._profile, self._limit = profile, limit
        self._rows, self._sum, self._least, self._stretch = 0, 0.0, 1.0, 0.0

    def add(self, source: Array, result: Array) -> None:
        width = source.shape[-1] if source.ndim else 1
        source, result = (a.reshape(-1, width).astype(np.float64) for a in (source, result))
        lengths, new_lengths = (np.linalg.norm(side, axis=1) for side in (source, result))
        kept = np.isfinite(lengths + new_lengths) & (lengths > _NEGLIGIBLE * self._profile.peak)
        products = np.einsum("ij,ij->i", source, result)[kept]
        lengths, new_lengths = lengths[kept], new_lengths[kept]
        cosines = np.minimum(products / lengths / np.maximum(new_lengths, 1e-300), 1)
        self._rows += len(cosines)
        self._sum += float(cosines.sum())
        self._least = min(self._least, float(cosines.min(initial=1)))
        self._stretch += float(np.abs(new_lengths / lengths - 1).sum())

    def findings(self) -> Iterator[Finding]:
        if not self._rows:
            return
        # An error of a share e of the length costs about e**2 / 2 of the cosine.
        for which, cosine, lost in (
            ("typical", self._sum / self._rows, self._limit**2),
            ("worst", self._least, 10 * self._limit**2),
        ):
            text = f"has a {which} cosine of {cosine:.5g} with the source's vectors"
            yield Finding(f"{which}_cosine", cosine, 1 - lost, "max_error", text, is_share=True)
        stretch = self._stretch / self._rows
        text = f"has a typical error of {stretch:.3g} in the length of its vectors"
        yield Finding("length_error", stretch, self._limit, "max_error", text)


def _negligible(peak: float) -> float:
    return _NEGLIGIBLE * min(peak, 1)


def _ranked(table: Array, ranks: Array) -> Array:
    """Of each column, the value at this rank, from the least; 0 if it holds only NaN."""
    ordered = np.sort(table, axis=0)
    found: Array = np.nan_to_num(ordered[np.maximum(ranks, 0), np.arange(table.shape[1])])
    return found

"""What the source's values of one output are like, in memory that does not grow with the rows."""

import functools
import math

import numpy as np

from export_pipeline.transforms.gate.measures import Array, count, is_float, widened

_MASK_BELOW, _MASK_ABOVE = -9e3, 1e8  # BERT's mask is -10000, plus the score that it hides.
_MASK_GAP = 100
_MASK_LEVELS = 4
_MOST_COLUMNS = 1 << 18
_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 20, (16, 4096)


class Profile:
    """Takes each batch through `add`, and then each again through `pick`."""

    def __init__(self, first: Array) -> None:
        self.dtype, self.rank = first.dtype, first.ndim
        self.is_float = is_float(first)
        self.is_real = self.is_float and first.dtype.kind != "c"
        self.size = self.rows = self.usable_rows = 0
        """Rows lie along the first axis. One is usable if it holds a value that is finite."""
        self.are_fractions = self.sum_to_one = self.have_unit_length = self.is_real
        self.are_whole = self.are_log_chances = self.is_real
        self.are_flags = first.dtype.kind in "biu" or self.is_real
        self.are_distinct = first.dtype.kind != "c"
        """Whether the values along the last axis differ from each other, padding aside."""
        self.is_one_per_row = True
        """Whether each row of the inputs has one value."""
        self.varies = False
        """Whether any two rows differ."""
        self._first_row: Array | None = None
        self._widths: set[int] = set()
        self._table_widths: set[int] = set()
        self._ordinary_peak: float | None = None
        self._huge: dict[int, tuple[float, float]] = {}
        """By power of two, the least and the largest size among values that may be masks."""
        self._picked: list[Array] = []
        self._seen = 0

    def add(self, values: Array, input_rows: int) -> None:
        if not values.size:
            return
        self.size += values.size
        self.is_one_per_row = self.is_one_per_row and values.size == input_rows
        self._widths.add(values.shape[-1] if values.ndim > 1 else 1)
        sides = values.shape[1:] or (1,)
        self._table_widths.add(max(sides) if max(sides) == math.prod(sides) else sides[-1])
        finite = np.isfinite(values) if is_float(values) else np.ones(values.shape, bool)
        usable = np.asarray(finite.reshape(len(values) if values.ndim else 1, -1).any(axis=1))
        self.rows, self.usable_rows = self.rows + len(usable), self.usable_rows + count(usable)
        if not self.varies:
            rows = values.reshape(len(usable), -1)
            first = self._first_row = rows[0].copy() if self._first_row is None else self._first_row
            self.varies = rows.shape[1] != len(first) or bool((rows != first).any())
        lines = np.atleast_1d(values)
        lines = lines.reshape(-1, lines.shape[-1])
        if is_float(values):
            lines, values = widened(lines), widened(values)
            values = values.reshape(-1) if finite.all() else values[finite]
            self._note_sizes(values)
        if self.is_real and values.size:
            self._note_floats(values, lines)
        self.are_flags = self.are_flags and bool(((values == 0) | (values == 1)).all())
        if self.are_distinct and (self.are_whole or not is_float(values)):
            ordered = np.sort(lines[:8], axis=1)
            self.are_distinct = 2 * count(ordered[:, 1:] == ordered[:, :-1]) < ordered[:, 1:].size

    def pick(self, values: Array) -> None:
        if self.is_real and values.size:
            rows, start = self.table(values), self._seen
            self._seen += len(rows)
            first, end = np.searchsorted(self._chosen, [start, self._seen])
            if first < end:
                self._picked.append(self.ordinary(rows[self._chosen[first:end] - start]))

    @property
    def columns(self) -> int:
        """The length of the last axis; 1 where it varies, or where the output is a plain list."""
        return _fixed(self._widths)

    @property
    def is_one_column(self) -> bool:
        return self._widths <= {1}

    @functools.cached_property
    def sample(self) -> Array:
        """Rows of `table`, drawn at random, with NaN for masks and infinities."""
        rows = np.concatenate(self._picked or [np.empty((0, self._table_width))])
        self._picked.clear()
        return rows[~np.isnan(rows).all(axis=1)]

    @functools.cached_property
    def mask_size(self) -> float:
        """From what size on values are masks such as -1e9: huge, far from the rest, on few levels.

        An output that is simply large, such as a price, has no such gap and keeps its scale.
        """
        levels = [sizes for _, sizes in sorted(self._huge.items())]
        below = self._ordinary_peak
        for position, (least, largest) in enumerate(levels):
            is_apart = below is not None and least / _MASK_GAP >= below
            if is_apart and len(levels) - position <= _MASK_LEVELS:
                return least
            below = max(largest, self._ordinary_peak or 0)
        return math.inf

    @functools.cached_property
    def peak(self) -> float:
        """max|source|, masks aside."""
        large = (largest for _, largest in self._huge.values() if largest < self.mask_size)
        return max([self._ordinary_peak or 0.0, *large])

    def table(self, values: Array) -> Array:
        """A batch as [rows, columns]. One of the shape [N, C, 1] has C columns here."""
        return widened(values).reshape(-1, self._table_width)

    def masks_in(self, values: Array) -> Array:
        if self.mask_size == math.inf:
            return np.zeros(values.shape, bool)
        return _are_huge(values) & (np.abs(values) >= self.mask_size) & np.isfinite(values)

    def ordinary(self, values: Array) -> Array:
        """With NaN in place of masks and infinities."""
        odd = self.masks_in(values) | np.isinf(values)
        return np.where(odd, np.nan, values) if odd.any() else values

    @property
    def _table_width(self) -> int:
        return _fixed(self._table_widths) if self.is_one_column else self.columns

    @functools.cached_property
    def _chosen(self) -> Array:
        rows, (fewest, most) = self.size // self._table_width, _SAMPLE_ROWS
        wanted = min(max(_SAMPLE_VALUES // self._table_width, fewest), most, rows)
        return np.sort(np.random.default_rng(0).choice(rows, wanted, replace=False))

    def _note_sizes(self, values: Array) -> None:
        sizes = np.abs(values)
        if self.is_real and sizes.max(initial=0) >= -_MASK_BELOW:
            huge = _are_huge(values)
            sizes, large = sizes[~huge], sizes[huge]
            powers = np.round(np.log2(large))
            for power in np.unique(powers):
                found = large[powers == power]
                least, largest = self._huge.get(int(power), (math.inf, 0.0))
                self._huge[int(power)] = (
                    min(least, float(found.min())),
                    max(largest, float(found.max())),
                )
        if sizes.size:
            self._ordinary_peak = max(self._ordinary_peak or 0.0, float(sizes.max()))

    def _note_floats(self, finite: Array, lines: Array) -> None:
        def are_one(totals: Array) -> bool:
            """A row of zeros is padding, and one with a NaN says nothing."""
            return not ((np.abs(totals - 1) > 0.02) & (totals != 0)).any()

        self.are_whole = self.are_whole and bool((finite == np.round(finite)).all())
        self.are_fractions = self.are_fractions and bool(0 <= finite.min() <= finite.max() <= 1)
        self.sum_to_one = self.sum_to_one and self.are_fractions and are_one(lines.sum(axis=1))
        self.are_log_chances = (
            self.are_log_chances and bool(finite.max() <= 0) and are_one(np.exp(lines).sum(axis=1))
        )
        with np.errstate(over="ignore"):
            self.have_unit_length = self.have_unit_length and are_one(np.linalg.norm(lines, axis=1))


def _fixed(widths: set[int]) -> int:
    width = next(iter(widths)) if len(widths) == 1 else 1
    return width if width <= _MOST_COLUMNS else 1


def _are_huge(values: Array) -> Array:
    huge: Array = (values <= _MASK_BELOW) | (values >= _MASK_ABOVE)
    return huge

"""The type and shape of each column of the data, found by reading all of it."""

import collections
import decimal
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.numbers import Notation, is_missing_number
from export_pipeline.transforms.samples.specs import BadValue
from export_pipeline.transforms.samples.table import Table, find_column
from export_pipeline.transforms.text import suggestion

DTYPES: dict[str, np.dtype[Any]] = {
    "int64": np.dtype(np.int64),
    "float32": np.dtype(np.float32),
    "string": np.dtype(object),
}
Kind = Literal["whole", "fraction", "text", "missing", "word for missing"]
_GAPS: tuple[Kind, ...] = ("missing", "word for missing")


@dataclass(frozen=True)
class Column:
    """A raw feature."""

    type: str
    shape: tuple[int, ...] | None
    """Of one row. None for a list of any length."""
    ragged: bool = False
    doubt: str | None = None
    """Where and why the type is a guess, in a column of both numbers and text, or of long ids."""
    mostly_numbers: bool = False
    """Whether it is taken for numbers despite its `doubt`, so that using it is an error."""

    @property
    def least_size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)


def infer_columns(
    tables: Iterable[Table], stated: Mapping[str, str], live: Mapping[str, str] | None = None
) -> dict[str, Column]:
    """Whole numbers are int64, other numbers float32 and the rest text, unless `stated`.

    The `live` types, which clients send today, stand where the data fits them.
    """
    surveys: dict[str, _Survey] = {}
    rows = 0
    for table in tables:
        by_column: dict[str, _Survey] = {}
        earlier = list(surveys)
        for row in table.good_rows(table.columns):
            rows += 1
            for column, value in row.values.items():
                if column not in by_column:
                    name = find_column(column, earlier) or column
                    by_column[column] = surveys.setdefault(name, _Survey())
                by_column[column].add(value, table, column, row.line)
    columns = {name: survey.column(name, rows) for name, survey in surveys.items()}
    for name, live_type in (live or {}).items():
        if (found := find_column(name, columns)) is not None:
            columns[found] = surveys[found].like_live(found, columns[found], live_type, rows)
    for name, stated_type in stated.items() if columns else ():
        if (found := find_column(name, columns)) is None:
            raise ExportError(
                f"`schema` names {name!r}, which is no column. {suggestion(name, columns)}"
            )
        columns[found] = Column(stated_type, columns[found].shape)
    return columns


@dataclass
class _Survey:
    """What one column has held so far, in constant memory."""

    counts: collections.Counter[Kind] = field(default_factory=collections.Counter)
    first: dict[Kind, tuple[str, Any]] = field(default_factory=dict)
    shapes: set[tuple[int, ...] | None] = field(default_factory=set)
    rows: int = 0
    has_fractions: bool = False
    """Whether any number is not whole in value. pandas writes ids as 12.0 once one is missing."""
    rounded: tuple[str, Any] | None = None
    """The place and value of the first whole number that float32 would change."""

    def add(self, value: Any, table: Table, column: str, line: int) -> None:
        self.rows += 1
        elements, shape = (
            _flattened(value) if isinstance(value, list | np.ndarray) else ([value], ())
        )
        for element in elements:
            kind, number = _classified(element, table.notations.get(column))
            if number is not None and not self.has_fractions:
                self.has_fractions = not math.isfinite(number) or number != int(number)
                if not self.has_fractions and not self.rounded and _float32_changes(int(number)):
                    self.rounded = (table.place(line), number)
            self.counts[kind] += 1
            if kind not in self.first:
                self.first[kind] = (table.place(line), element)
        if len(self.shapes) < 2 and value is not None:
            self.shapes.add(shape)

    def like_live(self, name: str, inferred: Column, live: str, rows: int) -> Column:
        """`inferred`, with the `live` type if that loses nothing."""
        counts = self.counts
        if live == "string":
            # A number that was not read from text has no one spelling, unless it is whole.
            fits = not counts["fraction"] or isinstance(self.first["fraction"][1], str)
        else:
            is_exact = not self.has_fractions if live == "int64" else not self.rounded
            fits = not counts["text"] and is_exact
        if live == inferred.type or not fits:
            return inferred
        if live == "int64" and inferred.shape is not None and self._has_gaps(rows):
            gaps = (self.first[kind][0] for kind in _GAPS if kind in self.first)
            doubt = (
                f"{next(gaps, 'In some rows')}: the feature {name!r} is missing, and the live "
                "version takes it as int64, which has no NaN. Fill the gaps, or change what "
                f"clients send with `schema: {{{name}: float32}}` and `compatible: false`."
            )
            return Column(live, inferred.shape, doubt=doubt, mostly_numbers=True)
        doubt = f"The feature {name!r} is {live}, as in the live version. `schema` can change that."
        return Column(live, inferred.shape, doubt=doubt)

    def _has_gaps(self, rows: int) -> bool:
        return any(self.counts[kind] for kind in _GAPS) or self.rows < rows

    def column(self, name: str, rows: int) -> Column:
        counts, has_gaps = self.counts, self._has_gaps(rows)
        shape = next(iter(self.shapes), ()) if len(self.shapes) < 2 else None
        if shape and (has_gaps or 0 in shape) and len(shape) == 1:
            shape = None
        # Only a float can be missing, as NaN. A list is missing by being empty.
        whole = not counts["fraction"] and counts["whole"] and (shape is None or not has_gaps)
        numeric = Column("int64" if whole else "float32", shape)
        numbers = counts["whole"] + counts["fraction"]
        if not numbers and (counts["text"] or counts["word for missing"]):
            return Column("string", shape)
        if not counts["text"]:
            if whole or self.has_fractions or not self.rounded:
                return numeric
            place, number = self.rounded
            if not has_gaps and not isinstance(number, int):
                return numeric
            doubt = (
                f"{place}: the feature {name!r} would lose digits of {number}: only float32 holds "
                f"{'its missing values' if has_gaps else 'all its numbers'}. Mend the data, or "
                f"choose `schema: {{{name}: string}}` for ids or `{{{name}: float32}}` for amounts."
            )
            return replace(numeric, doubt=doubt, mostly_numbers=True)
        place, example = self.first["text"]
        doubt = (
            f"{place}: the feature {name!r} has mixed types: {str(example)[:60]!r} is text, and "
            f"{numbers:,} of its {numbers + counts['text']:,} values are numbers. Mend the data, "
            f"or say that it is text with `schema: {{{name}: string}}`."
        )
        if numbers >= counts["text"]:
            return replace(numeric, doubt=doubt, mostly_numbers=True)
        return Column("string", shape, doubt=doubt)


def _flattened(value: Any) -> tuple[list[Any], tuple[int, ...]]:
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return list(value.flat[:1]), value.shape
    array = np.array(value, object)
    return list(array.flat), array.shape


def _float32_changes(whole: int) -> bool:
    """float32 holds 24 binary digits, and any number of zeros after them."""
    return len(f"{abs(whole):b}".rstrip("0")) > 24


def _classified(value: Any, notation: Notation | None) -> tuple[Kind, Any]:
    """The kind of a value, and the number that it stands for, if any."""
    if isinstance(value, str) and notation:
        if is_missing_number(value):
            return "word for missing" if value else "missing", None
        try:
            value = number if (number := notation.number(value.strip())) is not None else value
        except BadValue:
            return "fraction", None  # Reading the value will say why it is unclear.
    if isinstance(value, int | np.integer | np.bool_):
        is_int64 = -(2**63) <= int(value) < 2**63
        return "whole" if is_int64 else "fraction", int(value) if abs(int(value)) < 1e38 else None
    if isinstance(value, float | np.floating | decimal.Decimal):
        return ("missing", None) if math.isnan(value) else ("fraction", value)
    return "missing" if value is None else "text", None

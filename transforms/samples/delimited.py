"""CSV and its relatives, as spreadsheets and people write them."""

import collections
import contextlib
import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.numbers import Notation, is_missing_number, looks_numeric
from export_pipeline.transforms.samples.specs import BadValue
from export_pipeline.transforms.samples.table import (
    MAX_ROW_BYTES,
    PEEKED_ROWS,
    Row,
    Table,
    folded,
    numbered_lines,
)

# In a tie the rarer sign wins, since commas also turn up inside numbers and sentences.
_DELIMITERS = "\t;|,"
_MOST_LINES_IN_A_ROW = 10_000
_PEEKED_CHARACTERS = 1 << 20
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_INDEX_COLUMN = re.compile(r"|Unnamed: \d+")

Line = tuple[int, str]
Record = tuple[int, list[str] | None]
"""A line number, and the cells that start there; None if a quote never closes."""

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


class DelimitedTable(Table):
    """Finds the delimiter, the header and the decimal mark. `wanted` names help with the header."""

    unit = "line"

    def __init__(self, path: Path, wanted: Sequence[str] = ()) -> None:
        super().__init__(path)
        start = _first_lines(path)
        if any("\0" in text for _, text in start):
            raise ExportError(f"{path} holds NUL bytes, so it is not CSV text. Check its suffix.")
        self._layout = layout = _find_layout(start, {folded(name) for name in wanted})
        self._named = {
            index: name
            for index, name in enumerate(layout.header)
            if not _INDEX_COLUMN.fullmatch(name)
        }
        self.columns = list(self._named.values())
        for name, count in collections.Counter(self.columns).items():
            if count > 1:
                raise ExportError(f"{path} has {count} columns called {name!r}. Rename them.")
        cells = (cell for _, cells in self._records(start) for cell in cells or ())
        self.notation = Notation.seen_in(cells, layout.delimiter)

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        header = self._layout.header
        picked = [(index, name) for index, name in self._named.items() if name in columns]
        least = max(self._named, default=-1) + 1
        for line, cells in self._without_total():
            if cells is None:
                yield Row(line, {}, "a quote opens here and never closes")
            elif len(cells) < least or any(cells[len(header) :]):
                hint = "Quote cells that hold" if len(cells) > least else "Separate cells with"
                counts = f"the header has {len(header)} cells, and this line {len(cells)}"
                yield Row(line, {}, f"{counts}. {hint} {self._layout.delimiter!r}")
            else:
                yield Row(line, {name: cells[index] for index, name in picked})

    def _without_total(self) -> Iterator[Record]:
        """The records, less a last one that a spreadsheet added up from the others."""
        records = self._records(numbered_lines(self.path))
        last = next(records, None)
        for record in records:
            assert last
            yield last
            last = record
        if last and not self._is_total(*last):
            yield last

    def _is_total(self, line: int, cells: list[str] | None) -> bool:
        if not cells or not any(map(_TOTAL.fullmatch, cells)):
            return False
        sums = [0.0] * len(cells)
        for earlier_line, earlier in self._records(numbered_lines(self.path)):
            for index, cell in enumerate(
                (earlier or [])[: len(sums)] if earlier_line < line else ()
            ):
                sums[index] += self._number(cell)
        pairs = zip(sums, map(self._number, cells), strict=True)
        return any(stated and math.isclose(added, stated, rel_tol=1e-6) for added, stated in pairs)

    def _number(self, cell: str) -> float:
        with contextlib.suppress(BadValue):
            return (self.notation or Notation()).number(cell) or 0
        return 0

    def _records(self, lines: Iterable[Line]) -> Iterator[Record]:
        layout = self._layout
        body = itertools.dropwhile(lambda line: line[0] < layout.first_line, lines)
        for line, cells in _records(body, layout.delimiter, len(layout.header)):
            # Joined files repeat their header.
            if not (layout.has_header and cells == layout.header and len(cells) > 1):
                yield line, cells


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str]
    first_line: int
    has_header: bool
    score: tuple[int, ...]


def _first_lines(path: Path) -> list[Line]:
    lines: list[Line] = []
    characters = 0
    for line in numbered_lines(path):
        if line[1].strip() or lines:
            lines.append(line)
            characters += len(line[1])
        if len(lines) >= 5 * PEEKED_ROWS or (characters > _PEEKED_CHARACTERS and len(lines) > 20):
            break
    return lines


def _find_layout(lines: list[Line], wanted: set[str]) -> _Layout:
    delimiters = _DELIMITERS
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0][1], re.IGNORECASE)):
        delimiters, lines = stated[1], lines[1:]
    elif lines and all(looks_numeric(word) for _, text in lines for word in text.split()):
        delimiters += " "
    layouts = [_layout_with(delimiter, lines[:PEEKED_ROWS], wanted) for delimiter in delimiters]
    return max(layouts, key=lambda layout: layout.score)


def _layout_with(delimiter: str, lines: list[Line], wanted: set[str]) -> _Layout:
    records = [(line, cells) for line, cells in _records(lines, delimiter, None) if cells]
    if not records:
        return _Layout(delimiter, [], 1, False, ())
    hits = [len(wanted & {folded(cell.lstrip("#")) for cell in cells}) for _, cells in records[:30]]
    at = _best_header(hits, records) if any(hits) else _likely_header(records)
    line, header = records[at]
    regular = sum(_width(cells) <= len(header) <= len(cells) for _, cells in records[at:])
    # A line of one cell is a header only if no delimiter makes sense of most of the file.
    score = (max(hits), len(header) > 1 and 2 * regular > len(records) - at, regular)
    if not any(hits) and not _is_header(header, records[at + 1 :]):
        return _Layout(delimiter, [str(n) for n in range(_width(header))], line, False, score)
    header = [header[0].removeprefix("# "), *header[1:]]
    return _Layout(delimiter, header, line + 1 + "".join(header).count("\n"), True, score)


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that a spreadsheet pads a line with."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _best_header(hits: list[int], records: list[tuple[int, list[str]]]) -> int:
    """The first line with the most wanted names, unless it is only a title that is one of them."""
    likely = _likely_header(records)
    return likely if hits[likely : likely + 1] == [max(hits)] else hits.index(max(hits))


def _likely_header(records: list[tuple[int, list[str]]]) -> int:
    """The first line that is about as full as the table: titles and notes above it are not."""
    usual = collections.Counter(_width(cells) for _, cells in records).most_common(1)[0][0]
    full = [
        index
        for index, (_, cells) in enumerate(records)
        if _width(cells) >= usual and 2 * sum(map(bool, cells)) >= usual
    ] or [0]
    first, second = full[0], full[min(1, len(full) - 1)]
    # A title as wide as the table has a gap or a number, and is followed by the only line of words.
    set_apart = records[second][0] > records[second - 1][0] + 1
    has_numbers = [any(map(looks_numeric, cells)) for _, cells in records]
    words = not has_numbers[second] and not any(map(is_missing_number, records[second][1]))
    below = has_numbers[second + 1 :]
    is_title = words and below and all(below) and (set_apart or has_numbers[first])
    return second if is_title else first


def _is_header(cells: list[str], below: list[tuple[int, list[str]]]) -> bool:
    if not all(looks_numeric(cell) or is_missing_number(cell) for cell in cells):
        return True
    # pandas calls unnamed columns 0, 1, 2...
    named = cells[1:] if cells[0] == "" else cells
    counts_up = named == [str(n) for n in range(len(named))]
    whole = all(cell.isdigit() for _, row in below for cell in row)
    return counts_up and not whole


def _records(lines: Iterable[Line], delimiter: str, width: int | None) -> Iterator[Record]:
    """Splits lines into stripped cells and passes over blank ones. A bad quote costs one line."""
    source, again = iter(lines), collections.deque[Line]()
    while line := (again.popleft() if again else next(source, None)):
        number, text = line
        cells: list[str] | None
        if '"' in text:
            cells = _quoted(text, delimiter, width, source, again)
        else:
            cells = text.split(None if delimiter == " " else delimiter)
        if cells is not None and width == 1 and _width(cells) > 1:
            cells = [text]
        cells = cells and [cell.strip() for cell in cells]
        if cells is None or any(cells):
            yield number, cells


def _quoted(
    text: str,
    delimiter: str,
    width: int | None,
    source: Iterator[Line],
    again: collections.deque[Line],
) -> list[str] | None:
    """The cells that start in `text`. Later lines that turn out not to belong go to `again`."""
    taken: list[Line] = []

    def continued() -> Iterator[str]:
        yield text + "\n"
        while len(taken) < _MOST_LINES_IN_A_ROW:
            if not (line := again.popleft() if again else next(source, None)):
                return
            taken.append(line)
            yield line[1] + "\n"

    for strict in (True, False):
        try:
            reader = csv.reader(
                continued(), delimiter=delimiter, skipinitialspace=True, strict=strict
            )
            cells = next(reader)
        except csv.Error:
            cells = None
        # Tab-separated text is seldom quoted, and its sentences do start with quotation marks.
        swallows_rows = cells is None or (bool(taken) and "\t" in "".join(cells))
        stray = delimiter == "\t" and swallows_rows
        if cells is not None and not stray and (strict or _closes(text, taken)):
            return cells
        again.extendleft(reversed(taken))
        taken.clear()
        if stray:
            return [_unquoted(cell) for cell in text.split(delimiter)]
    return None


def _closes(text: str, taken: list[Line]) -> bool:
    """Whether a lenient reading only had to forgive text, such as a space, after a last quote."""
    return not taken and text.count('"') % 2 == 0


def _unquoted(cell: str) -> str:
    whole = re.fullmatch(r'\s*"((?:[^"]|"")*)"\s*', cell)
    return whole[1].replace('""', '"') if whole else cell

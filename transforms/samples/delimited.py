"""CSV and its relatives, as spreadsheets and people write them."""

import collections
import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.numbers import is_missing_number, looks_numeric, notations
from export_pipeline.transforms.samples.quoting import Line, Record, has_lone_quotes, split_lines
from export_pipeline.transforms.samples.specs import BadValue
from export_pipeline.transforms.samples.table import (
    PEEKED_ROWS,
    Row,
    Table,
    folded,
    numbered_lines,
)

# In a tie the rarer sign wins, since commas also turn up inside numbers and sentences.
_DELIMITERS = "\t;|,"
_PEEKED_CHARACTERS = 1 << 20
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_INDEX_COLUMN = re.compile(r"|Unnamed: \d+")


class DelimitedTable(Table):
    """Finds the delimiter, the header and the decimal marks. `wanted` names mark the header."""

    unit = "line"

    def __init__(self, path: Path, wanted: Sequence[str], encoding: str | None) -> None:
        super().__init__(path, encoding)
        start = _first_lines(numbered_lines(path, encoding))
        self._unquoted = has_lone_quotes(start)
        self._layout = layout = _find_layout(start, {folded(name) for name in wanted})
        self._named = {
            index: name
            for index, name in enumerate(layout.header)
            if not _INDEX_COLUMN.fullmatch(name)
        }
        self.columns = list(self._named.values())
        self._least = max(self._named, default=-1) + 1
        for name, count in collections.Counter(self.columns).items():
            if count > 1:
                raise ExportError(f"{path} has {count} columns called {name!r}. Rename them.")
        rows = [
            cells
            for _, cells in self._records(start)
            if isinstance(cells, list) and len(cells) >= self._least and cells != layout.header
        ]
        columns = {name: [cells[index] for cells in rows] for index, name in self._named.items()}
        self.notations = notations(columns, layout.delimiter)
        only_numbers = all(notation.only_numbers for notation in self.notations.values())
        if layout.has_header and layout.header in (["0"], ["0", "1"]) and only_numbers:
            problem = "it could be a row, or the names that pandas gives to columns"
            raise self.error(layout.first_line - 1, f"{problem}. Start with a header of words")

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        header = self._layout.header
        picked = [(index, name) for index, name in self._named.items() if name in columns]
        has_numbers = any(notation.only_numbers for notation in self.notations.values())
        records = self._records(numbered_lines(self.path, self.encoding))
        for (line, cells), following in itertools.pairwise(itertools.chain(records, [(0, "")])):
            if isinstance(cells, str):
                yield Row(line, {}, cells)
            elif len(cells) < self._least or any(cells[len(header) :]):
                hint = (
                    "Quote cells that hold" if len(cells) > len(header) else "Separate cells with"
                )
                counts = f"the header has {len(header)} cells, and this line {len(cells)}"
                yield Row(line, {}, f"{counts}. {hint} {self._layout.delimiter!r}")
            elif self._layout.has_header and cells == header and len(cells) > 1:
                # Joined files repeat their header. Only among words could it be a row.
                if not has_numbers:
                    yield Row(line, {}, "it repeats the header. Remove it, or rename a column")
            elif not following[0] and self._is_total(line, cells):
                advice = "Remove it, or if it is data, move it up"
                yield Row(line, {}, f"it looks like the total of the rows above. {advice}")
            else:
                yield Row(line, {name: cells[index] for index, name in picked})

    def _is_total(self, line: int, cells: list[str]) -> bool:
        """Whether it says so, and a column adds up to it."""
        if not any(map(_TOTAL.fullmatch, cells)):
            return False
        sums = collections.defaultdict[int, float](float)
        for earlier_line, earlier in self._records(numbered_lines(self.path, self.encoding)):
            for index in self._named if earlier_line < line and isinstance(earlier, list) else ():
                sums[index] += self._number(earlier, index)
        pairs = ((added, self._number(cells, index)) for index, added in sums.items())
        return any(stated and math.isclose(added, stated, rel_tol=1e-6) for added, stated in pairs)

    def _number(self, cells: Sequence[str], index: int) -> float:
        with contextlib.suppress(BadValue, IndexError):
            return self.notations[self._named[index]].number(cells[index]) or 0
        return 0

    def _records(self, lines: Iterable[Line]) -> Iterator[Record]:
        """With one column, a blank line is a missing cell, unless only blank ones follow."""
        layout, is_one_column = self._layout, len(self._layout.header) == 1
        body = itertools.dropwhile(lambda line: line[0] < layout.first_line, lines)
        first_blank = None
        for line, cells in split_lines(body, layout.delimiter, self._unquoted, is_one_column):
            if not cells:
                first_blank = first_blank or line
                continue
            if first_blank and is_one_column:
                yield from ((blank, [""]) for blank in range(first_blank, line))
            first_blank = None
            yield line, cells


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str]
    first_line: int
    has_header: bool
    score: tuple[int, ...]


def _first_lines(source: Iterable[Line]) -> list[Line]:
    lines: list[Line] = []
    characters = 0
    for line in source:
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
    found = [(line, cells) for line, cells in split_lines(lines, delimiter, True) if cells]
    records = [(line, cells) for line, cells in found if isinstance(cells, list) and any(cells)]
    if not records:
        return _Layout(delimiter, [], 1, False, ())
    hits = [len(wanted & {folded(cell.lstrip("#")) for cell in cells}) for _, cells in records[:30]]
    at = _best_header(hits, records) if any(hits) else _likely_header(records)
    if at and max(hits) < 2 and not _is_below_titles(at, records):
        at = 0
    line, header = records[at]
    regular = sum(_width(cells) <= len(header) <= len(cells) for _, cells in records[at:])
    # A line of one cell is a header only if no delimiter makes sense of most of the file.
    score = (max(hits), len(header) > 1 and 2 * regular > len(records) - at, regular)
    if not any(hits) and not _is_header(header, records[at + 1 :]):
        width = max(_width(cells) for _, cells in records[at:] if len(cells) == len(header))
        # With no header to mark the start, a line with gaps or numbers above this one is a row.
        first = next(
            number for number, cells in found if number == line or all(map(_is_value, cells))
        )
        return _Layout(delimiter, [str(n) for n in range(width)], first, False, score)
    header = [header[0].removeprefix("# "), *header[1:]]
    return _Layout(delimiter, header, line + 1 + "".join(header).count("\n"), True, score)


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that a spreadsheet pads a line with."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _is_below_titles(at: int, records: list[tuple[int, list[str]]]) -> bool:
    """Whether the lines above cannot be rows: they are narrower, or an empty line follows them."""
    line, header = records[at]
    is_set_apart = line > records[at - 1][0] + 1
    return is_set_apart or all(_width(cells) < _width(header) for _, cells in records[:at])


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
    # A title as wide as the table is set apart, and followed by the only line of words.
    set_apart = records[second][0] > records[second - 1][0] + 1
    below = [any(map(looks_numeric, cells)) for _, cells in records[second + 1 :]]
    words = not any(map(_is_value, records[second][1]))
    return second if set_apart and words and below and all(below) else first


def _is_value(cell: str) -> bool:
    return looks_numeric(cell) or is_missing_number(cell)


def _is_header(cells: list[str], below: list[tuple[int, list[str]]]) -> bool:
    if not all(map(_is_value, cells)):
        return True
    # pandas calls unnamed columns 0, 1, 2...
    named = cells[1:] if cells[0] == "" else cells
    counts_up = named == [str(n) for n in range(len(named))]
    whole = all(cell.isdigit() for _, row in below for cell in row)
    return counts_up and not whole

"""Lines split into cells. Python's csv module cannot say which cells were quoted."""

import collections
import re
from collections.abc import Iterable, Iterator

Line = tuple[int, str]
Record = tuple[int, list[str] | str]
"""A line number, and the cells that start there (none in a blank line) or what is wrong."""

_MOST_LINES_IN_A_ROW = 10_000
_OPEN = "a quote opens here and never closes"
_UNCLEAR = "a quote here may join several lines into a cell, or be text. Save it as .csv or .jsonl"


def has_lone_quotes(lines: Iterable[Line]) -> bool:
    """Whether a quotation mark stands inside a cell as no program that quotes would leave it."""
    return any(re.search(r'[^\t\r\n"]"[^\t\r\n"]', text) for _, text in lines)


def split_lines(
    lines: Iterable[Line], delimiter: str, lone_quotes: bool, one_column: bool = False
) -> Iterator[Record]:
    """A quoted cell is as written, and any other is stripped. A bad quote costs one line."""
    source, again = iter(lines), collections.deque[Line]()

    def next_line() -> Line | None:
        return again.popleft() if again else next(source, None)

    while line := next_line():
        taken, cells = [line], _cells(line[1], delimiter)
        while cells is None and len(taken) <= _MOST_LINES_IN_A_ROW and (more := next_line()):
            taken.append(more)
            if '"' in more[1].replace('""', ""):
                cells = _cells("".join(text for _, text in taken), delimiter)
        found: list[str] | str = _OPEN if cells is None else cells
        # Tab-separated text is seldom quoted, and its sentences do start with quotation marks.
        if delimiter == "\t" and (isinstance(found, str) or _could_be_rows(taken, len(found))):
            is_text = lone_quotes or isinstance(found, str)
            found = [_alone(cell) for cell in line[1].split("\t")] if is_text else _UNCLEAR
        if found is not cells or isinstance(found, str):
            again.extendleft(reversed(taken[1:]))
        if one_column and isinstance(found, list) and any(found[1:]):
            found = [line[1].strip()]
        yield line[0], found


def _cells(text: str, delimiter: str) -> list[str] | str | None:
    """None while a quote is open, and `_OPEN` if a later line shows that it was a stray one."""
    if '"' not in text:
        cells = [cell.strip() for cell in text.split(None if delimiter == " " else delimiter)]
        return [] if cells == [""] else cells
    end, cells = re.escape(delimiter), []
    cell = rf' *"((?:[^"]++|"")*+)(?:" *{end}|(\Z))|([^{end}]*){end}'
    for match in re.finditer(cell, text.rstrip("\r\n") + delimiter):
        quoted, unclosed, plain = match.groups()
        if unclosed is not None:
            return None
        if plain and ("\n" in plain or "\r" in plain):
            return _OPEN
        cells.append(plain.strip() if quoted is None else quoted.replace('""', '"'))
    return cells


def _could_be_rows(lines: list[Line], width: int) -> bool:
    """Whether each of the lines that a quoted cell joins is a full row by itself."""
    is_full = (text.count("\t") == width - 1 and text[0] != "\t" for _, text in lines)
    return len(lines) > 1 and width > 1 and all(is_full)


def _alone(cell: str) -> str:
    whole = re.fullmatch(r'\s*"((?:[^"]|"")*)"\s*', cell)
    return whole[1].replace('""', '"') if whole else cell.strip()

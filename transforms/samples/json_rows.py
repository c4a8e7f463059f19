"""JSON lines, and JSON documents in the forms that TensorFlow Serving and pandas use."""

import base64
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.decoding import PIECE_BYTES
from export_pipeline.transforms.samples.table import (
    MAX_ROW_BYTES,
    PEEKED_ROWS,
    UNNAMED,
    Row,
    Table,
    numbered_lines,
    text_pieces,
)

_LISTS_OF_ROWS = ("instances", "examples")


def _object(pairs: list[tuple[str, Any]]) -> Any:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(k for k in keys if keys.count(k) > 1)!r} is repeated")
    if len(found) == 1 and isinstance(found.get("b64"), str):
        return base64.urlsafe_b64decode(found["b64"] + "==")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _row(number: int, value: Any) -> Row:
    return Row(number, value if isinstance(value, dict) else {UNNAMED: value})


def _columns_of(rows: Iterator[Row]) -> list[str]:
    return list({name: 0 for row in itertools.islice(rows, PEEKED_ROWS) for name in row.values})


def _fault(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return getattr(error, "msg", str(error))


class JsonLinesTable(Table):
    """One JSON value on each line."""

    unit = "line"
    rows_name_columns = True

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path, encoding)
        self.columns = _columns_of(self.rows(()))

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for number, line in numbered_lines(self.path, self.encoding):
            if text := line.strip().removesuffix(","):
                try:
                    yield _row(number, _DECODER.decode(text))
                except (ValueError, RecursionError) as error:
                    yield Row(number, {}, f"it is not JSON: {_fault(error)}")


class JsonTable(Table):
    """A list of rows, which is streamed, or a map of columns, which is read whole."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path, encoding)
        self._by_column: dict[str, Any] = {}
        self.columns = _columns_of(self._listed_rows()) or list(self._by_column)
        self.rows_name_columns = not self._by_column

    def lengths(self, columns: Sequence[str]) -> dict[str, int | None]:
        stored = self.whole(columns) if self._by_column else {}
        return {name: len(v) if isinstance(v, list) else None for name, v in stored.items()}

    def whole(self, columns: Sequence[str]) -> dict[str, Any]:
        return {name: self._by_column[name] for name in columns}

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        if not self._by_column:
            yield from self._listed_rows()
        for index in range(self.common_length(columns)):
            yield Row(index + 1, {name: self._by_column[name][index] for name in columns})

    def _listed_rows(self) -> Iterator[Row]:
        scanner = _Scanner(text_pieces(self.path, self.encoding), self.path)
        return itertools.starmap(_row, enumerate(self._values(scanner), 1))

    def _values(self, scanner: "_Scanner") -> Iterator[Any]:
        if scanner.peek() == "[":
            yield from scanner.items()
        elif scanner.peek():
            members, listed = {}, False
            for key in scanner.keys():  # noqa: SIM118 (not a dict)
                if key.strip().lower() in _LISTS_OF_ROWS and scanner.peek() == "[":
                    listed = True
                    yield from scanner.items()
                else:
                    members[key] = scanner.value()
            if scanner.peek() == "{" and not listed:
                yield members
                while scanner.peek():
                    yield scanner.value()
            elif not listed:
                self._by_column = _as_columns(members)
        if scanner.peek():
            raise scanner.error("more follows the end of the document")


def _as_columns(members: dict[str, Any]) -> dict[str, Any]:
    members.pop("signature_name", None)
    for key in [key for key in members if key.strip().lower() == "inputs"]:
        if isinstance(members[key], dict):
            members |= members.pop(key)
        elif len(members) == 1:
            return {UNNAMED: members[key]}
    if members.keys() - {"index"} == {"columns", "data"}:
        try:
            columns = zip(*members["data"], strict=True)
            return dict(zip(map(str, members["columns"]), map(list, columns), strict=True))
        except (TypeError, ValueError):
            return members
    if all(
        isinstance(column, dict) and all(map(str.isdigit, column)) for column in members.values()
    ):
        index = dict.fromkeys(itertools.chain(*members.values()))
        return {name: list(map(column.get, index)) for name, column in members.items()}
    if not any(isinstance(column, list) for column in members.values()):
        return {name: [value] for name, value in members.items()}
    return members


class _Scanner:
    """Walks the outer list or map of a document, holding one of its values at a time."""

    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self._pieces, self._path = pieces, path
        self._buffer, self._at, self._lines_before = "", 0, 0

    def error(self, problem: str, at: int | None = None) -> ExportError:
        line = self._lines_before + self._buffer.count("\n", 0, self._at if at is None else at) + 1
        return ExportError(f"{self._path}, line {line}: it is not JSON: {problem}.")

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_BYTES:
            raise ExportError(
                f"{self._path} has a row or column that is not JSON, or is longer than the limit "
                f"of {MAX_ROW_BYTES >> 20} MiB. Save it as .jsonl or .npz."
            )
        if more := "".join(itertools.islice(self._pieces, 1 + held // PIECE_BYTES)):
            self._lines_before += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while self._at < len(self._buffer) or self._read_more():
            if not (letter := self._buffer[self._at]).isspace() and letter != "\x1a":
                return letter
            self._at += 1
        return ""

    def _take(self, expected: str) -> None:
        if self.peek() != expected:
            raise self.error(f"expecting {expected!r}")
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                if not isinstance(error, json.JSONDecodeError) or not self._read_more():
                    raise self.error(_fault(error), getattr(error, "pos", None)) from error
            else:
                # A number near the end of the buffer may go on beyond it.
                if end + 3 < len(self._buffer) or not self._read_more():
                    self._at = end
                    return value

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",")
        self._take(closing)

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self._members("[", "]"))

    def keys(self) -> Iterator[str]:
        """The caller takes each key's value before it asks for the next key."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self.error("expecting a key in double quotes")
            key = self.value()
            self._take(":")
            yield key

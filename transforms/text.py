"""Text as people save and type it: files in any usual encoding, and names with slips in them."""

import codecs
import difflib
import io
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, TextIO

from export_pipeline.transforms.errors import ExportError

SHOWN = 12
"""How many items a message lists."""

_SNIFFED_BYTES = 1 << 16
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_AS_WINDOWS_1252 = "export_pipeline.windows_1252"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# A stream cannot be read twice, and its first accent may lie anywhere in it.
codecs.register_error(_AS_WINDOWS_1252, _as_windows_1252)


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def decode(stream: BinaryIO, newline: str | None = None) -> TextIO:
    """Reads a seekable stream as UTF-8, UTF-16, UTF-32 or Windows-1252, without its mark."""
    encoding = _encoding(stream.read(_SNIFFED_BYTES))
    stream.seek(0)
    errors = _AS_WINDOWS_1252 if encoding == "utf-8-sig" else "strict"
    return io.TextIOWrapper(stream, encoding, errors, newline)


def open_text(path: str | Path, newline: str | None = None) -> TextIO:
    """Opens a text file for reading. Unless `newline` says otherwise, lines end in `\\n`."""
    try:
        return decode(Path(path).open("rb"), newline)
    except OSError as error:
        raise ExportError(f"{path} cannot be read: {error.strerror}.") from error


def read_text(path: str | Path, limit: int | None = None) -> str:
    """A whole text file, which is refused if it holds more than `limit` characters."""
    with open_text(path) as file:
        try:
            text = file.read(-1 if limit is None else limit + 1)
        except UnicodeError as error:
            raise ExportError(f"{path} is damaged text ({error}). Save it as UTF-8.") from error
    if limit is not None and len(text) > limit:
        raise ExportError(f"{path} is longer than the limit of {limit:,} characters.")
    return text


def listing(names: Iterable[object], most: int = SHOWN) -> str:
    """`'a', 'b' and 'c'`, cut short where there are many."""
    shown = [repr(name) for name in names]
    if len(shown) > most:
        shown[most:] = [f"{len(shown) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]])) or "none"


def bulleted(lines: Iterable[str]) -> str:
    """One indented line each, and a count of those that do not fit."""
    lines = list(lines)
    more = [f"and {len(lines) - SHOWN:,} more"] if len(lines) > SHOWN else []
    return "".join(f"\n  {line}" for line in lines[:SHOWN] + more)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choice that `word` was probably meant to be, or else with all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower()[:200], by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    return f"The choices are {listing(by_lower.values(), most=30)}."

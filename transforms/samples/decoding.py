"""Bytes into text: by a byte-order mark, else as `encoding` says, else as UTF-8. Never a guess."""

import codecs
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import webencodings

from export_pipeline.transforms.errors import ExportError

PIECE_BYTES = 1 << 16
_NAME_IT = (
    "Save it as UTF-8, or name its `encoding`. Excel in Western Europe and the Americas writes "
    "`encoding: cp1252` (--encoding=cp1252)"
)


def decoded(
    stream: BinaryIO, path: str | Path, encoding: str | None, advice: str = _NAME_IT
) -> Iterator[str]:
    """The text of `stream` in pieces, with its line ends as they are."""
    chunks = iter(functools.partial(stream.read, PIECE_BYTES), b"")
    name, line = encoding or "UTF-8", 1
    unmarked = webencodings.Encoding(name, codecs.lookup(name))
    try:
        for piece in webencodings.iter_decode(chunks, unmarked, errors="strict")[0]:
            # No text holds NUL, but UTF-16 without a mark would pass for UTF-8 that does.
            before, nul, _ = piece.partition("\0")
            line += before.count("\n")
            if nul:
                raise UnicodeError("it holds NUL")
            yield piece
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        raise ExportError(f"{path}, line {line} is not {name} text. {advice}.") from error


def read_text(path: str | Path, limit: int) -> str:
    """A config, schema or vocabulary, of at most `limit` characters. Its lines end in `\\n`."""
    text, advice = "", "Save it as UTF-8: `encoding` is only for files of rows"
    try:
        size = Path(path).stat().st_size
        with Path(path).open("rb") as stream:
            for piece in decoded(stream, path, None, advice):
                text += piece
                if len(text) > limit or size > 4 * (limit + 1):  # No character has more bytes.
                    raise ExportError(f"{path} is longer than the limit of {limit:,} characters.")
    except OSError as error:
        raise ExportError(f"{path} cannot be read: {error.strerror}.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")

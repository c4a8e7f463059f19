"""What every format of samples comes down to: named columns, and a stream of numbered rows."""

import abc
import contextlib
import functools
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.decoding import decoded
from export_pipeline.transforms.samples.numbers import Notation

MAX_ROW_BYTES = 64 << 20
MAX_WHOLE_BYTES = 512 << 20
"""For what cannot be streamed, and for what is packed tighter than real data ever is."""
MAX_EXPANSION = 200
_MEASURED_PACKED_BYTES = 32 << 20
PEEKED_ROWS = 200
_PEEKED_BYTES = 4096
UNNAMED = ""
"""The column of a file that holds bare values, such as lines of text."""

# Python's csv module can end a line in CR CR LF on Windows. A CR at the end may await its LF.
_LINE = re.compile(r"[^\r\n]*+(?:\r{0,2}\n|\r(?!\r?\Z))|.+", re.DOTALL)


class Row(NamedTuple):
    """One row, or the reason why it cannot be read."""

    line: int
    values: dict[str, Any]
    problem: str | None = None
    record: bytes | None = None
    """The row as a TFRecord file holds it."""


class Table(abc.ABC):
    """A file of rows. Making one reads only as far as it takes to know the columns."""

    columns: Sequence[str]
    unit = "row"
    """What `Row.line` counts."""
    rows_name_columns = False
    """Whether each row names its own, so that `columns` are only those of the first rows."""
    omits_missing = False
    """Whether leaving a column out of a row is this format's way to say that it is missing."""

    def __init__(self, location: str | Path, encoding: str | None = None) -> None:
        self.location = location
        """What opens it again."""
        self.path, self.encoding = Path(location), encoding
        self.notations: dict[str, Notation] = {}
        """How each column writes its numbers, in a format whose values are all text."""

    @property
    def first(self) -> "Table":
        """Itself, or its first shard."""
        return self

    @abc.abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """Every row in order, with at least these of its columns."""

    def whole(self, columns: Sequence[str]) -> dict[str, Any]:
        """Entire columns, of a format that has `lengths`."""
        raise NotImplementedError

    def lengths(self, columns: Sequence[str]) -> dict[str, int | None]:
        """Where columns are stored apart and so may differ: the length of each, if it has one."""
        return {}

    def place(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def error(self, line: int, problem: object) -> ExportError:
        return ExportError(f"{self.place(line)}: {problem}.")

    @contextlib.contextmanager
    def explaining(self, *damage: type[Exception]) -> Iterator[None]:
        """Words the errors by which a library tells of a damaged file."""
        try:
            yield
        except ExportError:
            raise
        except damage as error:
            message = f"{self.path} is damaged or cut short ({error}). Save it again."
            raise ExportError(message) from error

    def no_rows(self) -> ExportError:
        return ExportError(f"{self.path} is empty: it has no rows. Give a file with at least one.")

    def good_rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """`rows`, of which the first that cannot be read is an error."""
        for row in self.rows(columns):
            if row.problem:
                raise self.error(row.line, row.problem)
            yield row

    def common_length(self, columns: Sequence[str]) -> int:
        """The number of rows, for a format that has `lengths`."""
        lengths = self.lengths(columns)
        if len(set(lengths.values())) > 1 or None in lengths.values():
            counts = ", ".join(f"{name!r} has {n or 'no'} rows" for name, n in lengths.items())
            raise ExportError(f"{self.path}: {counts}. Give every column one value for each row.")
        return next(iter(lengths.values()), 0) or 0


def folded(name: str) -> str:
    """A name without what people vary: letter case, spaces or hyphens, a tensor's `:0`."""
    return re.sub(r"[\s_-]+", "_", name.strip().removesuffix(":0").casefold())


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column called `name`, or else the only one that differs from it in spelling alone."""
    columns = list(columns)
    if name in columns:
        return name
    for plain in (folded, lambda text: folded(text).replace("_", "")):
        if len(alike := [column for column in columns if plain(column) == plain(name)]) == 1:
            return alike[0]
    return None


def refuse_bomb(path: Path, expanded: int, packed: int) -> None:
    if expanded > max(MAX_WHOLE_BYTES, MAX_EXPANSION * packed):
        raise ExportError(
            f"{path} expands from {packed:,} bytes to {expanded:,} or more. The limit is "
            f"{MAX_WHOLE_BYTES >> 20} MiB or {MAX_EXPANSION} times its size, whichever is more. "
            "If it is real data, save it uncompressed."
        )


class _Gunzipped(gzip.GzipFile):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        super().__init__(fileobj=file)
        self._path, self._packed = path, path.stat().st_size

    def readinto(self, buffer: Any) -> int:
        refuse_bomb(self._path, self.tell(), self._packed)
        return super().readinto(buffer)


class _Inflated(io.RawIOBase):
    """What TensorFlow calls ZLIB."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._zlib = path, file, zlib.decompressobj()
        self._packed, self._expanded = path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        refuse_bomb(self._path, self._expanded, self._packed)
        while True:
            packed = (
                self._zlib.unused_data or self._zlib.unconsumed_tail or self._file.read(1 << 16)
            )
            if self._zlib.eof:
                if not packed:
                    return 0
                self._zlib = zlib.decompressobj()  # Files that were joined.
            if data := self._zlib.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                self._expanded += len(data)
                return len(data)
            if not (packed or self._zlib.eof):
                raise EOFError("it ends too soon")


def _is_zlib(start: bytes) -> bool:
    """One of its marks is `x^`, with which a text may start too."""
    if not start.startswith(b"x^"):
        return start.startswith((b"x\x01", b"x\x9c", b"x\xda"))
    with contextlib.suppress(zlib.error):
        (trial := zlib.decompressobj()).decompress(start)
        return trial.eof or len(start) >= _PEEKED_BYTES
    return False


@functools.lru_cache(1024)
def _measure(unpack: Any, path: Path, *_state: int) -> None:
    """Refuses a file that expands too far before any row is parsed, which is far slower.

    A large file whose start is nowhere near the limit is left to the check that reading makes.
    So is damage, which reading can place.
    """
    buffer, expanded = bytearray(1 << 20), 0
    with contextlib.suppress(OSError, EOFError, zlib.error), path.open("rb") as file:
        unpacked = unpack(path, file)
        while count := unpacked.readinto(buffer):
            expanded += count
            if file.tell() > max(_MEASURED_PACKED_BYTES, 4 * expanded // MAX_EXPANSION):
                return


@contextlib.contextmanager
def open_bytes(path: Path, packed: bool = True) -> Iterator[BinaryIO]:
    """Opens a file, through gzip or zlib if it may be `packed` and is, and explains failures."""
    try:
        with path.open("rb") as file:
            start = file.peek(_PEEKED_BYTES) if packed else b""
            if not ((is_gzip := start.startswith(b"\x1f\x8b\x08")) or _is_zlib(start)):
                yield file
                return
            unpack: Any = _Gunzipped if is_gzip else _Inflated
            found = path.stat()
            _measure(unpack, path, found.st_size, found.st_mtime_ns)
            with io.BufferedReader(unpack(path, file), 1 << 20) as unpacked:
                yield unpacked
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise ExportError(f"{path} cannot be read: {cause}.") from error


def first_bytes(path: Path, packed: bool = True) -> bytes:
    """Enough to tell the formats apart."""
    with open_bytes(path, packed) as stream:
        return stream.read(64)


def text_pieces(path: Path, encoding: str | None) -> Iterator[str]:
    with open_bytes(path) as stream:
        yield from decoded(stream, path, encoding)


def numbered_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """The lines of a text file, from 1, with their ends."""
    number, rest = 1, ""
    for piece in text_pieces(path, encoding):
        rest += piece
        if "\n" in piece or "\r" in piece:
            *lines, rest = _LINE.findall(rest)
            # Joined files bring their own byte-order marks.
            yield from enumerate((line.removeprefix("\ufeff") for line in lines), number)
            number += len(lines)
        if len(rest) > MAX_ROW_BYTES:
            raise ExportError(
                f"{path}, line {number} is longer than the limit of {MAX_ROW_BYTES >> 20} MiB."
            )
    # DOS ends a file with Ctrl-Z.
    lines = _LINE.findall(rest.removeprefix("\ufeff").removesuffix("\x1a"))
    yield from enumerate(lines, number)

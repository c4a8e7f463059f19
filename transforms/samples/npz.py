"""NumPy's .npz and .npy files, read a few rows at a time and never unpickled."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.table import (
    MAX_ROW_BYTES,
    MAX_WHOLE_BYTES,
    UNNAMED,
    Row,
    Table,
    refuse_bomb,
)

_CHUNK_BYTES = 1 << 18
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, SyntaxError, TypeError, tokenize.TokenError),
)


@dataclass(frozen=True)
class _Array:
    """An array whose header has been read."""

    stream: IO[bytes]
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype[Any]

    def size(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.dtype.itemsize

    def take(self, shape: tuple[int, ...]) -> NDArray[Any]:
        flat = np.frombuffer(bytearray(self.stream.read(self.size(shape))), self.dtype)
        return flat.reshape(shape, order="F" if self.by_column else "C")


class NpzTable(Table):
    """Each array is a column, and its first axis counts the rows."""

    def __init__(self, path: Path, zipped: bool) -> None:
        super().__init__(path)
        self._members: dict[str, zipfile.ZipInfo] = {}
        if zipped:
            with self.explaining(*_DAMAGE), zipfile.ZipFile(path) as archive:
                members = archive.infolist()
            refuse_bomb(path, sum(member.file_size for member in members), path.stat().st_size)
            arrays = [member for member in members if member.filename.endswith(".npy")]
            self._members = {member.filename.removesuffix(".npy"): member for member in arrays}
            if not arrays:
                raise ExportError(
                    f"{path} is a zip file with no NumPy arrays. Save a spreadsheet as CSV."
                )
        self.columns = list(self._members) or [UNNAMED]

    def lengths(self, columns: Sequence[str]) -> dict[str, int | None]:
        with self._open(columns) as arrays:
            return {name: next(iter(array.shape), None) for name, array in arrays.items()}

    def whole(self, columns: Sequence[str]) -> dict[str, Any]:
        with self._open(columns) as arrays:
            return {name: self._take_all(name, array) for name, array in arrays.items()}

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        self.common_length(columns)
        with self._open(columns) as arrays:
            streams = [self._rows_of(name, array) for name, array in arrays.items()]
            for number, values in enumerate(zip(*streams, strict=True), 1):
                yield Row(number, dict(zip(arrays, values, strict=True)))

    def _rows_of(self, name: str, array: _Array) -> Iterator[Any]:
        count, row_shape = array.shape[0], array.shape[1:]
        if array.by_column:
            yield from self._take_all(name, array)
            return
        self._refuse_over(MAX_ROW_BYTES, array.size(row_shape), f"a row of {name!r}")
        step = max(1, _CHUNK_BYTES // max(1, array.size(row_shape)))
        for start in range(0, count, step):
            yield from array.take((min(step, count - start), *row_shape))

    def _take_all(self, name: str, array: _Array) -> NDArray[Any]:
        self._refuse_over(MAX_WHOLE_BYTES, array.size(array.shape), f"{name!r}, read whole,")
        return array.take(array.shape)

    def _refuse_over(self, limit: int, size: int, what: str) -> None:
        if size > limit:
            raise ExportError(
                f"{self.path}: {what} takes {size:,} bytes, over the limit of {limit >> 20} MiB."
            )

    @contextlib.contextmanager
    def _open(self, columns: Sequence[str]) -> Iterator[dict[str, _Array]]:
        with self.explaining(*_DAMAGE), contextlib.ExitStack() as stack:
            if not self._members:
                stream = stack.enter_context(self.path.open("rb"))
                yield {UNNAMED: self._header(UNNAMED, stream, self.path.stat().st_size)}
                return
            archive = stack.enter_context(zipfile.ZipFile(self.path))
            members = {name: self._members[name] for name in columns}
            yield {
                name: self._header(
                    name, stack.enter_context(archive.open(member)), member.file_size
                )
                for name, member in members.items()
            }

    def _header(self, name: str, stream: IO[bytes], size: int) -> _Array:
        old = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        array = _Array(stream, *read(stream))
        if array.dtype.hasobject:
            raise ExportError(
                f"{self.path}: {name!r} holds pickled Python objects, which could run code and are "
                "never read. Save it as numbers or as text: array.astype(str)."
            )
        if array.dtype.kind not in "biufcSU":
            raise ExportError(
                f"{self.path}: {name!r} has the dtype {array.dtype}. Save it as numbers or as text."
            )
        if min(array.shape, default=0) < 0 or array.size(array.shape) != size - stream.tell():
            raise ValueError(f"the shape {array.shape} of {name!r} does not fit its {size:,} bytes")
        if array.shape and array.shape[0] and not array.size(array.shape[1:]):
            raise ExportError(f"{self.path}: the rows of {name!r} are empty: {array.shape}.")
        return array

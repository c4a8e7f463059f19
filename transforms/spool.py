"""A list that lies in a temporary file, for data that grows with the rows."""

import array
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_IN_MEMORY_BYTES = 1 << 20


class Spool(Sequence[T]):
    """Items are appended, and each read gives a new copy. The file goes when the spool does."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array.array("q")
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        self._starts.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Spool(map(self._read, self._starts[index]))
        return self._read(self._starts[index])

    def __iter__(self) -> Iterator[T]:
        return map(self._read, self._starts)

    def _read(self, start: int) -> T:
        self._file.seek(start)
        item: T = pickle.load(self._file)
        return item

"""The input and the answers in numbered pieces, in a folder that every worker reaches.

Only the pieces' numbers cross the pipeline's shuffles, so no runner holds or reorders the rows.
"""

import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from export_pipeline import storage
from export_pipeline.predict.answers import Answer
from export_pipeline.transforms.samples.table import Row

_ROWS_IN_A_PIECE = 4096
_BYTES_IN_A_PIECE = 4 << 20


@dataclass(frozen=True)
class Spool:
    folder: str

    def put_rows(self, rows: Iterable[Row]) -> int:
        """Returns the number of pieces."""
        count = 0
        for count, piece in enumerate(_pieces(rows), 1):
            storage.write_bytes(self._file("rows", count - 1), pickle.dumps(piece))
        return count

    def rows(self, number: int) -> list[Row]:
        return list(map(pickle.loads, pickle.loads(storage.read_bytes(self._file("rows", number)))))

    def put_answers(self, number: int, answers: Sequence[Answer]) -> None:
        """A retry writes the same file again."""
        storage.write_bytes(self._file("answers", number), pickle.dumps(answers))

    def answers(self, number: int) -> list[Answer]:
        return pickle.loads(storage.read_bytes(self._file("answers", number)))

    def _file(self, kind: str, number: int) -> str:
        return storage.join(self.folder, kind, str(number))


def _pieces(rows: Iterable[Row]) -> Iterator[list[bytes]]:
    pickled = map(pickle.dumps, rows)
    for first in pickled:
        piece, size = [first], len(first)
        for row in itertools.islice(pickled, _ROWS_IN_A_PIECE - 1):
            piece.append(row)
            if (size := size + len(row)) >= _BYTES_IN_A_PIECE:
                break
        yield piece

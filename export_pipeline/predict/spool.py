"""The input and the answers in numbered pieces, in a folder that every worker reaches.

Only the pieces' numbers cross the pipeline's shuffles, so no runner holds or reorders the rows.
"""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from export_pipeline import storage
from export_pipeline.predict.answers import Answers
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
        return self._read("rows", number)

    def put_answers(self, number: int, answers: Iterable[Answers]) -> None:
        """In parts, as answers may be far wider than rows. An empty part is the last.

        A part is named after its first row, so those of a retry fit together with earlier ones.
        """
        start = 0
        for part in itertools.chain(_pieces(answers), [[]]):
            storage.write_bytes(self._file("answers", f"{number}.{start}"), pickle.dumps(part))
            start += sum(len(pickle.loads(batch).lines) for batch in part)

    def answers(self, pieces: int) -> Iterator[Answers]:
        for number in range(pieces):
            start = 0
            while part := self._read("answers", f"{number}.{start}"):
                start += sum(len(batch.lines) for batch in part)
                yield from part

    def _read(self, kind: str, name: object) -> list[Any]:
        return list(map(pickle.loads, pickle.loads(storage.read_bytes(self._file(kind, name)))))

    def _file(self, kind: str, name: object) -> str:
        return storage.join(self.folder, kind, str(name))


def _pieces(items: Iterable[Row | Answers]) -> Iterator[list[bytes]]:
    piece: list[bytes] = []
    size = 0
    for item in map(pickle.dumps, items):
        piece.append(item)
        size += len(item)
        if size >= _BYTES_IN_A_PIECE or len(piece) >= _ROWS_IN_A_PIECE:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece

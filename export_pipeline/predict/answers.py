"""Rows through a model, a batch at a time. A row that is rejected costs only itself."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from export_pipeline.transforms.runtime.loaders import LoadedModel, LoaderError
from export_pipeline.transforms.samples.feeds import Feeder, Fitted
from export_pipeline.transforms.samples.specs import BadValue
from export_pipeline.transforms.samples.table import Row, find_column
from export_pipeline.transforms.savedmodel.endpoints import Arrays

_FIRST_BATCH = 8
_ANSWER_BYTES_IN_A_BATCH = 8 << 20


class Answers(NamedTuple):
    """Neighbouring rows that were answered together, or one that was rejected."""

    lines: list[int]
    kept: dict[str, list[Any]]
    outputs: Arrays
    """Each has one entry for each row."""
    error: str | None = None


@dataclass(frozen=True)
class Answerer:
    """What a worker needs to know to turn rows into answers."""

    feeder: Feeder
    signature: str
    batch_size: int
    unbatched: frozenset[str]
    """The outputs whose first axis is not the batch."""
    has_fixed_batch: bool
    kept: dict[str, str]
    """The input's columns to carry along, by their names in the output."""

    def answer(self, model: LoadedModel, rows: Sequence[Row]) -> Iterator[Answers]:
        """Covers every row, in order."""
        unanswered = iter(rows)
        for answers in self._answers(model, rows):
            own = list(itertools.islice(unanswered, len(answers.lines)))
            kept = {name: [_cell(row, old) for row in own] for name, old in self.kept.items()}
            yield answers._replace(kept=kept)

    def _answers(self, model: LoadedModel, rows: Sequence[Row]) -> Iterator[Answers]:
        """A small batch goes first, to show how many rows' answers fit in memory at once."""
        most, size = _FIRST_BATCH, 1 if self.unbatched else self.batch_size
        for kind, run in itertools.groupby(map(self._fitted, rows), type):
            if kind is Answers:
                yield from run
                continue
            for group in self.feeder.groups(run, size):
                while group:
                    batch = group if self.has_fixed_batch else group[:most]
                    group, weight = group[len(batch) :], 1
                    for answers in self._run(model, batch):
                        weight += sum(map(_bytes_of, answers.outputs.values()))
                        yield answers
                    if weight > 1:
                        most = max(2, _ANSWER_BYTES_IN_A_BATCH * len(batch) // weight)

    def _fitted(self, row: Row) -> Any:
        try:
            return self.feeder.fit(row)
        except BadValue as problem:
            return Answers([row.line], {}, {}, str(problem))

    def _run(self, model: LoadedModel, rows: Sequence[Fitted]) -> list[Answers]:
        """Halves a batch that fails, or whose outputs do not have one entry a row."""
        batch, lines = self.feeder.batch(rows), [row.line for row in rows]
        size = max(len(array) if array.ndim else 1 for array in batch.inputs.values())
        try:
            outputs = model.run(self.signature, batch.inputs)
        except LoaderError as error:
            return self._halves(model, rows) if rows[1:] else [Answers(lines, {}, {}, str(error))]
        by_row = {
            name
            for name, output in outputs.items()
            if output.shape[:1] == (size,) and name not in self.unbatched and not rows[0].complete
        }
        if len(rows) > 1 and len(by_row) < len(outputs):
            return self._halves(model, rows)
        columns = {
            name: _plain(output[: len(rows)] if name in by_row else output[None])
            for name, output in sorted(outputs.items())
        }
        return [Answers(lines, {}, columns)]

    def _halves(self, model: LoadedModel, rows: Sequence[Fitted]) -> list[Answers]:
        middle = len(rows) // 2
        return self._run(model, rows[:middle]) + self._run(model, rows[middle:])


def _cell(row: Row, column: str) -> Any:
    return row.values.get(find_column(column, row.values) or column)


def _bytes_of(output: NDArray[Any]) -> int:
    return output.nbytes + (sum(map(len, output.flat)) if output.dtype == object else 0)


def _plain(output: NDArray[Any]) -> NDArray[Any]:
    """In a dtype that every format has."""
    if output.dtype.kind == "c":
        return np.stack([output.real, output.imag], axis=-1)
    is_plain = output.dtype.kind in "Oiub" or output.dtype == np.float64
    return output if is_plain else output.astype(np.float32, copy=False)

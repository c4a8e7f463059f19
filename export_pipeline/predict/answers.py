"""Rows through a model, each to one line of JSON. A row that is rejected costs only itself."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from export_pipeline.transforms.runtime.loaders import LoadedModel, LoaderError
from export_pipeline.transforms.samples.feeds import Feeder, Fitted
from export_pipeline.transforms.samples.specs import BadValue
from export_pipeline.transforms.samples.table import Row


class Answer(NamedTuple):
    line: int
    text: str
    """The line of the output file."""
    error: str | None = None


@dataclass(frozen=True)
class Answerer:
    """What a worker needs to know to turn rows into answers."""

    feeder: Feeder
    signature: str
    batch_size: int
    unbatched: frozenset[str]
    """The outputs whose first axis is not the batch."""

    def answer(self, model: LoadedModel, rows: Sequence[Row]) -> list[Answer]:
        """One answer for each row, in order."""
        answers: list[Answer] = []

        def fitted() -> Iterator[Fitted]:
            for row in rows:
                try:
                    yield self.feeder.fit(row)
                except BadValue as problem:
                    answers.append(_rejected(row.line, problem))

        for group in self.feeder.groups(fitted(), 1 if self.unbatched else self.batch_size):
            answers += self._run(model, group)
        return sorted(answers)

    def _run(self, model: LoadedModel, rows: Sequence[Fitted]) -> list[Answer]:
        """Halves a batch that fails, or whose outputs do not have one entry a row."""
        batch = self.feeder.batch(rows)
        size = max(len(array) if array.ndim else 1 for array in batch.inputs.values())
        try:
            outputs = model.run(self.signature, batch.inputs)
        except LoaderError as error:
            return self._halves(model, rows) if len(rows) > 1 else [_rejected(rows[0].line, error)]
        by_row = {
            name
            for name, output in outputs.items()
            if output.shape[:1] == (size,) and name not in self.unbatched and not rows[0].complete
        }
        if len(rows) > 1 and len(by_row) < len(outputs):
            return self._halves(model, rows)
        columns = {
            name: _plain(output) if name in by_row else [_plain(output)]
            for name, output in sorted(outputs.items())
        }
        return [
            Answer(row.line, _json({name: column[index] for name, column in columns.items()}))
            for index, row in enumerate(rows)
        ]

    def _halves(self, model: LoadedModel, rows: Sequence[Fitted]) -> list[Answer]:
        middle = len(rows) // 2
        return self._run(model, rows[:middle]) + self._run(model, rows[middle:])


def _rejected(line: int, error: Exception) -> Answer:
    return Answer(line, _json({"error": str(error), "line": line}), str(error))


def _json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, allow_nan=False, default=_bytes_as_json)


def _bytes_as_json(value: bytes) -> Any:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def _plain(output: NDArray[Any]) -> Any:
    """As nested lists. JSON has no NaN or infinity, so those are null."""
    if output.dtype.kind in "Oiub":
        return output.tolist()
    if output.dtype.kind == "c":
        return _plain(np.stack([output.real, output.imag], axis=-1))
    if output.dtype != np.float64:
        # By way of text, 0.1 is written as 0.1 and not as 0.10000000149011612.
        output = output.astype(np.float32).astype(str).astype(np.float64)
    values = output.astype(object)
    values[~np.isfinite(output)] = None
    return values.tolist()

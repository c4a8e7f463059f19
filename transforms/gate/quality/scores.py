"""What is kept of one model's answers to labelled rows."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from export_pipeline.transforms.gate.limits import for_output
from export_pipeline.transforms.gate.measures import Array
from export_pipeline.transforms.gate.quality.catalogue import Task
from export_pipeline.transforms.gate.quality.readers import READERS, Batch, Entries
from export_pipeline.transforms.runtime.call import Call

Output = tuple[str, str]
"""A signature, and one of its outputs."""


@dataclass(frozen=True)
class Reading:
    """One output on all rows, read in one way."""

    task: Task
    rows: int
    entries: Entries

    @property
    def fits(self) -> bool:
        """Whether the labels are of the model's kind. A class id that is never right is not.

        Labels may hold a class that the model lacks, if it is right about most of them.
        """
        entries = self.entries
        if self.task == "ranking":
            return bool(entries["hit"].any())
        if self.task == "regression":
            return bool(entries["count"].any())
        rows, right = entries["count"], entries["truth"] == entries["predicted"]
        if not entries["known"].all():
            return bool(rows[right].sum() > rows.sum() / 2)
        return bool(rows.any() and ("position" in entries or right.any()))

    def of(self, rows: Array) -> "Reading":
        """The reading of just the rows that are marked."""
        kept = rows[self.entries["row"]]
        entries = {name: column[kept] for name, column in self.entries.items()}
        entries["row"] = (np.cumsum(rows) - 1)[entries["row"]]
        return Reading(self.task, int(rows.sum()), entries)


Readings = dict[Output, dict[str, Reading]]
"""For each output, its readings by the name of their reader, the likeliest first."""


class Scorer:
    """Takes one model's answers as they come. `declared` is the user's `outputs`."""

    def __init__(self, declared: Mapping[str, str] | None = None) -> None:
        self._declared = declared or {}
        self._batches: dict[Output, dict[str, list[Entries]]] = {}
        self._rows: dict[str, int] = {}

    def add(self, call: Call, answer: Mapping[str, Array]) -> None:
        if call.labels is None or not call.labels.size:
            return
        rows, start = len(call.labels), self._rows.get(call.signature, 0)
        self._rows[call.signature] = start + rows
        for output in answer:
            kind = for_output(self._declared, call.signature, output)
            batches = self._batches.setdefault(
                (call.signature, output),
                {name: [] for name, reader in READERS.items() if kind in reader.kinds},
            )
            batch = _batch(call, call.labels, answer, output) if batches else None
            for name in list(batches):
                with np.errstate(all="ignore"):
                    entries = batch and READERS[name].read(batch)
                if entries:
                    batches[name].append(entries | {"row": entries["row"] + start})
                else:
                    del batches[name]

    def readings(self) -> Readings:
        return {
            output: {
                name: Reading(READERS[name].task, self._rows[output[0]], _joined(batches))
                for name, batches in by_reader.items()
            }
            for output, by_reader in self._batches.items()
        }


def _batch(call: Call, labels: Array, answer: Mapping[str, Array], output: str) -> Batch | None:
    def by_row(values: Array) -> Array:
        values = np.atleast_1d(call.without_padding(values))
        return values[None] if len(labels) == 1 and len(values) > 1 else values

    values = by_row(answer[output])
    if len(values) != len(labels) or not values.size or values.dtype.kind == "c":
        return None
    # Classifiers give their `classes` as text, in the shape of their `scores`.
    texts = (v for v in answer.values() if v.dtype == object and v.shape == answer[output].shape)
    return Batch(labels, values, next(map(by_row, texts), None))


def _joined(batches: list[Entries]) -> Entries:
    """The columns that every batch has, in one shape."""
    entries = {
        name: np.concatenate([batch[name] for batch in batches])
        for name, first in batches[0].items()
        if all(name in batch and batch[name].shape[1:] == first.shape[1:] for batch in batches)
    }
    if "predicted" in entries and entries["truth"].dtype.kind != entries["predicted"].dtype.kind:
        entries |= {name: entries[name].astype(str) for name in ("truth", "predicted")}
    return entries


@dataclass(frozen=True)
class Scores:
    """The readings of a source and of its result. A file takes them from stage to stage."""

    source: Readings
    result: Readings

    @property
    def signatures(self) -> list[str]:
        """Those that were given labelled rows, and have an output that may predict them."""
        return sorted({output[0] for output, readings in self.source.items() if readings})

    def of(self, rows: Mapping[str, Array]) -> Self:
        """Of just these signatures, on the rows that are marked for each."""

        def kept(readings: Readings) -> Readings:
            return {
                output: {name: one.of(rows[output[0]]) for name, one in by_reader.items()}
                for output, by_reader in readings.items()
                if output[0] in rows
            }

        return type(self)(kept(self.source), kept(self.result))

    def save(self, file: Path) -> Path:
        arrays = {
            json.dumps([side, *output, name, reading.rows, column]): values
            for side, readings in vars(self).items()
            for output, by_reader in readings.items()
            for name, reading in by_reader.items()
            for column, values in reading.entries.items()
        }
        with file.open("wb") as stream:
            np.savez(stream, np.array(list(arrays), str), *arrays.values())
        return file

    @classmethod
    def load(cls, file: Path) -> Self:
        scores = cls({}, {})
        with np.load(file) as stored:
            keys, *arrays = stored.values()
        for key, values in zip(keys, arrays, strict=True):
            side, signature, output, name, rows, column = json.loads(key)
            by_reader = getattr(scores, side).setdefault((signature, output), {})
            reading = by_reader.setdefault(name, Reading(READERS[name].task, rows, {}))
            reading.entries[column] = values
        return scores

"""`auto`: for each tensor, the smallest type with which the gate passes."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.compare import Comparison, Reference
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.producers import producers_of
from export_pipeline.transforms.precision.hard_rows import HardRows, Request
from export_pipeline.transforms.precision.plan import Plan
from export_pipeline.transforms.precision.port import Port
from export_pipeline.transforms.precision.ranking import Ranking
from export_pipeline.transforms.precision.trials import ask, is_by_row, tried
from export_pipeline.transforms.precision.upgrades import (
    Upgrade,
    add_upgrades,
    fewest_upgrades,
    rank_upgrades,
)
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.runner import ModelRunner, Outcome, first_error

_FEW_CALLS = 4
_SLACK = 0.025
"""No trial is spent on less than this share of the smallest result's bytes."""


class Search:
    """Searches on some of the rows, and confirms on all. Trials go in `scratch`."""

    def __init__(self, port: Port, ranking: Ranking, limits: Limits, scratch: Path) -> None:
        self._port, self._ranking, self._limits, self._scratch = port, ranking, limits, scratch
        self._ranked = rank_upgrades(ranking.options)
        self._slack = _SLACK * sum(options[0].bytes for options in ranking.options.values())
        self._reference = Reference((), (), limits)
        self._strain: dict[int, float] = {}
        """By call, the most that its error has been of what is allowed."""
        self._culprit: Request | None = None
        """The request that ended the last trial by its error alone."""
        self._searched_rows = self._added = 0
        self._trials: list[dict[str, Any]] = []

    def run(self, calls: Sequence[Call]) -> tuple[Plan, dict[str, Any]]:
        """The plan, and a record of how it was found."""
        with ModelRunner.source(self._port.source, self._port.signatures) as source:
            self._reference = self._ask(source, calls)
            is_long = len(calls) > _FEW_CALLS and not source.remembers
            taken = self._on_hard_rows(source) if is_long else self._on_first_half()
        return self._ranking.plan(taken), {
            "ranked_by": self._ranking.measure,
            "searched_rows": self._searched_rows,
            "confirmed_rows": sum(call.rows for call in calls) - self._searched_rows,
            "upgrades_added_to_confirm": self._added,
            "trials": self._trials,
        }

    def _ask(self, source: ModelRunner, calls: Sequence[Call]) -> Reference:
        counts = collections.Counter(call.signature for call in calls)
        choices = [calls]
        if len(calls) <= _FEW_CALLS * len(counts) and 1 in counts.values():
            # Even one batch then leaves some rows to confirm on.
            alone = {name for name, count in counts.items() if count == 1}
            choices.insert(0, [part for call in calls for part in _halves(call, alone, source)])
        for parts in choices:
            answers = ask(source, parts)
            if not (error := first_error(answers)):
                producers = producers_of(source.model, source.signatures)
                return Reference(parts, answers, self._limits, producers)
        call = next(c for c, a in zip(parts, answers, strict=True) if isinstance(a, LoaderError))
        raise ExportError(
            f"The source cannot answer {call.origin or call.signature}, so `auto` has nothing to "
            f"compare with: {error}"
        )

    def _on_first_half(self) -> list[Upgrade]:
        """The first half, not every other call: a model with state must see its calls in order."""
        calls = self._reference.calls
        middle = max(math.ceil(len(calls) / 2), len({call.signature for call in calls}))
        self._searched_rows = sum(call.rows for call in itertools.islice(calls, middle))
        passes = functools.partial(self._passes, calls=middle)
        found = fewest_upgrades(self._ranked, passes, self._slack)
        if middle == len(calls):
            return found
        taken = add_upgrades(self._ranked, found, self._passes, self._slack)
        self._added = len(taken) - len(found)
        return taken

    def _on_hard_rows(self, source: ModelRunner) -> list[Upgrade]:
        """One trial of the smallest result shows which rows to try all the others on."""
        hard = HardRows()
        if self._passes([], hard=hard):
            return []
        requests = list(hard.requests(self._reference, source))
        source.unload()
        self._searched_rows = sum(request.call.rows for request in requests)
        holds = functools.partial(self._holds_on, requests)
        found = taken = fewest_upgrades(self._ranked, holds, self._slack)
        while len(taken) < len(self._ranked) and not self._passes(taken):
            if not self._culprit:  # It fails by a measure that only all rows together show.
                taken = add_upgrades(self._ranked, taken, self._passes, self._slack, least=1)
                break
            requests.insert(0, self._culprit)
            taken = add_upgrades(self._ranked, taken, holds, self._slack, least=1)
        self._added = len(taken) - len(found)
        return taken

    def _holds_on(self, requests: Sequence[Request], taken: Sequence[Upgrade]) -> bool:
        with self._trial(taken) as (result, record):
            for request in requests:
                record["rows"] += request.call.rows
                got = _attempt(result, request.call)
                if isinstance(got, LoaderError) or request.strain(got).max() > 1:
                    return False
            record["passed"] = True
            return True

    def _passes(
        self, taken: Sequence[Upgrade], calls: int | None = None, hard: HardRows | None = None
    ) -> bool:
        """Whether the gate would pass on the first `calls`, or on all.

        Unless `hard` is to see every row, the hardest calls go first, and the first fault ends it.
        """
        comparison, self._culprit = Comparison(self._reference), None
        with self._trial(taken) as (result, record):
            order = list(range(calls or len(self._reference.calls)))
            if not result.remembers:
                order.sort(key=lambda position: -self._strain.get(position, 0))
            for position in order:
                request = Request.at(self._reference, position)
                record["rows"] += request.call.rows
                if isinstance(got := _attempt(result, request.call), LoaderError):
                    return False
                comparison.add(request.call, request.answer, got)
                strain = request.strain(got)
                self._strain[position] = max(self._strain.get(position, 0), strain.max())
                self._culprit = request if strain.max() > 1 else self._culprit
                if hard:
                    hard.add(position, strain)
                elif self._culprit or comparison.is_beyond_hope:
                    return False
            record["passed"] = not self._culprit and comparison.verdict().passed
            return bool(record["passed"])

    @contextlib.contextmanager
    def _trial(self, taken: Sequence[Upgrade]) -> Iterator[tuple[ModelRunner, dict[str, Any]]]:
        plan = self._ranking.plan(taken)
        record = {"bytes": sum(t.bytes for t in plan.tensors), "rows": 0, "passed": False}
        self._trials.append(record)
        with tried(self._port, plan, self._scratch) as result:
            yield result, record


def _attempt(result: ModelRunner, call: Call) -> Outcome:
    return result.load_error("cpp") or result.attempt(call)


def _halves(call: Call, signatures: set[str], source: ModelRunner) -> list[Call]:
    if call.signature not in signatures or not is_by_row(call, source):
        return [call]
    return [call.some_rows(slice(call.rows // 2)), call.some_rows(slice(call.rows // 2, None))]

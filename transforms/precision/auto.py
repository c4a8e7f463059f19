"""`auto`: for each tensor, the smallest of int8, float16 and float32 with which the gate passes."""

import collections
import itertools
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.compare import Verdict, compare
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.precision.apply import apply_plan
from export_pipeline.transforms.precision.plan import Plan
from export_pipeline.transforms.precision.port import Port
from export_pipeline.transforms.precision.ranking import Ranking
from export_pipeline.transforms.precision.upgrades import (
    Upgrade,
    add_upgrades,
    fewest_upgrades,
    rank_upgrades,
)
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.runner import LOADER_NAMES, ModelRunner
from export_pipeline.transforms.savedmodel.endpoints import Arrays, endpoints

_Asked = list[tuple[Call, Arrays]]
"""Calls, each with the source's answer."""


class Search:
    """Searches on half of the calls, and confirms on the other half. Trials go in `scratch`."""

    def __init__(self, port: Port, ranking: Ranking, limits: Limits, scratch: Path) -> None:
        self._port, self._ranking, self._limits, self._scratch = port, ranking, limits, scratch
        self._ranked = rank_upgrades(ranking.options)
        self._faults: collections.Counter[int] = collections.Counter()
        self._trials: list[dict[str, Any]] = []

    def run(self, calls: Sequence[Call]) -> tuple[Plan, dict[str, Any]]:
        """The plan, and a record of how it was found."""
        searched, unseen = self._ask_source(calls)
        found = fewest_upgrades(self._ranked, lambda taken: self._passes(taken, searched))
        taken = found
        if unseen:
            taken = add_upgrades(self._ranked, found, lambda t: self._passes(t, searched, unseen))
        return self._ranking.plan(taken), {
            "ranked_by": self._ranking.measure,
            "searched_rows": sum(call.rows for call, _ in searched),
            "confirmed_rows": sum(call.rows for call, _ in unseen),
            "upgrades_added_to_confirm": len(taken) - len(found),
            "trials": self._trials,
        }

    def _ask_source(self, calls: Sequence[Call]) -> tuple[_Asked, _Asked]:
        with ModelRunner.source(self._port.source, self._port.signatures) as source:
            halved = [part for call in calls for part in _halves(call, calls, source)]
            for parts, loader in itertools.product([halved, list(calls)], LOADER_NAMES):
                answers = source.answer(parts, loader)
                if not any(isinstance(answer, LoaderError) for answer in answers):
                    break
        asked = []
        for call, answer in zip(parts, answers, strict=True):
            if isinstance(answer, LoaderError):
                raise ExportError(
                    f"The source cannot answer {call.origin or call.signature}, so `auto` has "
                    f"nothing to compare with: {answer}"
                )
            asked.append((call, answer))
        # The first half, not every other call: a model with state must see its calls in order.
        middle = max(math.ceil(len(asked) / 2), len({call.signature for call in parts}))
        return asked[:middle], asked[middle:]

    def _passes(self, taken: Sequence[Upgrade], *groups: _Asked) -> bool:
        """Whether a port passes on the last group alone, and on all groups together."""
        plan, asked = self._ranking.plan(taken), [pair for group in groups for pair in group]
        apply_plan(self._port.prepare()[0].draft, plan, self._scratch)
        with ModelRunner.result(self._scratch, self._port.device is not None) as result:
            answers = self._close_answers(result, asked)
        shutil.rmtree(self._scratch)
        starts = {0, len(asked) - len(groups[-1])}
        passed = answers is not None and all(
            self._judge(asked[start:], answers[start:]).passed for start in starts
        )
        size, rows = sum(t.bytes for t in plan.tensors), sum(call.rows for call, _ in asked)
        self._trials.append({"bytes": size, "rows": rows, "passed": passed})
        return passed

    def _close_answers(self, result: ModelRunner, asked: _Asked) -> list[Arrays] | None:
        """The answers, or None as soon as one request alone is over the limit.

        The search ends at the very limit, where large outputs could hide a small one's error.
        Requests that failed before go first, where order is free, so a bad trial ends early.
        """
        if result.load_error("cpp"):
            return None
        order = range(len(asked))
        answers = {}
        for position in (
            order if result.remembers else sorted(order, key=lambda p: -self._faults[p])
        ):
            answer = result.attempt(asked[position][0])
            if isinstance(answer, LoaderError) or any(
                figure.error
                and figure.error_limit is not None
                and figure.error > figure.error_limit
                for figure in self._judge([asked[position]], [answer]).figures
            ):
                self._faults[position] += 1
                return None
            answers[position] = answer
        return [answers[position] for position in order]

    def _judge(self, asked: _Asked, answers: Sequence[Arrays]) -> Verdict:
        return compare([call for call, _ in asked], [a for _, a in asked], answers, self._limits)


def _halves(call: Call, calls: Sequence[Call], source: ModelRunner) -> Iterator[Call]:
    """Splits a signature's only batch, so that even a few rows leave some to confirm on."""
    inputs = endpoints(source.model.signatures[source.signatures[call.signature]].inputs)
    if (
        call.rows < 2
        or call.padding
        or sum(other.signature == call.signature for other in calls) > 1
        or any(array.shape[:1] != (call.rows,) for array in call.inputs.values())
        or any(endpoint.shape and endpoint.shape[0] for endpoint in inputs.values())
    ):
        yield call
        return
    for rows in (slice(call.rows // 2), slice(call.rows // 2, None)):
        yield replace(
            call,
            inputs={name: array[rows] for name, array in call.inputs.items()},
            labels=None if call.labels is None else call.labels[rows],
            rows=len(range(call.rows)[rows]),
        )

"""Calibrates on half of the samples, and finds the fastest plan that also passes on the others."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.gate.compare import Reference, Verdict
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.producers import producers_of
from export_pipeline.transforms.precision.int8.calibration import watch
from export_pipeline.transforms.precision.int8.layers import Found
from export_pipeline.transforms.precision.int8.planner import FLOAT, Int8Planner, watched
from export_pipeline.transforms.precision.plan import OpPlan, Plan
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.precision.port import Port
from export_pipeline.transforms.precision.trials import ask, is_by_row, tried
from export_pipeline.transforms.precision.upgrades import Upgrade, add_upgrades, rank_upgrades
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.runner import ModelRunner, first_error
from export_pipeline.transforms.spool import Spool

LEAST_ROWS = 32
_SLACK = 0.04
"""No trial is spent on less than this share of the fastest plan's time."""
_SMALLER_ONLY = "`precision: int8` or `float16` makes the files smaller all the same."


def nothing_to_quantise(left: Sequence[OpPlan]) -> Refused:
    counts = collections.Counter(f"{op.op} ({op.reason.removeprefix(f'{FLOAT}: ')})" for op in left)
    listed = "; ".join(f"{count} {what}" for what, count in counts.most_common(4))
    why = f"Its products stay float32: {listed}." if left else "It has no matmul or convolution."
    return Refused(f"Precision mixed_int8 finds nothing to quantise here. {why} {_SMALLER_ONLY}")


class Int8Search:
    """Trials go in `scratch`."""

    def __init__(self, port: Port, limits: Limits, scratch: Path) -> None:
        self._port, self._limits, self._scratch = port, limits, scratch
        self._trials: list[dict[str, Any]] = []
        self._failures: list[str] = []

    def run(
        self, planner: PrecisionPlanner, found: Found, calls: Sequence[Call]
    ) -> tuple[Plan, dict[str, Any]]:
        """The plan, and a record of how it was found."""
        with ModelRunner.source(self._port.source, self._port.signatures) as source:
            studied, held_out = _halves(calls, source)
            references = self._ask(source, held_out, studied)
        seen = watch(self._port.prepare()[0], watched(found), studied, self._scratch)
        layers = Int8Planner(planner, found, seen)
        if not (fastest := layers.plan()).layers:
            raise nothing_to_quantise(fastest.ops)
        ranked = rank_upgrades(layers.options)
        slack = _SLACK * sum(options[0].bytes for options in layers.options.values())
        has_others = any(
            t.storage == "int8" and t.key not in layers.options for t in fastest.tensors
        )
        for storage in ("int8", "float16") if has_others else ("int8",):
            passes = functools.partial(self._passes, layers, storage, references)
            if (plan := layers.plan(add_upgrades(ranked, [], passes, slack), storage)).layers:
                return plan, {
                    "calibrated_rows": _rows(studied),
                    "confirmed_rows": _rows(held_out),
                    "trials": self._trials,
                }
        lines = ["No plan with an int8 layer passes the gate. The last one tried:"]
        advice = "Loosen that limit if it is good enough, or try `precision: auto` or `float16`."
        raise Refused("\n  ".join([*lines, *self._failures[:3], advice]))

    def _ask(
        self, source: ModelRunner, held_out: Sequence[Call], studied: Sequence[Call]
    ) -> tuple[Reference, Reference]:
        """The source's answers to the rows that are held out, and to all rows."""
        calls = Spool(itertools.chain(held_out, studied))
        if error := first_error(answers := ask(source, calls)):
            raise Refused(f"The source cannot answer the samples, so none can calibrate: {error}")
        producers = producers_of(source.model, source.signatures)
        return (
            Reference(held_out, answers[: len(held_out)], self._limits, producers),
            Reference(calls, answers, self._limits, producers),
        )

    def _passes(
        self,
        layers: Int8Planner,
        storage: str,
        references: tuple[Reference, Reference],
        upgrades: Sequence[Upgrade],
    ) -> bool:
        plan = layers.plan(upgrades, storage)
        with tried(self._port, plan, self._scratch) as result:
            verdict = _judge(result, *references)
        self._failures = verdict.failures
        self._trials.append(
            {
                "fixed_scales": sum(not layer.by_row for layer in plan.layers),
                "run_time_scales": sum(layer.by_row for layer in plan.layers),
                "passed": verdict.passed,
            }
        )
        return verdict.passed


def _judge(result: ModelRunner, held_out: Reference, whole: Reference) -> Verdict:
    answers, kept = result.answers(whole.calls), Spool[Any]()

    def first() -> Iterator[Any]:
        for answer in itertools.islice(answers, len(held_out.calls)):
            kept.append(answer)
            yield answer

    verdict = held_out.judge(first(), hurry=True)
    return whole.judge(itertools.chain(kept, answers), hurry=True) if verdict.passed else verdict


def _halves(calls: Sequence[Call], source: ModelRunner) -> tuple[Spool[Call], Spool[Call]]:
    """Every other row, since samples may be sorted. Failing that, every other request."""
    halves: tuple[Spool[Call], Spool[Call]] = Spool(), Spool()
    turns = collections.Counter[str]()
    for call in (call for call in calls if call.origin and not call.repeated):
        if is_by_row(call, source) and not source.remembers:
            # Calibration checks its ranges across requests, so even one batch must give two.
            parts = (0, slice(0, None, 4)), (0, slice(2, None, 4)), (1, slice(1, None, 2))
            for half, part in parts:
                if (some := call.some_rows(part)).rows:
                    halves[half].append(some)
        else:
            halves[turns[call.signature] % 2].append(call)
            turns[call.signature] += 1
    if (count := _rows(itertools.chain(*halves))) < LEAST_ROWS or not halves[1]:
        have = f"The samples have {count}" + ", in one request" * (count >= LEAST_ROWS)
        raise Refused(
            f"Precision mixed_int8 needs at least {LEAST_ROWS} rows of samples, and does best with "
            f"a few hundred: half set its scales, and the others confirm them. {have}, which is "
            "too few. Add more real rows."
        )
    return halves


def _rows(calls: Iterable[Call]) -> int:
    """Those of the signature that has most. Others may be given the same rows."""
    rows = collections.Counter[str]()
    for call in calls:
        rows[call.signature] += call.rows
    return max(rows.values(), default=0)

"""Holds a traced model to the live function that it was traced from.

The gate runs where the builder never did, so the live answers are recorded first and carried along.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from export_pipeline.transforms.errors import ExportError, brief
from export_pipeline.transforms.gate.compare import Verdict, compare
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.runtime import effects, logs
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError, dense_arrays
from export_pipeline.transforms.runtime.runner import ModelRunner, Outcome
from export_pipeline.transforms.samples.calls import STATEFUL_ROUNDS, Samples, plan_calls
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.savedmodel.model import SavedModel

Functions = Mapping[str, Callable[[dict[str, Any]], Mapping[str, Any]]]


def record_live_answers(
    functions: Functions,
    model: SavedModel,
    samples: Samples,
    label: str | None,
    file: Path,
    encoding: str | None = None,
) -> Path | None:
    """Writes what `functions` answer to the gate's first calls; None if they can answer none.

    The calls change the live state, so `model` must have been saved, and nothing run since.
    """
    signatures = {name: name for name in functions if name in model.signatures}
    if isinstance(samples, Mapping):
        samples = {name: path for name, path in samples.items() if name in signatures}
    ask, is_stateful = functools.partial(_ask, functions), effects.changes_state(model)
    with ModelRunner.source(model.folder) as saved:
        # Trying out inputs on the live functions would move their state on, and they cannot be
        # stopped in a loop that never ends, or kept from files.
        is_risky = is_stateful or effects.has_loops(model) or saved.uses_files
        probes = saved.probes[:1] if is_risky else [ask]
        plan = functools.partial(
            plan_calls, model, signatures=signatures, probes=probes, rounds=STATEFUL_ROUNDS
        )
        try:
            calls = plan(samples, label, encoding=encoding).calls
        except ExportError:  # The samples may be meant for a transform that is not attached yet.
            calls = plan(None, None).calls
        calls = saved.harmless(calls)
    recorded = []
    for call in calls:
        if not isinstance(answer := ask(call), LoaderError):
            recorded.append(logs.predict_log(call.signature, call.inputs, answer))
        elif is_stateful:
            break  # The failed call may have left the state half changed.
    if not recorded:
        return None
    logs.write_logs(file, recorded)
    return file


class LiveAnswers:
    """What `record_live_answers` wrote."""

    def __init__(self, file: Path) -> None:
        recorded = [log.predict_log for log in logs.read_logs(file)]
        self.calls = [
            Call(log.request.model_spec.signature_name, logs.arrays_in(log.request.inputs))
            for log in recorded
        ]
        self._answers = [logs.arrays_in(log.response.outputs) for log in recorded]

    def begin(self, calls: Sequence[Call], signatures: Mapping[str, str]) -> bool:
        """Whether `calls` start with the recorded ones, so that their answers can be reused."""
        return len(calls) >= len(self.calls) and all(
            signatures[call.signature] == own.signature and _equal(call.inputs, own.inputs)
            for call, own in zip(calls, self.calls, strict=False)
        )

    def judge(self, model: SavedModel, outcomes: Sequence[Outcome], limits: Limits) -> Verdict:
        """Compares the traced `model`'s outcomes. Of a random output only the shape can match."""
        random = {name: effects.random_outputs(model, name) for name in model.signatures}
        wanted, got = [], []
        for call, live, outcome in zip(self.calls, self._answers, outcomes, strict=False):
            if isinstance(outcome, LoaderError):
                return Verdict(failures=[f"{call.signature} fails with: {outcome}"])
            wanted.append(_blanked(live, random[call.signature]))
            got.append(_blanked(outcome, random[call.signature]))
        return compare(self.calls, wanted, got, limits)


def _ask(functions: Functions, call: Call) -> Outcome:
    try:
        return dense_arrays(functions[call.signature](dict(call.inputs)))
    except Exception as error:  # It is the user's code, perhaps placed on another machine.
        return LoaderError(brief(error))


def _equal(one: Arrays, other: Arrays) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)


def _blanked(answer: Arrays, names: set[str]) -> Arrays:
    """Keeps only the dtype and the rank of these outputs: even a length may be random."""
    return answer | {
        name: np.empty((0,) * max(answer[name].ndim, 1), answer[name].dtype)
        for name in names & answer.keys()
    }

"""Asks a third model, such as the live version, about the rows that the gate used."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.quality.review import Baseline
from export_pipeline.transforms.gate.quality.scores import Scorer
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.runner import ModelRunner, Outcome
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel

CallsFor = Callable[[SavedModel, Mapping[str, str]], Iterable[Call]]
"""The samples as calls of these signatures of a model. Raises `ExportError` if they fit none."""


_MOST_ROWS_TRIED = 200


class Unanswered(ExportError):
    """The model loads, and answers none of the samples."""


def read_baseline(
    folder: Path,
    title: str,
    source: SavedModel,
    signatures: Mapping[str, str],
    calls_for: CallsFor,
    declared: Mapping[str, str],
) -> Baseline:
    """`signatures` are the result's labelled ones, mapped to their names in `source`."""
    own = _counterparts(signatures, SavedModel(folder))
    scorer, complaint = Scorer(declared), "they fit none of its signatures"
    answered: dict[str, list[bool]] = {}
    with ModelRunner.source(folder, own) as runner:
        if error := runner.load_error("cpp"):
            raise error
        try:
            calls: Iterable[Call] = calls_for(runner.model, own)
        except ExportError:  # The samples name the inputs as the new model does.
            as_asked = calls_for(source, {name: signatures[name] for name in own})
            calls = (_renamed(call, runner) for call in as_asked)
        for call, answer in _answers(calls, runner):
            assert call.labels is not None
            rows = answered.setdefault(call.signature, [])
            rows += [not isinstance(answer, LoaderError)] * len(call.labels)
            if not isinstance(answer, LoaderError):
                scorer.add(call, answer)
                continue
            complaint = str(answer)
            if len(rows) >= _MOST_ROWS_TRIED and not any(map(any, answered.values())):
                break
    if not (masks := {name: np.array(rows) for name, rows in answered.items() if any(rows)}):
        raise Unanswered(complaint)
    return Baseline(title, scorer.readings(), masks)


def _answers(calls: Iterable[Call], runner: ModelRunner) -> Iterator[tuple[Call, Outcome]]:
    """A batch that fails is asked row by row: one id that is new must not hide the rest."""
    for call in calls:
        if (labels := call.labels) is None:
            continue
        answer = runner.attempt(call)
        has_rows = all(array.shape[:1] == labels.shape[:1] for array in call.inputs.values())
        if not isinstance(answer, LoaderError) or not has_rows:
            yield call, answer
            continue
        for row in range(len(labels)):
            single = call.some_rows(slice(row, row + 1))
            yield single, runner.attempt(single)


def _counterparts(names: Iterable[str], model: SavedModel) -> dict[str, str]:
    """Signatures go by name. If none does, the two main ones are paired."""

    def main(among: Iterable[str]) -> list[str]:
        return sorted(among, key=lambda name: (name != "serving_default", name))[:1]

    shared = {name: name for name in names if name in model.signatures}
    return shared or dict(zip(main(names), main(model.signatures), strict=False))


def _renamed(call: Call, runner: ModelRunner) -> Call:
    """The call without the inputs that the model lacks. One on each side is the same, renamed."""
    takes = endpoints(runner.model.signatures[runner.signatures[call.signature]].inputs).keys()
    inputs = {name: value for name, value in call.inputs.items() if name in takes}
    old, new = takes - inputs.keys(), call.inputs.keys() - takes
    if len(old) == len(new) == 1:
        inputs[old.pop()] = call.inputs[new.pop()]
    return replace(call, inputs=inputs)

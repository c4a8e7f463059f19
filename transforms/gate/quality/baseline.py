"""Asks a third model, such as the live version, about the rows that the gate used."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.quality.scores import Readings, Scorer
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel

CallsFor = Callable[[SavedModel, Mapping[str, str]], Sequence[Call]]
"""The samples as calls of these signatures of a model. Raises `ExportError` if they fit none."""


def read_baseline(
    folder: Path,
    source: SavedModel,
    signatures: Mapping[str, str],
    calls_for: CallsFor,
    declared: Mapping[str, str],
) -> Readings:
    """Its readings, under the result's names of signatures. Raises `ExportError` if it has none.

    `signatures` are the result's labelled ones, mapped to their names in `source`.
    """
    own = _counterparts(signatures, SavedModel(folder))
    with ModelRunner.source(folder, own) as runner:
        if error := runner.load_error("cpp"):
            raise error
        try:
            calls: Iterable[Call] = calls_for(runner.model, own)
        except ExportError:  # The samples name the inputs as the new model does.
            as_asked = calls_for(source, {name: signatures[name] for name in own})
            calls = (_renamed(call, runner) for call in as_asked)
        scorer = Scorer(declared)
        for call in calls:
            if call.labels is not None:
                if isinstance(answer := runner.attempt(call), LoaderError):
                    raise LoaderError(f"it cannot answer {call.origin}: {answer}")
                scorer.add(call, answer)
    return scorer.readings()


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

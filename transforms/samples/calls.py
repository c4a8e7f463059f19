"""What the gate asks a model: the samples where they fit, and generated inputs elsewhere."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.effects import changes_state
from export_pipeline.transforms.runtime.loaders import LoaderError, TimedOut
from export_pipeline.transforms.runtime.runner import ModelRunner, Outcome
from export_pipeline.transforms.samples.feeds import read_batches
from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.generated.examples import example_features
from export_pipeline.transforms.samples.generated.generate import Requests, generate
from export_pipeline.transforms.samples.generated.usage import InputUsages
from export_pipeline.transforms.samples.images import FOLDER, ImageTable
from export_pipeline.transforms.samples.specs import Batch, InputSpec, NamesMismatch
from export_pipeline.transforms.savedmodel.endpoints import Arrays, Endpoint, endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.spool import Spool

Samples = str | Path | Mapping[str, str | Path] | None
"""One file for every signature that it fits, or a file by signature."""

STATEFUL_ROUNDS = 3
"""A write shows only in a later call, so a model with state gets at least this many of each."""


Probe = Callable[[Call], Outcome]
"""Tries a call on the source. It raises `LoaderError` if no call could work."""


@dataclass
class CallPlan:
    calls: Sequence[Call] = ()
    """In the order in which to make them: the signatures take turns."""

    generated: dict[str, Requests] = field(default_factory=dict)
    """The signatures that get made-up inputs."""

    unfitted: dict[str, str] = field(default_factory=dict)
    """The signatures that the one sample file does not fit, each with the reason."""

    unchecked: dict[str, str] = field(default_factory=dict)
    """The signatures that accept no generated input, each with its complaint."""

    def refuse_unchecked(self) -> None:
        for signature, complaint in self.unchecked.items():
            raise no_input_accepted(signature, complaint)

    def shifted(self, signatures: Collection[str]) -> Sequence[Call]:
        """The made-up inputs of these signatures, at other sizes and offsets."""
        return Spool(
            Call(name, request, rows=_rows_in(request), shift=shift)
            for name, requests in self.generated.items()
            if name in signatures
            for shift, request in requests.shifted()
        )


def no_input_accepted(signature: str, complaint: object) -> Refused:
    return Refused(
        f"The gate needs samples: {signature} accepts none of the inputs that were generated for "
        f"it ({complaint}). Set `samples: {{{signature}: FILE}}` to a file of real rows, leave it "
        "out of `signatures`, or set `verify: load` to publish without comparing answers."
    )


def make_calls(
    model: SavedModel,
    samples: Samples,
    label: str | None = None,
    signatures: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> Sequence[Call]:
    """Calls that `model` accepts; always the same ones.

    `signatures` maps the names that calls and `samples` use to those in the model's folder.
    """
    with ModelRunner.source(model.folder, signatures) as source:
        plan = plan_calls(
            source.model, samples, label, source.signatures, source.probes, encoding=encoding
        )
    if not samples:
        plan.refuse_unchecked()
    return plan.calls


def plan_calls(
    model: SavedModel,
    samples: Samples,
    label: str | None,
    signatures: Mapping[str, str],
    probes: Sequence[Probe],
    rounds: int | None = None,
    encoding: str | None = None,
) -> CallPlan:
    """Plans at most `rounds` calls for each signature. Later `probes` are fallbacks."""
    planner = _CallPlanner(model, signatures, rounds, encoding)
    sampled = planner.sampled(samples, label)
    turns = [sampled.get(name) or planner.generated(name, probes) for name in sorted(signatures)]
    if changes_state(model):
        turns = [_repeated(calls, STATEFUL_ROUNDS) for calls in turns]
    in_turn = itertools.zip_longest(*(itertools.islice(calls, rounds) for calls in turns))
    planner.plan.calls = Spool(call for turn in in_turn for call in turn if call)
    return planner.plan


class _CallPlanner:
    def __init__(
        self,
        model: SavedModel,
        signatures: Mapping[str, str],
        rounds: int | None,
        encoding: str | None,
    ) -> None:
        self.plan, self._encoding = CallPlan(), encoding
        self._model, self._signatures, self._rounds = model, signatures, rounds
        self._usages = InputUsages(model)
        self._inputs = {
            name: endpoints(model.signatures[own].inputs) for name, own in signatures.items()
        }

    def sampled(self, samples: Samples, label: str | None) -> dict[str, Sequence[Call]]:
        if not samples:
            return {}
        if not isinstance(samples, Mapping):
            return self._fitted(samples, label)
        for name in samples.keys() - self._signatures.keys():
            raise ExportError(
                f"`samples` names the signature {name!r}, which the model does not have. "
                f"Its signatures are: {', '.join(sorted(self._signatures))}."
            )
        return self._labelled_where_possible(samples, label)

    def generated(self, signature: str, probes: Sequence[Probe]) -> Sequence[Call]:
        if not (inputs := self._inputs[signature]):
            return [Call(signature, {})]
        complaints = []
        for probe in probes:
            try:
                requests = generate(self._usages, inputs, _asking(probe, signature))
            except LoaderError as error:
                complaints.append(str(error))
                if isinstance(error, TimedOut):
                    break
            else:
                self.plan.generated[signature] = requests
                return [Call(signature, one, rows=_rows_in(one)) for one in requests.plain()]
        self.plan.unchecked[signature] = complaints[0] if complaints else "none was tried"
        return []

    def _labelled_where_possible(
        self, files: Mapping[str, str | Path], label: str | None
    ) -> dict[str, Sequence[Call]]:
        """Only one of several files needs to hold the label."""
        found, errors = {}, []
        for name, file in files.items():
            try:
                found[name] = self._read(name, file, label)
            except ExportError as error:
                if not label:
                    raise
                errors.append(error)
                found[name] = self._read(name, file, None)
        if len(errors) == len(files):
            raise errors[0]
        return found

    def _fitted(self, file: str | Path, label: str | None) -> dict[str, Sequence[Call]]:
        found, errors = {}, {}
        for name in sorted(self._signatures, key=lambda name: (name != "serving_default", name)):
            try:
                if self._inputs[name]:
                    found[name] = self._read(name, file, label)
            except ExportError as error:
                errors[name] = error
        if not found and not errors:
            raise ExportError(f"No signature takes inputs, so {file} fits none. Remove `samples`.")
        if not found:
            raise min(errors.values(), key=lambda error: isinstance(error, NamesMismatch))
        for name, why in errors.items():
            if calls := self._borrowed(name, found):
                found[name] = calls
            else:
                self.plan.unfitted[name] = str(why)
        return found

    def _borrowed(self, signature: str, found: Mapping[str, Sequence[Call]]) -> Sequence[Call]:
        """An estimator's signatures feed the same tensors under different names."""
        wanted = {name: endpoint.tensor for name, endpoint in self._inputs[signature].items()}
        for other, calls in found.items():
            names = {endpoint.tensor: name for name, endpoint in self._inputs[other].items()}
            if names.keys() == set(wanted.values()):
                return Spool(
                    replace(
                        call,
                        signature=signature,
                        inputs={name: call.inputs[names[t]] for name, t in wanted.items()},
                    )
                    for call in calls
                )
        return []

    def _read(self, signature: str, file: str | Path, label: str | None) -> Sequence[Call]:
        inputs = self._inputs[signature]
        table = open_table(file, [FOLDER], self._encoding) if label == FOLDER else None
        if isinstance(table, ImageTable):
            outputs = endpoints(self._model.signatures[self._signatures[signature]].outputs)
            shapes = (one.shape or () for one in outputs.values() if one.dtype.is_floating)
            table.check_classes([shape[1] or 1 for shape in shapes if len(shape) == 2])
        features = example_features(self._model, self._signatures[signature], self._usages)
        batches = read_batches(file, input_specs(inputs), label, features, encoding=self._encoding)
        return Spool(call_of(signature, b, file) for b in itertools.islice(batches, self._rounds))


def input_specs(inputs: Mapping[str, Endpoint]) -> dict[str, InputSpec]:
    """What `read_batches` needs to know of a signature."""
    return {n: InputSpec(np.dtype(e.dtype.as_numpy_dtype), e.shape) for n, e in inputs.items()}


def call_of(signature: str, batch: Batch, file: str | Path) -> Call:
    if not batch.lines:
        return Call(signature, batch.inputs, batch.labels, _rows_in(batch.inputs), origin=str(file))
    rows, first, last = len(batch.lines), batch.lines[0], batch.lines[-1]
    origin = f"{file}, rows {first} to {last}" if rows > 1 else f"{file}, row {first}"
    return Call(signature, batch.inputs, batch.labels, rows, batch.padding, origin)


def _rows_in(inputs: Arrays) -> int:
    for name, array in inputs.items():
        if array.ndim:
            is_sparse_shape = name.endswith("dense_shape") and array.size
            return int(array[0]) if is_sparse_shape else len(array) - ("row_splits" in name)
    return 1


def _asking(probe: Probe, signature: str) -> Callable[[Arrays], Outcome]:
    return lambda inputs: probe(Call(signature, inputs))


def _repeated(calls: Sequence[Call], least: int) -> Sequence[Call]:
    if len(calls) >= least:
        return calls
    again: Iterator[Call] = (replace(c, labels=None, repeated=True) for c in itertools.cycle(calls))
    return [*calls, *itertools.islice(again, least - len(calls))]

"""Checks a remap: the tokens that it kept, and unknown ones, must answer as they did before."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from export_pipeline.transforms.gate.measures import is_float, widened
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoadedModel, LoaderError
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.samples.calls import plan_calls
from export_pipeline.transforms.samples.generated.examples import example_features
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.weights.new_tokens import is_integer, stray_token, with_words
from export_pipeline.transforms.weights.tokens import Change

_LIMIT = 1e-4
_MOST_TOKENS = 256
_MOST_CALLS = 4
# Characters for private use are in no vocabulary, however a model splits its text.
_UNKNOWN = [chr(0xE000 + n) for n in range(4)]

_Requests = list[tuple[Arrays, Arrays]]
"""The same questions, as put to the old model and to the new."""


@dataclass
class RemapCheck:
    """Asks the remapped model about kept tokens, and then about a new one."""

    before: Path
    change: Change
    rows: dict[int, np.ndarray]
    """For each number of rows that a remapped variable had, where they went."""
    places: dict[str, tuple[int, int]]
    """Each variable's axis and its first token's row."""
    output_shapes: dict[tuple[str, str], tuple[int, ...]] = field(default_factory=dict)
    """By signature and output, a shape that the new model gave."""
    _calls: list[Call] = field(default_factory=list)
    """The generated requests that tokens were put into."""

    def problem(self, after: Path, signatures: Sequence[str] | None) -> str | None:
        if difference := self._difference(after, signatures):
            return f"kept tokens do not answer as they did ({difference})"
        if token := stray_token(after, self.change, self.places, self._calls):
            return f"the new token {token!r} does not reach its row, as when a graph clips ids"
        return None

    def _difference(self, after: Path, signatures: Sequence[str] | None) -> str | None:
        """What `after` answers otherwise, if anything."""
        with ModelRunner.source(self.before) as old, ModelRunner.source(after) as new:
            names = {name: name for name in signatures or old.signatures}
            plan = plan_calls(old.model, None, None, names, old.probes, _MOST_CALLS)
            for name, complaint in plan.unchecked.items():
                return f"signature {name} accepts no generated input, so it is unknown: {complaint}"
            old.unload()  # Planning may have changed its state.
            self._calls = list(plan.calls)
            for name in names:
                own = [call for call in plan.calls if call.signature == name]
                parses = example_features(old.model, name) is not None
                try:
                    problem = self._try_readings(old.load("cpp"), new.load("cpp"), own, parses)
                except LoaderError as error:
                    problem = f"it does not load: {error}"
                if problem:
                    return f"signature {name}: {problem}"
        return None

    def _try_readings(
        self, old: LoadedModel, new: LoadedModel, calls: list[Call], parses: bool
    ) -> str | None:
        """Which input holds the tokens or their ids is not known; one reading has to agree."""
        problems = []
        for requests in self._readings([call.inputs for call in calls], parses):
            try:
                answers = [old.run(calls[0].signature, request) for request, _ in requests]
            except LoaderError:
                continue
            problems.append(self._compare(new, calls[0].signature, requests, answers))
            if not problems[-1]:
                return None
        return problems[0] if problems else "it takes neither tokens nor their ids"

    def _readings(self, requests: list[Arrays], parses: bool) -> Iterator[_Requests]:
        kept = np.flatnonzero(self.change.mapping >= 0)
        tokens = [self.change.new[place] for place in _spread(kept)]
        words = itertools.cycle(_UNKNOWN[:1] + tokens[::-1] + _UNKNOWN[1:])
        worded = [{n: with_words(x, words, parses) for n, x in r.items()} for r in requests]
        yield [(request, request) for request in worded]
        integers = [name for name, array in requests[0].items() if array.dtype.kind in "iu"]
        numbers = [int(token) for token in tokens if is_integer(token)]
        ids = [(numbers, numbers)] if numbers else []
        for rows in self.rows.values():
            new_ids = _spread(np.flatnonzero(rows >= 0))[::-1]
            ids.append((rows[new_ids].tolist(), new_ids.tolist()))
        groups = [[name] for name in integers] + [integers] * (len(integers) > 1)
        for sides, names in itertools.product(ids, groups):
            old, new = (
                [
                    r | {n: np.resize(side, r[n].shape).astype(r[n].dtype) for n in names}
                    for r in worded
                ]
                for side in sides
            )
            yield list(zip(old, new, strict=True))

    def _compare(
        self, new: LoadedModel, signature: str, requests: _Requests, answers: list[Arrays]
    ) -> str | None:
        for (_, request), before in zip(requests, answers, strict=True):
            try:
                after = new.run(signature, request)
            except LoaderError as error:
                return f"it fails: {error}"
            for name, value in before.items():
                self.output_shapes[signature, name] = after[name].shape
                if not any(self._agree(*pair) for pair in self._aligned(value, after[name])):
                    return f"the output {name} differs"
        return None

    def _aligned(self, before: np.ndarray, after: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """The outputs as they are, and the kept columns of each axis that may be the vocabulary."""
        if before.shape == after.shape:
            yield before, after
        for axis, (old_size, new_size) in enumerate(zip(before.shape, after.shape, strict=False)):
            rows = self.rows.get(old_size)
            if rows is not None and len(rows) == new_size:
                kept = before.take(rows[rows >= 0], axis), after.compress(rows >= 0, axis)
                yield kept
                if is_float(before):
                    # A softmax, or its logarithm, now shares out among other tokens.
                    with np.errstate(all="ignore"):
                        yield tuple(x / x.sum(axis, keepdims=True) for x in map(widened, kept))
                        yield tuple(x - x.max(axis, keepdims=True) for x in map(widened, kept))

    def _agree(self, before: np.ndarray, after: np.ndarray) -> bool:
        if before.shape != after.shape:
            return False
        if is_float(before):
            old, new = widened(before), widened(after)
            scale = np.abs(old[np.isfinite(old)]).max(initial=0)
            return bool(np.allclose(new, old, 0, _LIMIT * scale, equal_nan=True))
        if (before == after).all():
            return True
        # A token that is picked may now be a new one, and cannot be one that was dropped.
        if before.dtype == object:
            moved = {token.encode() for token in set(self.change.old) ^ set(self.change.new)}
            return all(
                a == b or a in moved or b in moved
                for a, b in zip(before.flat, after.flat, strict=True)
            )
        return before.dtype.kind in "iu" and any(
            _same_ids(before, after, r) for r in self.rows.values()
        )


def _same_ids(before: np.ndarray, after: np.ndarray, rows: np.ndarray) -> bool:
    if after.min() < 0 or after.max() >= len(rows):
        return False
    return bool(((rows[after] == before) | (rows[after] < 0) | ~np.isin(before, rows)).all())


def _spread(places: np.ndarray) -> np.ndarray:
    count = len(places)
    return places[np.unique(np.linspace(0, count - 1, min(count, _MOST_TOKENS)).astype(int))]

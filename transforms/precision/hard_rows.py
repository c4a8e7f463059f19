"""For `auto`: the few rows that rounding moves most, on which a trial is quick to fail."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from export_pipeline.transforms.gate.compare import Reference
from export_pipeline.transforms.gate.measures import Array, widened
from export_pipeline.transforms.precision.trials import is_by_row
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.savedmodel.endpoints import Arrays

_HARD_ROWS, _HARD_CALLS = 32, 4


@dataclass(frozen=True)
class Request:
    """A call, the source's answer, and how far each float output may be off, in all or by row."""

    call: Call
    answer: Mapping[str, Array]
    ordinary: Mapping[str, Array]
    """The answer's floats, with NaN for masks and infinities."""
    allowed: Mapping[str, Array | float]

    @classmethod
    def at(cls, reference: Reference, position: int) -> "Request":
        """`max_error` holds for it alone, or large answers to others could hide its error."""
        call, answer = reference.calls[position], reference.answers[position]
        assert not isinstance(answer, Exception)
        allowed, ordinary = {}, _ordinary(reference, call, answer)
        for name, values in ordinary.items():
            peak = float(np.nan_to_num(np.abs(values)).max(initial=0))
            allowed[name] = reference.outputs[call.signature, name].error_limit * peak
        return cls(call, answer, ordinary, allowed)

    def strain(self, got: Arrays) -> Array:
        """For each row, its error over what is allowed."""
        worst = np.zeros(self.call.rows)
        for name, allowed in self.allowed.items():
            wanted, values = (self.call.without_padding(a[name]) for a in (self.ordinary, got))
            if wanted.shape != values.shape:
                return worst + np.inf
            rows = self.call.rows if wanted.shape[:1] == (self.call.rows,) else 1
            with np.errstate(all="ignore"):
                gaps = np.abs(widened(values) - wanted)
                gaps = np.where(np.isfinite(wanted), gaps, 0).reshape(rows, wanted.size // rows)
                worst = np.fmax(worst, gaps.max(axis=1, initial=0) / allowed)
        return worst


class HardRows:
    """Keeps track of the rows with the most strain, in memory that does not grow with them."""

    def __init__(self) -> None:
        self._hardest: list[tuple[float, int, int]] = []

    def add(self, position: int, strain: Array) -> None:
        rows = [(float(value), position, row) for row, value in enumerate(strain)]
        self._hardest = heapq.nlargest(_HARD_ROWS, self._hardest + rows)

    def requests(self, reference: Reference, source: ModelRunner) -> Iterator[Request]:
        """The rows in batches of their own. Of calls that cannot be split, the hardest few."""
        whole: dict[int, Request] = {}
        batches: dict[object, list[Request]] = {}
        for _, position, row in self._hardest:
            request = Request.at(reference, position)
            if is_by_row(call := request.call, source):
                inputs = {name: array[row : row + 1].copy() for name, array in call.inputs.items()}
                one = Request(Call(call.signature, inputs), {}, {}, request.allowed)
                batches.setdefault(one.call.form, []).append(one)
            elif len(whole) < _HARD_CALLS:
                whole[position] = request
        yield from whole.values()
        for rows in batches.values():
            first = rows[0]
            inputs = {
                n: np.concatenate([r.call.inputs[n] for r in rows]) for n in first.call.inputs
            }
            call = Call(first.call.signature, inputs, rows=len(rows))
            # A row's answer may depend on the others in its batch, so the source is asked again.
            if not isinstance(answer := source.answer([call])[0], LoaderError):
                allowed = {
                    name: np.array([row.allowed[name] for row in rows])
                    for name in first.allowed
                    if answer[name].shape[:1] == (call.rows,)
                }
                yield Request(call, answer, _ordinary(reference, call, answer), allowed)


def _ordinary(reference: Reference, call: Call, answer: Mapping[str, Array]) -> Arrays:
    outputs = {name: reference.outputs[call.signature, name] for name in answer}
    return {
        n: one.profile.ordinary(widened(answer[n])) for n, one in outputs.items() if one.has_error
    }

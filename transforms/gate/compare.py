"""Judges a result's answers against the source's. Pure: it loads and runs nothing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR
from typing import TYPE_CHECKING, Any

import numpy as np

from export_pipeline.transforms.gate import measures
from export_pipeline.transforms.gate.accuracy import Labelled
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.measures import Array
from export_pipeline.transforms.text import output_name, rounded

if TYPE_CHECKING:
    from export_pipeline.transforms.runtime.call import Call

Answer = Mapping[str, Array]


@dataclass(frozen=True)
class Figure:
    """One output, measured. A figure that does not apply to it is None."""

    signature: str
    output: str
    error: float | None = None
    error_limit: float | None = None
    agreement: float | None = None
    agreement_limit: float | None = None

    @property
    def measured(self) -> bool:
        return self.error is not None or self.agreement is not None


@dataclass
class Verdict:
    figures: list[Figure] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """One sentence each: the output, the figure and the limit that would pass."""

    labelled: Labelled = field(default_factory=Labelled)

    new_non_finite: int = 0
    """How many NaNs and infinities the result gives where the source does not."""

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def accuracy(self) -> dict[str, Any] | None:
        return self.labelled.accuracy()

    @property
    def max_error(self) -> float | None:
        return max((f.error for f in self.figures if f.error is not None), default=None)

    @property
    def min_agreement(self) -> float | None:
        return min((f.agreement for f in self.figures if f.agreement is not None), default=None)


def compare(
    calls: Sequence["Call"], source: Sequence[Answer], result: Sequence[Answer], limits: Limits
) -> Verdict:
    """Compares the answers that two models gave to the same calls, one for each call."""
    by_signature: dict[str, list[tuple[Call, Answer, Answer]]] = {}
    for asked in zip(calls, source, result, strict=True):
        by_signature.setdefault(asked[0].signature, []).append(asked)

    verdict = Verdict()
    for asked in zip(calls, source, result, strict=True):
        verdict.labelled.add(*asked)
    for signature, group in by_signature.items():
        _, before, after = zip(*group, strict=True)
        if mismatches := list(dict.fromkeys(_mismatches(signature, before, after))):
            verdict.failures += mismatches[:5]
            continue
        for output in sorted(before[0]):
            pairs = [(call, wanted[output], got[output]) for call, wanted, got in group]
            is_labelled = (signature, output) in verdict.labelled.classified()
            _Output(signature, output, pairs, limits).judge(verdict, is_labelled)
    verdict.failures += verdict.labelled.failures(limits)
    return verdict


def _mismatches(
    signature: str, source: Sequence[Answer], result: Sequence[Answer]
) -> Iterator[str]:
    for wanted, got in zip(source, result, strict=True):
        if set(wanted) != set(got):
            yield f"{signature} gives the outputs {sorted(got)}, not {sorted(wanted)}."
            continue
        for output, value in wanted.items():
            name, other = output_name(signature, output), got[output]
            if other.dtype != value.dtype:
                yield f"{name} has the dtype {other.dtype}, not {value.dtype}."
            elif other.shape != value.shape:
                yield f"{name} has the shape {list(other.shape)}, not {list(value.shape)}."


class _Output:
    """The values of one output in every call: the source's, and the result's."""

    def __init__(
        self, signature: str, output: str, pairs: list[tuple["Call", Array, Array]], limits: Limits
    ) -> None:
        self._signature, self._output = signature, output
        self._pairs = [(source, result) for _, source, result in pairs]
        # Shares are of real rows: one that pads a fixed batch would count many times.
        self._real = [(call.without_padding(a), call.without_padding(b)) for call, a, b in pairs]
        self._name = output_name(signature, output)
        self._error_limit = limits.error_for(signature, output)
        self._agreement_limit = limits.agreement_for(signature, output)

    def judge(self, verdict: Verdict, is_labelled: bool) -> None:
        error = None
        if measures.is_float(self._pairs[0][0]):
            source, result = map(measures.widened, _joined(self._pairs))
            difference = measures.float_difference(source, result, self._error_limit)
            verdict.failures += self._float_failures(difference, source.size)
            verdict.new_non_finite += difference.new_non_finite
            error, what = difference.error, "top classes"
            same, total = self._top_classes(difference.scale, is_labelled)
        else:
            source, result = _joined(self._real)
            same, total, what = measures.count(source == result), source.size, "values"
        agreement = float(same / total) if total else None
        if agreement is not None and agreement < self._agreement_limit:
            verdict.failures.append(
                f"{self._name} has the source's {what} in {same} of {total} places, an agreement "
                f"of {rounded(agreement, ROUND_FLOOR, 4)}, under the limit of "
                f"{self._agreement_limit:g}; min_agreement: "
                f"{rounded(agreement, ROUND_FLOOR, 4)} would pass."
            )
        verdict.figures.append(
            Figure(
                self._signature,
                self._output,
                error,
                None if error is None else self._error_limit,
                agreement,
                None if agreement is None else self._agreement_limit,
            )
        )

    def _float_failures(self, difference: measures.FloatDifference, size: int) -> Iterator[str]:
        for count, fault in (
            (difference.new_non_finite, "has a NaN or infinity that the source does not give"),
            (difference.lost_non_finite, "is finite where the source gives a NaN or infinity"),
            (difference.changed_masks, "does not have the source's mask value"),
        ):
            if count:
                yield f"{self._name} {fault}, in {count} of {size} places; no limit allows that."
        if difference.error is None or difference.error <= self._error_limit:
            return
        if not difference.scale:
            yield f"{self._name} is not zero, where the source gives only zeros."
            return
        yield (
            f"{self._name} has an error of {difference.error:.3g}, over the limit of "
            f"{self._error_limit:g}; max_error: {rounded(difference.error, ROUND_CEILING, 2)} "
            "would pass."
        )

    def _top_classes(self, scale: float, is_labelled: bool) -> tuple[int, int]:
        pairs = [(measures.widened(a), measures.widened(b)) for a, b in self._real if a.size]
        probabilities = all(measures.is_probabilities(source) for source, _ in pairs)
        if not (probabilities or is_labelled):
            return 0, 0
        counts = [
            measures.top_class_counts(
                measures.class_scores(source, probabilities),
                measures.class_scores(result, probabilities),
                measures.NEAR_TIE * scale,
            )
            for source, result in pairs
        ]
        return sum(same for same, _ in counts), sum(total for _, total in counts)


def _joined(pairs: list[tuple[Array, Array]]) -> list[Array]:
    """All of the source's values as one flat array, and all of the result's."""
    return [np.concatenate([a.reshape(-1) for a in side]) for side in zip(*pairs, strict=True)]

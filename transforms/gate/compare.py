"""Judges a result's answers against the source's, a batch at a time. It loads and runs nothing."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from export_pipeline.transforms.gate.accuracy import Labelled
from export_pipeline.transforms.gate.class_names import with_flips_left_to_scores
from export_pipeline.transforms.gate.kinds import Producer, Producers
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.measures import Array
from export_pipeline.transforms.gate.output import Output
from export_pipeline.transforms.gate.profile import Profile
from export_pipeline.transforms.gate.tally import Figure, Tally
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.samples.files import IMAGES_SIGNATURE
from export_pipeline.transforms.text import output_name

Answer = Mapping[str, Array]
Outcome = Answer | Exception

_MOST_MISMATCHES = 5


@dataclass
class Verdict:
    figures: list[Figure] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """One sentence each: the output, the figure and the limit that would pass."""

    labelled: Labelled = field(default_factory=Labelled)

    new_non_finite: int = 0
    """How many NaNs and infinities the result gives where the source does not."""

    excess: float = 0.0
    """The worst figure of any output, as a multiple of what is allowed."""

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
    calls: Sequence[Call], source: Sequence[Outcome], result: Iterable[Outcome], limits: Limits
) -> Verdict:
    """Compares the answers that two models gave to the same calls, one for each call."""
    return Reference(calls, source, limits).judge(result)


class Reference:
    """The source's answers, studied once for any number of results. Only answered calls count.

    It keeps none of them, so sequences that lie on disk stay there.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        answers: Sequence[Outcome],
        limits: Limits,
        producers: Producers | None = None,
    ) -> None:
        self.calls, self.answers, self.limits = calls, answers, limits
        profiles: dict[tuple[str, str], Profile] = {}
        labelled = Labelled(limits.kinds)
        self.sampled: set[str] = set()
        self.made_up: set[str] = set()
        """Signatures, by where their inputs come from. One that takes none is in neither."""
        for call, answer in self._answered():
            labelled.add(call, answer, answer)
            if call.inputs:
                (self.sampled if call.origin else self.made_up).add(call.signature)
            for key, values in _by_output(call, answer):
                profiles.setdefault(key, Profile(values)).add(values, call.rows)
        for call, answer in self._answered():
            for key, values in _by_output(call, answer):
                profiles[key].pick(values)
        self.outputs = {
            key: Output(
                key,
                profile,
                (producers or {}).get(key, Producer()),
                limits,
                is_labelled=key in labelled.classified(),
                are_real_rows=key[0] not in self.made_up,
            )
            for key, profile in profiles.items()
        }

    def judge(self, answers: Iterable[Outcome], hurry: bool = False) -> Verdict:
        """With `hurry`, it takes no more answers once the result is sure to fail."""
        comparison = Comparison(self)
        for asked in zip(self.calls, self.answers, answers, strict=True):
            comparison.add(*asked)
            if hurry and comparison.is_beyond_hope:
                break
        return comparison.verdict()

    def _answered(self) -> Iterator[tuple[Call, Answer]]:
        for call, answer in zip(self.calls, self.answers, strict=True):
            if not isinstance(answer, Exception):
                yield call, answer


class Comparison:
    """One result against a reference. It takes the calls in any order."""

    def __init__(self, reference: Reference) -> None:
        self._limits = reference.limits
        outputs = reference.outputs.items()
        scored = {signature for (signature, _), output in outputs if output.shows_ties}
        self._tallies = {key: Tally(output, key[0] in scored) for key, output in outputs}
        self._labelled = Labelled(self._limits.kinds)
        self._mismatches: dict[str, str] = {}
        """Each sentence, with its signature."""

    def add(self, call: Call, wanted: Outcome, got: Outcome) -> None:
        if isinstance(wanted, Exception):
            return
        if isinstance(got, Exception):
            self._mismatches[f"{call.signature} fails with: {got}"] = call.signature
        elif mismatches := list(_mismatches(call.signature, wanted, got)):
            self._mismatches |= dict.fromkeys(mismatches, call.signature)
        else:
            self._labelled.add(call, wanted, got)
            if call.signature == IMAGES_SIGNATURE:
                got = with_flips_left_to_scores(wanted, got)
            for key, values in _by_output(call, wanted):
                self._tallies[key].add(values, call.without_padding(got[key[1]]))

    @property
    def is_beyond_hope(self) -> bool:
        return bool(self._mismatches) or any(t.is_beyond_hope for t in self._tallies.values())

    def verdict(self) -> Verdict:
        verdict = Verdict(labelled=self._labelled)
        if self._mismatches:
            verdict.failures += list(self._mismatches)[:_MOST_MISMATCHES]
            verdict.excess = math.inf
        for (signature, _), tally in self._tallies.items():
            if signature not in self._mismatches.values():
                figure, failures, excess = tally.judge()
                verdict.figures.append(figure)
                verdict.failures += failures
                verdict.excess = max(verdict.excess, excess)
                verdict.new_non_finite += tally.new_non_finite
        verdict.failures += self._labelled.failures(self._limits)
        return verdict


def _by_output(call: Call, answer: Answer) -> Iterator[tuple[tuple[str, str], Array]]:
    """Without the rows that pad a fixed batch, which would count many times."""
    for output in sorted(answer):
        yield (call.signature, output), call.without_padding(answer[output])


def _mismatches(signature: str, wanted: Answer, got: Answer) -> Iterator[str]:
    if set(wanted) != set(got):
        yield f"{signature} gives the outputs {sorted(got)}, not {sorted(wanted)}."
        return
    for output, value in wanted.items():
        name, other = output_name(signature, output), got[output]
        if other.dtype != value.dtype:
            yield f"{name} has the dtype {other.dtype}, not {value.dtype}."
        elif other.shape != value.shape:
            yield f"{name} has the shape {list(other.shape)}, not {list(value.shape)}."

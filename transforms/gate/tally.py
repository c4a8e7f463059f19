"""Adds up one result's measures for one output, and words what fails."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR

import numpy as np

from export_pipeline.transforms.gate.decisions import Decisions
from export_pipeline.transforms.gate.kinds import Kind
from export_pipeline.transforms.gate.measures import Array, Finding
from export_pipeline.transforms.gate.numeric import Difference
from export_pipeline.transforms.gate.output import Output
from export_pipeline.transforms.text import rounded


@dataclass(frozen=True)
class Figure:
    """One output, measured. A figure that does not apply to it is None."""

    signature: str
    output: str
    kind: Kind
    rows: int
    usable_rows: int
    error: float | None = None
    error_limit: float | None = None
    agreement: float | None = None
    agreement_limit: float | None = None
    measures: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """The `value` and the `limit` of each further measure. A loosened limit leaves it none."""

    @property
    def measured(self) -> bool:
        return self.error is not None or self.agreement is not None


class Tally:
    """One result's answers for one output, a batch at a time."""

    def __init__(self, output: Output, has_scores: bool) -> None:
        """`has_scores`: an output of its signature shows whether a changed class was a near tie."""
        self._output, profile = output, output.profile
        self._keeps_every_class = output.are_real_rows and (output.shows_ties or not has_scores)
        self._difference = Difference(profile, output.error_limit) if profile.is_float else None
        self._decisions, self._errors = output.decisions(), list(output.errors())
        self._id_columns = output.id_columns()
        self._possible = Decisions() if self._id_columns.size else output.possible_decisions()

    def add(self, source: Array, result: Array) -> None:
        if not source.size:
            return
        with np.errstate(all="ignore"):
            for measure in filter(None, (self._difference, *self._errors)):
                measure.add(source, result)
            if self._id_columns.size:
                source, result = (
                    self._output.profile.table(a)[:, self._id_columns] for a in (source, result)
                )
            for decisions in filter(None, (self._decisions, self._possible)):
                decisions.add(source, result)

    @property
    def error(self) -> float | None:
        return self._difference.error if self._difference and self._output.has_error else None

    @property
    def is_beyond_hope(self) -> bool:
        """Whether it fails, whatever the batches still to come hold."""
        has_faults = bool(self._difference and any(self._difference.faults()))
        is_outvoted = self._decisions and self._decisions.cannot_reach(
            self._output.agreement_limit, self._output.profile
        )
        return has_faults or bool(is_outvoted) or (self.error or 0) > self._output.error_limit

    @property
    def new_non_finite(self) -> int:
        return self._difference.new_non_finite if self._difference else 0

    def judge(self) -> tuple[Figure, list[str], float]:
        """The figures, a sentence for each failure, and the worst figure over its limit."""
        output, profile = self._output, self._output.profile
        main, further = list(self._main_findings()), list(self._further_findings())
        applied = [*main, *(one for one in further if one.setting not in output.loose)]
        failures = list(self._difference.faults()) if self._difference else []
        excess = np.inf if failures else max((one.excess for one in applied), default=0.0)
        for setting in () if failures else ("max_error", "min_agreement"):  # None would pass.
            if failed := [one for one in applied if one.setting == setting and one.excess > 1]:
                failures.append(self._complaint(failed, is_main=failed[-1] in main))
        agreement = self._decisions.agreement if self._decisions else None
        figure = Figure(
            *output.key,
            output.kind,
            profile.rows,
            profile.usable_rows,
            self.error,
            None if self.error is None else output.error_limit,
            agreement,
            None if agreement is None else output.agreement_limit,
            {
                one.name: {"value": one.value, "limit": one.limit if one in applied else None}
                for one in further
            },
        )
        return figure, [f"{output.name} {failure}" for failure in failures], excess

    def _main_findings(self) -> Iterator[Finding]:
        """Those that `max_error` and `min_agreement` bound."""
        output = self._output
        if (error := self.error) is not None:
            yield Finding(
                "error", error, output.error_limit, "max_error", f"has an error of {error:.3g}"
            )
        if self._decisions and self._decisions.total:
            limit = output.agreement_limit
            is_default = limit < output.limits.agreement_for(*output.key)
            if is_default:  # Among a few lists, one item is a large share.
                limit = min(limit, (self._decisions.total - 1) / self._decisions.total)
            yield _agreement("agreement", self._decisions, limit, "min_agreement")

    def _further_findings(self) -> Iterator[Finding]:
        output, limits = self._output, self._output.limits
        for errors in self._errors:
            yield from errors.findings()
        if self._decisions:
            least = limits.default_agreement
            if output.kind == "ranking":
                least = max(least, limits.agreement_for(*output.key))
            findings = list(self._decisions.findings(least, output.class_name))
            yield from findings
            if self._keeps_every_class and all(one.excess <= 1 for one in findings):
                yield from self._decisions.lost_class(output.class_name)
        if self._possible and self._possible.total and "min_agreement" not in output.loose:
            if self._id_columns.size:
                name, limit = "equal_ids", limits.default_agreement
            else:
                name, limit = "top_classes", output.possible_limit(self._possible.total)
            yield _agreement(name, self._possible, limit, "max_error")

    def _complaint(self, failed: list[Finding], is_main: bool) -> str:
        """One sentence for all that one key would let through. `is_main`: only its own figure."""
        output, limits, finding = self._output, self._output.limits, failed[0]
        if finding.name == "error" and not output.profile.peak:
            return "is not zero, where the source gives only zeros."
        if finding.setting == "max_error":
            least = 0 if is_main else limits.default_error * 1.01
            passing = rounded(max(self.error or 0, least), ROUND_CEILING, 2)
        else:
            most = 1 if is_main else min(limits.default_agreement - 0.01, output.agreement_limit)
            agreement = self._decisions.agreement if self._decisions else None
            passing = rounded(min(agreement or 0, round(most, 6)), ROUND_FLOOR, 4)
        text = ", and ".join(
            f"{one.text}, {'under' if one.is_share else 'over'} the limit of {one.limit:.4g}"
            for one in failed[:2]
        )
        text += f"; {finding.setting}: {passing} would pass."
        return (
            text if is_main else f"{text} It was judged as {output.kind}; `outputs` changes that."
        )


def _agreement(name: str, decisions: Decisions, limit: float, setting: str) -> Finding:
    share = decisions.same / decisions.total
    text = (
        f"has the source's {decisions.what} in {decisions.same} of {decisions.total} places, an "
        f"agreement of {rounded(share, ROUND_FLOOR, 4)}"
    )
    return Finding(name, share, limit, setting, text, is_share=True)

"""Judges a result's quality on all rows and on each slice of them, beside its baseline's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.measures import Array
from export_pipeline.transforms.gate.quality.catalogue import METRICS
from export_pipeline.transforms.gate.quality.judging import LEVEL, Measured, figures_of, measure
from export_pipeline.transforms.gate.quality.metrics import skill
from export_pipeline.transforms.gate.quality.predictions import (
    Prediction,
    by_metric,
    predictions_in,
)
from export_pipeline.transforms.gate.quality.readers import MOST_SCORES
from export_pipeline.transforms.gate.quality.scores import Readings, Scores
from export_pipeline.transforms.text import listing

FEWEST_IN_A_SLICE = 20
_FEWEST_FOR_A_CLEAR_LOSS = 10


ColumnsFor = Callable[[str], Mapping[str, Array]]
"""Gives, for a signature, each row's value in each column of `slices`."""


@dataclass(frozen=True)
class Baseline:
    title: str
    readings: Readings
    answered: dict[str, Array]
    """For each signature, marks the rows that it answers. The readings are of those."""


@dataclass
class Review:
    """The figures are the main signature's. Every signature that predicts the labels is judged."""

    quality: dict[str, Any] = field(default_factory=dict)
    slices: list[dict[str, Any]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    slice_warnings: list[str] = field(default_factory=list)
    """These quote the samples."""


def review(
    scores: Scores, baseline: Baseline | None, limits: Limits, columns_for: ColumnsFor
) -> Review:
    """Rows that the baseline cannot answer count for all but the comparison with it."""
    if not baseline or all(rows.all() for rows in baseline.answered.values()):
        return _Judge(limits, baseline).run(scores, columns_for)
    answered = baseline.answered
    whole = _Judge(limits, None).run(scores, columns_for)
    shared = _Judge(limits, baseline, only_live=True).run(
        scores.of(answered),
        lambda name: {column: all_[answered[name]] for column, all_ in columns_for(name).items()},
    )
    rows = min(answered.values(), key=np.mean)
    gap = (
        f"Only {rows.sum():,} of the {len(rows):,} rows get an answer from {baseline.title}. It "
        "was compared on those, and the figures shown are of those."
    )
    refused = [(one["column"], one["value"]) for one in whole.slices if one["passed"] is False]
    for one in shared.slices:
        one["passed"] = False if (one["column"], one["value"]) in refused else one["passed"]
    failures = whole.failures + shared.failures
    return replace(shared, failures=failures, warnings=[gap, *shared.warnings])


def _refuse_idle_limits(limits: Limits, metrics: set[str]) -> None:
    """A limit that nothing is held to would pass every model."""
    named = {f"`quality` limits {metric}": {metric} for metric in limits.quality}
    if limits.max_accuracy_drop is not None:
        named["`max_accuracy_drop` limits the accuracy"] = {"accuracy", "hit_rate"}
    for setting, needed in named.items():
        if needed & metrics:
            continue
        why = f"The outputs and labels give {', '.join(m for m in METRICS if m in metrics)}"
        if not metrics:
            why = "No output predicts the labels"
        elif "accuracy" in metrics and needed & {"auc", "log_loss"}:
            why += f"; log_loss needs probabilities or logits, and auc at most {MOST_SCORES} scores"
        raise Refused(
            f"{setting}, which does not fit this model. {why}. Limit another metric, correct "
            "`label`, or say in `outputs` what the output is."
        )


class _Judge:
    def __init__(self, limits: Limits, baseline: Baseline | None, only_live: bool = False) -> None:
        self._limits, self._baseline, self._only_live = limits, baseline, only_live
        self.review, self._title = Review(), baseline.title if baseline else ""

    def run(self, scores: Scores, columns_for: ColumnsFor) -> Review:
        baseline = self._baseline
        signatures = by_metric(predictions_in(scores, baseline.readings if baseline else None))
        _refuse_idle_limits(self._limits, {metric for chosen in signatures for metric in chosen})
        for chosen in signatures:
            measured = self._all_rows(chosen)
            slices = self._slices(chosen, columns_for(next(iter(chosen.values())).signature))
            if chosen is signatures[0]:
                self.review.quality, self.review.slices = figures_of(measured), slices
        if baseline:
            self._account_for(baseline, is_measured=bool(signatures))
        return self.review

    def _all_rows(self, chosen: Mapping[str, Prediction]) -> dict[str, Measured]:
        measured = measure(chosen)
        self.review.failures += self._failures(measured, self._limits)
        if undefined := [metric for metric, one in measured.items() if not one.estimates]:
            is_limited = self._limits.quality.keys() & undefined
            problem = (
                f"The labels hold one class only, so there is no {' or '.join(undefined)}. "
                "Give samples of every class."
            )
            sentences = self.review.failures if is_limited else self.review.warnings
            sentences += [problem] * (problem not in sentences)
        return measured

    def _slices(
        self, chosen: Mapping[str, Prediction], columns: Mapping[str, Array]
    ) -> list[dict[str, Any]]:
        rows = next(iter(chosen.values())).sides["result"].rows
        if any(len(values) != rows for values in columns.values()):
            raise Refused("`slices` needs one value for each label. Give every row both.")
        sizes = {
            (column, str(value)): int(size)
            for column, values in columns.items()
            for value, size in zip(*np.unique(values, return_counts=True), strict=True)
        }
        # Of many slices, some would look worse by chance, so their intervals hold together.
        judged = sum(size >= _FEWEST_FOR_A_CLEAR_LOSS for size in sizes.values())
        level, records = 1 - (1 - LEVEL) / max(judged, 1), []
        gaps: dict[tuple[str, str], list[str]] = {}
        for (column, value), size in sizes.items():
            record = {"column": column, "value": value, "rows": size, "passed": None, "quality": {}}
            records.append(record)
            inside, measured = columns[column] == value, {}
            if size >= _FEWEST_FOR_A_CLEAR_LOSS:
                measured = measure({name: one.of(inside) for name, one in chosen.items()}, level)
            failures = self._failures(measured, self._limits)
            # In a small slice, chance alone breaks limits. Only a clear loss counts there.
            if size < FEWEST_IN_A_SLICE and not (failures and self._failures(measured, Limits())):
                why = f"too small to judge, with under {FEWEST_IN_A_SLICE} rows"
                gaps.setdefault((column, why), []).append(value)
                continue
            self.review.failures += [f"Where {column} is {value!r}: {text}" for text in failures]
            record |= {"passed": not failures, "quality": figures_of(measured)}
            for metric in self._limits.quality:
                if metric in measured and not measured[metric].estimates:
                    why = f"not judged by {metric}, with labels of one class only"
                    gaps.setdefault((column, why), []).append(value)
        for (column, why), values in gaps.items():
            warning = f"Slices of {column} that are {why}: {listing(values)}. Add rows to them."
            self.review.slice_warnings += [warning] * (warning not in self.review.slice_warnings)
        return records

    def _account_for(self, baseline: Baseline, is_measured: bool) -> None:
        """Says so where the result could not be held to the baseline."""
        quality = self.review.quality
        measured = {metric for metric, one in quality.items() if one["result"] is not None}
        lacking = {metric for metric in measured if quality[metric]["live"] is None}
        limited = {m for m, bounds in self._limits.quality.items() if "worse_than_live" in bounds}
        readings = (one for by_reader in baseline.readings.values() for one in by_reader.values())
        if not is_measured and any(one.fits and skill(one) > 0.5 for one in readings):
            self.review.failures.append(
                f"No output of the result predicts the labels, as one of {self._title} does; "
                "baseline: none would pass."
            )
        elif lacking and (lacking == measured or lacking & limited):
            self.review.warnings.append(
                f"The outputs of {self._title} give no {' or '.join(sorted(lacking))} on these "
                "labels, so the result was not compared with it there."
            )

    def _failures(self, measured: Mapping[str, Measured], limits: Limits) -> list[str]:
        each = (one.failures(limits, self._title, self._only_live) for one in measured.values())
        return [text for failures in each for text in failures]

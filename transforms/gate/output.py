"""Chooses the measures that fit one output, from what the source answers."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.decisions import (
    NEAR_TIE,
    Decisions,
    Flags,
    Overlap,
    TopClasses,
)
from export_pipeline.transforms.gate.kinds import (
    EXACT_OPS,
    FEWEST_FEATURES,
    Kind,
    Producer,
    choose_kind,
    columns_compete,
)
from export_pipeline.transforms.gate.limits import Limits, for_output
from export_pipeline.transforms.gate.measures import Array, class_scores
from export_pipeline.transforms.gate.numeric import (
    Amounts,
    ColumnErrors,
    Cosines,
    SmallColumns,
    Spreads,
)
from export_pipeline.transforms.gate.profile import Profile
from export_pipeline.transforms.text import output_name

_ROOM = 5
"""A list's last item, or a vector's largest, has a near tie far more often than a top class has."""
_ROUND_WIDTH = 32
_LARGEST_CLASS_NUMBER = 1000


class Output:
    """What the source's answers say about one output: its kind, its scales and its limits."""

    def __init__(
        self,
        key: tuple[str, str],
        profile: Profile,
        producer: Producer,
        limits: Limits,
        is_labelled: bool,
        are_real_rows: bool,
    ) -> None:
        self.key, self.name, self.profile, self.limits = key, output_name(*key), profile, limits
        self._producer, self.are_real_rows = producer, are_real_rows
        self.error_limit, self.loose = limits.error_for(*key), limits.loosened_for(*key)
        declared = for_output(limits.kinds, *key)
        if declared not in (None, "ids", "ranking") and not profile.is_real:
            raise ExportError(
                f"{self.name} holds no floats, so it cannot be {declared}. In `outputs`, call it "
                "ids or ranking."
            )
        self.is_declared = bool(declared)
        self.kind: Kind = declared or choose_kind(key[1], profile, producer, is_labelled)
        if self._holds_float_ids and not declared and "max_error" in self.loose:
            self.kind = "values"  # The user has said how far these numbers may move.
        self.agreement_limit = limits.agreement_for(*key)
        if self.kind == "ranking":
            self.agreement_limit = limits.agreement_for(*key, self._roomy_agreement)
        is_guessed = self.kind in ("logits", "multilabel") and not (declared or is_labelled)
        if is_guessed and "max_error" in self.loose and not limits.agreement_for(*key, 0):
            self.agreement_limit = 0.0  # Nobody has called these numbers decisions but us.
            self.loose.add("min_agreement")

    @property
    def shows_ties(self) -> bool:
        return self.kind in ("probabilities", "logits", "multilabel")

    @property
    def has_error(self) -> bool:
        """How far apart two ids are means nothing."""
        return self.profile.is_float and not self._holds_float_ids

    def decisions(self) -> Decisions | None:
        profile, kind = self.profile, self.kind
        if kind == "ranking":
            return Overlap(ranks_scores=self.has_error)
        if kind == "ids":
            are_flags = profile.are_flags and profile.rank == 2 and profile.columns > 1
            return Flags(profile.columns, 0.5, 0) if are_flags else Decisions()
        if kind == "multilabel":
            threshold = 0.5 if profile.are_fractions else 0.0
            return Flags(profile.columns, threshold, NEAR_TIE * min(profile.peak / 2, 2))
        if kind == "probabilities":
            return TopClasses(NEAR_TIE * profile.peak, are_probabilities=True)
        return TopClasses(self._margin, are_probabilities=False) if kind == "logits" else None

    def possible_decisions(self) -> Decisions | None:
        """Nothing tells a bare linear head from logits."""
        profile = self.profile
        is_head = self._producer.ops == {"product"} and profile.rank in (2, 3)
        is_one_logit = profile.is_one_per_row and (profile.sample < 0).any()
        may_be_logits = is_head and (is_one_logit or columns_compete(profile))
        if self.kind == "values" and not self.is_declared and may_be_logits:
            return TopClasses(self._margin, are_probabilities=False)
        return None

    def possible_limit(self, places: int) -> float:
        """For `possible_decisions`. Embeddings come in round widths, and decide nothing."""
        if self.profile.columns % _ROUND_WIDTH:
            return self.limits.default_agreement
        return min(self._roomy_agreement, (places - 1) / places)

    def id_columns(self) -> Array:
        """Those of an output of values that hold ids, as in rows of [item, score]."""
        sample, producer = self.profile.sample, self._producer
        is_joined = producer.ops & EXACT_OPS and not producer.rounds
        if self.kind != "values" or self.is_declared or not is_joined or not sample.size:
            return np.empty(0, int)
        return np.flatnonzero(
            (sample == np.round(sample)).all(axis=0) & (np.ptp(sample, axis=0) > 0)
        )

    def errors(self) -> Iterator[Amounts | ColumnErrors | Cosines | SmallColumns]:
        profile, limit = self.profile, self.limits.typical_error
        if not self.has_error or not profile.peak or not profile.sample.size:
            return
        if self.kind == "embedding":
            yield Cosines(profile, limit)
        elif self.kind == "values":
            yield ColumnErrors(profile, self._spreads, limit, has_worst=True)
            if self._spreads.is_borrowed.any():
                yield SmallColumns(profile, self._spreads, limit)
            # Among many features, one may well sit near zero in most rows, as for padding.
            if len(self._spreads.scales) < FEWEST_FEATURES:
                yield Amounts(profile, self._spreads, limit)
        # Of many classes most are near zero, where their own spread means nothing.
        elif self.kind != "probabilities" or profile.columns <= 2:
            yield ColumnErrors(profile, self._spreads, limit, has_worst=False)

    def class_name(self, value: Any, rank: int) -> str:
        """Any other value might be one of the samples', which the model only passes on."""
        is_number = isinstance(value, int | float) and abs(value) < _LARGEST_CLASS_NUMBER
        if self.kind == "ids" and not is_number and self._producer.ops != {"stored"}:
            return f"the class that is number {rank + 1} by frequency"
        return f"class {value.decode(errors='replace') if isinstance(value, bytes) else value!r}"

    @property
    def _roomy_agreement(self) -> float:
        return round(max(1 - _ROOM * (1 - self.limits.default_agreement), 0), 6)

    @property
    def _holds_float_ids(self) -> bool:
        is_list = self.kind == "ranking" and self.profile.are_whole
        return self.profile.is_real and (self.kind == "ids" or is_list)

    @property
    def _is_on_one_scale(self) -> bool:
        return self.kind != "values" and not self._is_chances

    @property
    def _is_chances(self) -> bool:
        return self.kind in ("probabilities", "multilabel") and self.profile.are_fractions

    @functools.cached_property
    def _spreads(self) -> Spreads:
        sample = self.profile.sample
        sample = sample.reshape(-1, 1) if self._is_on_one_scale else sample
        spreads = Spreads(sample, self.profile.peak, self.are_real_rows)
        return spreads.as_chances() if self._is_chances else spreads

    @functools.cached_property
    def _margin(self) -> float:
        """Neither an outlier nor an offset common to all logits may make every row a near tie."""
        if not (sample := self.profile.sample.reshape(-1, self.profile.columns)).size:
            return 0.0
        if self.kind == "logits" and self.profile.columns > 1:
            sample = sample - np.nanmean(sample, axis=1, keepdims=True)
        sizes = np.nanmax(np.abs(class_scores(sample, probabilities=False)), axis=1)
        return NEAR_TIE * min(2 * float(np.quantile(sizes, 0.9)), self.profile.peak)

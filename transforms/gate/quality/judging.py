"""Holds a result to the limits on its metrics, to its source and to the live version."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR
from typing import Any

from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.quality.catalogue import MAIN_METRIC, METRICS
from export_pipeline.transforms.gate.quality.metrics import Estimate, can_measure, estimate, spread
from export_pipeline.transforms.gate.quality.predictions import Prediction
from export_pipeline.transforms.text import output_name, rounded

LEVEL = 0.95
_POINT, _SHARE_OF_ERROR = 0.01, 0.02
# Against labels that a model hits exactly, any rounding would be an infinite share of its error.
_SHARE_OF_SPREAD = 0.001
# A row of many flags is hardly ever all right, so a ruined model may lose no `accuracy`.
_ALWAYS_JUDGED = {*MAIN_METRIC.values(), "flag_accuracy"}


@dataclass(frozen=True)
class Measured:
    """One metric of one output, for each side. `level` is the confidence of its intervals."""

    metric: str
    prediction: Prediction
    estimates: dict[str, Estimate]
    level: float

    def to_json(self) -> dict[str, Any]:
        """Each interval is of the result's value minus that side's."""
        values = {side: one.value for side, one in self.estimates.items()}
        intervals = {side: self._interval("result", side) for side in values if side != "result"}
        where = {"signature": self.prediction.signature, "output": self.prediction.output}
        return (
            dict.fromkeys(("result", "source", "live"))
            | values
            | where
            | {"intervals": {side: list(ends) for side, ends in intervals.items() if ends}}
        )

    def failures(self, limits: Limits, live: str, only_live: bool = False) -> Iterator[str]:
        """Sentences that give the figure, and the setting with which it would pass."""
        if self.estimates and not only_live:
            yield from self._out_of_bounds(limits.quality.get(self.metric, {}))
            yield from self.losses("source", "its source", limits)
        if "live" in self.estimates:
            yield from self.losses("live", live, limits)

    def losses(self, side: str, title: str, limits: Limits) -> Iterator[str]:
        """A limit of the user's takes the place of the default: that it is not clearly worse."""
        metric, key, loss = self.metric, f"worse_than_{side}", self._loss("result", side)
        setting = f"quality: {{{metric}: {{{key}: %s}}}}"
        allowed = {setting: limits.quality.get(metric, {}).get(key)}
        if side == "source" and metric in ("accuracy", "flag_accuracy", "hit_rate"):
            allowed[setting := "max_accuracy_drop: %s"] = limits.max_accuracy_drop
        faults = {
            written: f"over the limit of {limit:g}"
            for written, limit in allowed.items()
            if limit is not None and self._exceeds(loss, limit)
        }
        is_default = all(limit is None for limit in allowed.values())
        if metric == "flag_accuracy" and key in limits.quality.get("accuracy", {}):
            is_default = False
        if is_default and self._is_clearly_worse("result", side) and not self._is_accepted(side):
            low, high = sorted(map(abs, self._interval("result", side) or ()))
            interval = f"{self.level * 100:.4g}% interval {low:.3g} to {high:.3g}"
            faults[setting] = f"which is more than chance ({interval})"
        old, new = (self._shown(self.estimates[one].value) for one in (side, "result"))
        for written, fault in faults.items():
            yield (
                f"{self._name} is worse than {title}: {metric} goes from {old} to {new}, a loss of "
                f"{loss:.3g}, {fault}; {written % rounded(loss, ROUND_CEILING, 2)} would pass."
            )

    def _out_of_bounds(self, bounds: Mapping[str, float]) -> Iterator[str]:
        value = self.estimates["result"].value
        for key, sign, side, rounding in (
            ("at_least", -1, "under", ROUND_FLOOR),
            ("at_most", 1, "over", ROUND_CEILING),
        ):
            if key in bounds and self._exceeds(sign * value, sign * bounds[key]):
                yield (
                    f"{self._name} has {self.metric} {self._shown(value)}, {side} the limit of "
                    f"{bounds[key]:g}; quality: {{{self.metric}: {{{key}: "
                    f"{rounded(value, rounding, 3)}}}}} would pass."
                )

    def _is_clearly_worse(self, side: str, than: str) -> bool:
        if self.metric not in _ALWAYS_JUDGED or not (ends := self._interval(side, than)):
            return False
        margin = _POINT
        if self.metric == "mae":
            floor = _SHARE_OF_SPREAD * spread(self.prediction.sides[than])
            margin = max(_SHARE_OF_ERROR * self.estimates[than].value, floor)
        return not ends[0] <= 0 <= ends[1] and self._exceeds(self._loss(side, than), margin)

    def _is_accepted(self, side: str) -> bool:
        """Whether all that is clearly lost is lost in the port, which has limits of its own."""
        is_ports = side == "live" and self._is_clearly_worse("result", "source")
        return is_ports and not self._is_clearly_worse("source", "live")

    def _loss(self, side: str, than: str) -> float:
        difference = self.estimates[side].value - self.estimates[than].value
        return -difference if METRICS[self.metric].is_share else difference

    def _interval(self, side: str, than: str) -> tuple[float, float] | None:
        return self.estimates[side].interval_from(self.estimates[than], self.level)

    def _exceeds(self, figure: float, limit: float) -> bool:
        """By more than float32's rounding of the metric."""
        slack = 1e-6 * self.estimates["result"].value
        return figure > limit and not math.isclose(figure, limit, abs_tol=slack)

    def _shown(self, value: float) -> str:
        return f"{value:.4f}" if METRICS[self.metric].is_share else f"{value:.4g}"

    @property
    def _name(self) -> str:
        return output_name(self.prediction.signature, self.prediction.output)


def measure(chosen: Mapping[str, Prediction], level: float = LEVEL) -> dict[str, Measured]:
    """Each metric on its output. One that the labels leave undefined has no estimates."""
    measured = {}
    for metric, prediction in chosen.items():
        estimates = {
            side: found
            for side, reading in prediction.sides.items()
            if can_measure(metric, reading) and (found := estimate(metric, reading))
        }
        is_defined = {"result", "source"} <= estimates.keys()
        measured[metric] = Measured(metric, prediction, estimates if is_defined else {}, level)
    return measured


def figures_of(measured: Mapping[str, Measured]) -> dict[str, Any]:
    return {metric: one.to_json() for metric, one in measured.items()}

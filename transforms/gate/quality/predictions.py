"""Chooses the outputs that predict the labels, and lines up each model's reading of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from export_pipeline.transforms.gate.measures import Array
from export_pipeline.transforms.gate.quality.catalogue import MAIN_METRIC, METRICS, Task
from export_pipeline.transforms.gate.quality.metrics import can_measure, estimate, skill
from export_pipeline.transforms.gate.quality.scores import Reading, Readings, Scores


@dataclass(frozen=True)
class Prediction:
    """One output's readings on the same rows, by side: `result`, `source` and perhaps `live`."""

    signature: str
    output: str
    sides: dict[str, Reading]

    @property
    def task(self) -> Task:
        return self.sides["result"].task

    def of(self, rows: Array) -> "Prediction":
        return replace(self, sides={side: one.of(rows) for side, one in self.sides.items()})


def predictions_in(scores: Scores, live: Readings | None = None) -> list[Prediction]:
    """The outputs with which the source or the live version predicts the labels, best first.

    Logits, probabilities and class ids of one head are all among them; an embedding is not.
    """
    live, found = live or {}, []
    for output, readings in scores.source.items():
        for name, source in readings.items():
            result = scores.result.get(output, {}).get(name)
            served = _first(live.get(output, {}).values(), source)
            # The live version shows which output is meant where a retrain has ruined it.
            if result and (witnesses := [one for one in (source, served) if one and one.fits]):
                sides = {"result": result, "source": source} | ({"live": served} if served else {})
                found.append((max(map(skill, witnesses)), Prediction(*output, sides)))
                break
    best = max((worth for worth, _ in found), default=0)
    kept = sorted((one for worth, one in found if worth >= min(best, best / 2)), key=_order)
    if any("live" in one.sides for one in kept):
        return kept
    return [_with_stand_in(one, live) for one in kept]


def by_metric(predictions: Sequence[Prediction]) -> list[dict[str, Prediction]]:
    """For each signature, the main one first: the output on which each metric is measured."""
    signatures: dict[str, dict[str, Prediction]] = {}
    for metric in METRICS:
        for one in predictions:
            if all(can_measure(metric, one.sides[side]) for side in ("result", "source")):
                signatures.setdefault(one.signature, {}).setdefault(metric, one)
    return [signatures[name] for name in sorted(signatures, key=lambda s: s != "serving_default")]


def _first(readings: Iterable[Reading], like: Reading) -> Reading | None:
    alike = [one for one in readings if (one.task, one.rows) == (like.task, like.rows)]
    return next((one for one in alike if one.fits), alike[0] if alike else None)


def _with_stand_in(prediction: Prediction, live: Readings) -> Prediction:
    """The live version has other names for its outputs, so its best one is taken."""
    firsts = (
        _first(readings.values(), prediction.sides["source"])
        for (signature, _), readings in live.items()
        if signature == prediction.signature
    )
    best = max((one for one in firsts if one and one.fits), key=skill, default=None)
    return replace(prediction, sides=prediction.sides | {"live": best}) if best else prediction


def _order(prediction: Prediction) -> tuple[bool, bool, float, float]:
    """Outputs that clients use come first. Of equally good ones, that which has lost most.

    One that has lost half its skill must not hide behind a better one.
    """
    live = prediction.sides.get("live")
    is_ruined = live and skill(live) > max(2 * skill(prediction.sides["result"]), 0.1)
    metric = MAIN_METRIC[prediction.task]
    sign = 1 if METRICS[metric].is_share else -1
    estimates = {side: estimate(metric, reading) for side, reading in prediction.sides.items()}
    values = {side: sign * one.value for side, one in estimates.items() if one}
    now = values.pop("result")
    return "live" not in values, not is_ruined, -max(values.values()), now

"""What a port costs on labelled samples."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.measures import Array
from export_pipeline.transforms.gate.quality.judging import Measured, figures_of, measure
from export_pipeline.transforms.gate.quality.metrics import by_class
from export_pipeline.transforms.gate.quality.predictions import (
    Prediction,
    by_metric,
    predictions_in,
)
from export_pipeline.transforms.gate.quality.scores import Output, Scorer, Scores
from export_pipeline.transforms.runtime.call import Call


class Labelled:
    """Takes all answers of a source and its result, and is then asked about them.

    It is true if some output predicts the labels. `declared` is the user's `outputs`.
    """

    def __init__(self, declared: Mapping[str, str] | None = None) -> None:
        self._source, self._result = Scorer(declared), Scorer(declared)

    def add(self, call: Call, source: Mapping[str, Array], result: Mapping[str, Array]) -> None:
        self._source.add(call, source)
        self._result.add(call, result)

    def __bool__(self) -> bool:
        return bool(self._predictions)

    @cached_property
    def scores(self) -> Scores:
        return Scores(self._source.readings(), self._result.readings())

    def classified(self) -> set[Output]:
        """The outputs that predict class labels."""
        return {(p.signature, p.output) for p in self._predictions if p.task == "classification"}

    def failures(self, limits: Limits) -> list[str]:
        found = (one for metrics in self._measured for one in metrics.values() if one.estimates)
        return [text for one in found for text in one.losses("source", "its source", limits)]

    def quality(self) -> dict[str, Any]:
        """The main signature's figures, by metric."""
        return figures_of(self._measured[0]) if self._measured else {}

    def accuracy(self) -> dict[str, Any] | None:
        """Both accuracies of the main signature, and the result's figures by class."""
        if not (one := next((m["accuracy"] for m in self._measured if "accuracy" in m), None)):
            return None
        prediction, result = one.prediction, one.prediction.sides["result"]
        return {
            "signature": prediction.signature,
            "output": prediction.output,
            "rows": int(result.entries["count"].sum()),
            **{side: found.value for side, found in one.estimates.items()},
            **by_class(result),
        }

    @cached_property
    def _predictions(self) -> list[Prediction]:
        return predictions_in(self.scores)

    @cached_property
    def _measured(self) -> list[dict[str, Measured]]:
        return list(map(measure, by_metric(self._predictions)))

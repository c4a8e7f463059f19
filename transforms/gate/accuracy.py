"""Accuracy on labelled samples. NumPy only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from export_pipeline.transforms.gate.measures import (
    Array,
    class_scores,
    is_float,
    is_probabilities,
    widened,
)

_MOST_CLASSES_IN_A_MATRIX = 100

Answers = Sequence[Mapping[str, Array]]


@dataclass(frozen=True)
class Scored:
    """One output's predictions beside the labels."""

    output: str
    truth: Array
    source: Array
    result: Array

    @property
    def source_accuracy(self) -> float:
        return float(np.mean(self.source == self.truth))

    @property
    def result_accuracy(self) -> float:
        return float(np.mean(self.result == self.truth))

    @property
    def drop(self) -> float:
        lost = np.sum(self.source == self.truth) - np.sum(self.result == self.truth)
        return int(lost) / len(self.truth)

    def to_json(self) -> dict[str, Any]:
        """Precision and recall are the result's, by class; confusion is [true][predicted]."""
        classes, codes = np.unique(np.concatenate([self.truth, self.result]), return_inverse=True)
        truth, predicted = np.split(codes, 2)
        count = len(classes)
        hits = np.bincount(truth[truth == predicted], minlength=count)
        confusion = None
        if count <= _MOST_CLASSES_IN_A_MATRIX:
            cells = np.bincount(truth * count + predicted, minlength=count * count)
            confusion = cells.reshape(count, count).tolist()
        return {
            "output": self.output,
            "rows": len(truth),
            "source": self.source_accuracy,
            "result": self.result_accuracy,
            "classes": classes.tolist(),
            "precision": (hits / np.maximum(np.bincount(predicted, minlength=count), 1)).tolist(),
            "recall": (hits / np.maximum(np.bincount(truth, minlength=count), 1)).tolist(),
            "confusion": confusion,
        }


def labelled_outputs(labels: Sequence[Array], source: Answers, result: Answers) -> list[Scored]:
    """The outputs that predict the labels: those with which the source is most often right.

    Logits, probabilities and class ids of one head tie, and all are returned.
    """
    truths = [_as_classes(batch) for batch in _without_one_hot(labels)]
    found = []
    for output in source[0]:
        before, after = (_predictions(output, side, truths) for side in (source, result))
        if before is not None and after is not None:
            truth = np.concatenate([batch.reshape(-1) for batch in truths])
            if len({truth.dtype.kind, before.dtype.kind, after.dtype.kind}) > 1:
                truth, before, after = truth.astype(str), before.astype(str), after.astype(str)
            found.append(Scored(output, truth, before, after))
    best = max((scored.source_accuracy for scored in found), default=0)
    # A source that is never right is not being asked about these labels.
    return [scored for scored in found if scored.source_accuracy == best > 0]


def _without_one_hot(labels: Sequence[Array]) -> Sequence[Array]:
    one_hot = all(
        batch.ndim > 1
        and batch.shape[-1] > 1
        and batch.dtype.kind in "biuf"
        and np.isin(batch, (0, 1)).all()
        and (batch.sum(axis=-1) == 1).all()
        for batch in labels
    )
    return [batch.argmax(axis=-1) for batch in labels] if one_hot else labels


def _as_classes(values: Array) -> Array:
    """Whole numbers as int64, however they were written; other text as `str`."""
    if values.dtype.kind in "OSU":
        texts = [
            v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.flat
        ]
        values = np.array(texts, dtype=str).reshape(values.shape)
    try:
        numbers = values.astype(np.float64)
    except ValueError:
        return values
    whole = np.isfinite(numbers).all() and (numbers == np.round(numbers)).all()
    return numbers.astype(np.int64) if whole else values


def _predictions(output: str, answers: Answers, truths: Sequence[Array]) -> Array | None:
    """The class that `output` gives each label's row, or None if it cannot be read that way."""
    batches = [answer[output] for answer in answers]
    probabilities = is_float(batches[0]) and all(is_probabilities(widened(b)) for b in batches)
    picks = []
    for answer, values, truth in zip(answers, batches, truths, strict=True):
        if not values.ndim or len(values) < len(truth) or values.dtype.kind == "c":
            return None
        values = values[: len(truth)]  # The rest only pads a fixed batch.
        if not is_float(values):
            pick: Array | None = _as_classes(values).reshape(-1)
        elif values.size == truth.size:
            pick = _top_classes(values.reshape(-1), truth, probabilities, None)
        else:
            pick = _top_classes(values, truth, probabilities, _class_names(answer, output))
        if pick is None or pick.size != truth.size:
            return None
        picks.append(pick)
    return np.concatenate(picks)


def _top_classes(
    values: Array, truth: Array, probabilities: bool, names: Array | None
) -> Array | None:
    scores = class_scores(widened(values), probabilities)
    top = scores.argmax(axis=1)
    if truth.dtype.kind == "i" and truth.min() >= 0 and truth.max() < scores.shape[1]:
        return top
    if names is None:
        return None
    return _as_classes(names.reshape(-1, scores.shape[1])[np.arange(len(top)), top])


def _class_names(answer: Mapping[str, Array], output: str) -> Array | None:
    """Classifiers give their `classes` as text, in the shape of their `scores`."""
    shape = answer[output].shape
    return next((v for v in answer.values() if v.dtype == object and v.shape == shape), None)

"""The ways to read one batch of an output as a prediction of its labels. NumPy only.

A reader gives None where its way does not apply. Otherwise it gives a few figures for each row,
however wide the output is, so that no answer has to be kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from export_pipeline.transforms.gate.measures import Array, is_float
from export_pipeline.transforms.gate.quality.catalogue import Task

Entries = dict[str, Array]
"""Columns of one length. An entry stands for `count` labels of the row `row`.

Classification has `truth`, `predicted` and `known` (the model has that class), and where the output
allows `loss`, and `scores` with the `position` of the true one. Regression has the sums `absolute`
and `squared`, and the mean `truth`. Ranking has `hit`, `truth` and the list's `length`.
"""

MOST_SCORES = 32
"""AUC needs every score, so it is measured only where a row has at most this many."""

_TOP = 10  # The length of the list that is made from a ranking's scores.
_LEAST_CHANCE = np.finfo(np.float32).eps


@dataclass(frozen=True)
class Batch:
    """`labels` and `values` each have an item for each row. `names` are those of the classes."""

    labels: Array
    values: Array
    names: Array | None = None


def _top_class(batch: Batch, form: str) -> Entries | None:
    """A score for each class: `probabilities`, other `shares` from 0 to 1, or `logits`."""
    values, truth = batch.values, _classes(_without_one_hot(batch.labels))
    width = values.shape[-1]
    if not is_float(values) or truth is None or width < 2 or values.size != truth.size * width:
        return None
    scores, units = values.reshape(-1, width).astype(np.float64), truth.size // len(truth)
    if form != "logits" and ((scores < 0) | (scores > 1)).any():
        return None
    if form == "probabilities" and (np.abs(scores.sum(axis=1) - 1) > 0.05).any():
        return None
    truth, each = truth.reshape(-1), np.arange(truth.size)
    names = None if batch.names is None else _classes(batch.names.reshape(-1, width))
    if names is not None and (truth.dtype.kind == "U" or names.dtype.kind == "i"):
        order = names.argsort(axis=1)  # Some classifiers list each row's classes best first.
        names, scores = (np.take_along_axis(a, order, axis=1) for a in (names, scores))
        is_true = names.astype(str) == truth.astype(str)[:, None]
        position, known = is_true.argmax(axis=1), is_true.any(axis=1)
    elif truth.dtype.kind == "i":
        names, position = np.broadcast_to(np.arange(width), scores.shape), truth.clip(0, width - 1)
        known = position == truth
    else:
        return None
    predicted = np.where(np.isnan(scores).any(axis=1), -1, scores.argmax(axis=1))
    entries = {"truth": truth, "known": known, "position": position}
    entries["predicted"] = np.where(predicted < 0, names.dtype.type(-1), names[each, predicted])
    if form == "logits":
        scores = scores - scores.max(axis=1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        entries["loss"] = _finite_loss(np.where(known, -scores[each, position], np.nan))
    elif form == "probabilities":
        entries["loss"] = _log_loss(scores[each, position] * known)
    if width * units <= MOST_SCORES:
        entries["scores"] = scores
    # Sequences mark their padding with a negative label.
    counted = truth >= 0 if units > 1 and truth.dtype.kind == "i" else None
    return _by_row(entries, units, counted)


def _threshold(batch: Batch, form: str) -> Entries | None:
    """One probability or logit for each label of 0 or 1, or of -1 or 1."""
    values = batch.values
    if not is_float(values) or (truth := _class_for_each_value(batch)) is None:
        return None
    scores, units = values.reshape(-1).astype(np.float64), truth.size // len(truth)
    truth = truth.reshape(-1)
    if truth.dtype.kind != "i" or not any(np.isin(truth, (no, 1)).all() for no in (0, -1)):
        return None
    truth = truth.clip(0)
    if form == "logits":
        predicted, loss = scores > 0, _finite_loss(np.logaddexp(0, (1 - 2 * truth) * scores))
    elif ((scores < 0) | (scores > 1)).any():
        return None
    else:
        predicted, loss = scores > 0.5, _log_loss(np.where(truth, scores, 1 - scores))
    entries = {"truth": truth, "predicted": np.where(np.isnan(scores), 1 - truth, predicted)}
    entries |= {"known": np.ones(truth.size, bool), "loss": loss}
    if units <= MOST_SCORES:
        entries |= {"scores": scores[:, None], "position": 1 - truth}
    if units > 1 and batch.labels.ndim == 2:
        # A row of a multilabel task is right only if all of it is, as in scikit-learn.
        entries["right"] = (entries["predicted"] == truth).reshape(-1, units).all(1).repeat(units)
    return _by_row(entries, units)


def _class_ids(batch: Batch) -> Entries | None:
    """The class itself, by number or by name."""
    truth = _class_for_each_value(batch)
    if truth is None or (predicted := _classes(batch.values)) is None:
        return None
    entries = {"truth": truth.reshape(-1), "predicted": predicted.reshape(-1)}
    return _by_row(entries | {"known": np.ones(truth.size, bool)}, truth.size // len(truth))


def _errors(batch: Batch) -> Entries | None:
    """A number for each label. Labels that are not finite are left out."""
    labels, values = batch.labels, batch.values
    if labels.size != values.size or {labels.dtype.kind, values.dtype.kind} & set("OSU"):
        return None
    truth, values = (a.astype(np.float64).reshape(len(labels), -1) for a in (labels, values))
    counted = np.isfinite(truth)
    errors, count = np.where(counted, values - truth, 0), counted.sum(axis=1)
    return {
        "row": np.arange(len(truth)),
        "count": count,
        "truth": np.where(counted, truth, 0).sum(axis=1) / np.maximum(count, 1),
        "absolute": np.abs(errors).sum(axis=1),
        "squared": np.square(errors).sum(axis=1),
    }


def _hits(batch: Batch) -> Entries | None:
    """A list of items, which should hold the row's label, or one of its labels."""
    rows, values = len(batch.labels), batch.values
    if values.size <= rows or batch.labels.size * values.size > rows << 20:
        return None
    truth, items = _classes(batch.labels.reshape(rows, -1)), _classes(values.reshape(rows, -1))
    if truth is None or items is None:
        return None
    if truth.dtype.kind != items.dtype.kind:
        truth, items = truth.astype(str), items.astype(str)
    hit = (truth[:, :, None] == items[:, None, :]).any(axis=(1, 2))
    return _by_row({"hit": hit, "truth": truth[:, 0], "length": np.full(rows, items.shape[1])}, 1)


def _hits_by_score(batch: Batch) -> Entries | None:
    """A score for each item, of which the best make the list."""
    if not is_float(batch.values) or batch.values.ndim != 2:
        return None
    top = np.argsort(-batch.values.astype(np.float64), axis=1, kind="stable")[:, :_TOP]
    names = batch.names
    return _hits(Batch(batch.labels, top if names is None else np.take_along_axis(names, top, 1)))


@dataclass(frozen=True)
class Reader:
    task: Task
    read: Callable[[Batch], Entries | None]
    kinds: tuple[str | None, ...]
    """The values of `outputs` for which it is tried. None is an output that is not named there."""


def _unless_float(batch: Batch) -> Entries | None:
    return None if is_float(batch.values) else _class_ids(batch)


_SHARES = (None, "probabilities", "multilabel")
_LOGITS = (None, "logits", "multilabel")
READERS = {
    "probabilities": Reader("classification", partial(_top_class, form="probabilities"), _SHARES),
    "shares": Reader("classification", partial(_top_class, form="shares"), _SHARES),
    "logits": Reader("classification", partial(_top_class, form="logits"), _LOGITS),
    "probability": Reader("classification", partial(_threshold, form="probabilities"), _SHARES),
    "logit": Reader("classification", partial(_threshold, form="logits"), _LOGITS),
    "classes": Reader("classification", _unless_float, (None,)),
    "ids": Reader("classification", _class_ids, ("ids",)),
    "values": Reader("regression", _errors, (None, "values", "probabilities")),
    "list": Reader("ranking", _hits, (None, "ranking", "ids")),
    "scores": Reader("ranking", _hits_by_score, ("ranking",)),
}
"""Of those that fit every batch of an output, the first is taken."""


def _by_row(entries: Entries, units: int, counted: Array | None = None) -> Entries:
    """Gives each entry its row. A row's many labels are merged where they are predicted alike."""
    size = len(entries["truth"])
    entries = entries | {"row": np.arange(size) // units, "count": np.ones(size, np.int64)}
    if counted is not None:
        entries = {name: column[counted] for name, column in entries.items()}
    if units == 1 or "scores" in entries:
        return entries
    key = entries["row"]
    for name in ("truth", "predicted"):
        classes, codes = np.unique(entries[name], return_inverse=True)
        key = key * len(classes) + codes
    _, first, group = np.unique(key, return_index=True, return_inverse=True)
    return {
        name: np.bincount(group, column) if name in ("count", "loss") else column[first]
        for name, column in entries.items()
    }


def _log_loss(chances: Array) -> Array:
    return -np.log(np.nan_to_num(chances).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE))


def _finite_loss(losses: Array) -> Array:
    return np.where(np.isfinite(losses), losses, -np.log(_LEAST_CHANCE))


def _class_for_each_value(batch: Batch) -> Array | None:
    size = batch.values.size
    labels = batch.labels if batch.labels.size == size else _without_one_hot(batch.labels)
    return _classes(labels) if labels.size == size else None


def _without_one_hot(labels: Array) -> Array:
    is_one_hot = (
        labels.ndim > 1
        and labels.shape[-1] > 1
        and labels.dtype.kind in "biuf"
        and np.isin(labels, (0, 1)).all()
        and (labels.sum(axis=-1) == 1).all()
    )
    return labels.argmax(axis=-1) if is_one_hot else labels


def _classes(values: Array) -> Array | None:
    """Whole numbers as int64, however they were written, and text as `str`. None for fractions."""
    if values.dtype.kind in "biu":
        return values.astype(np.int64)
    if values.dtype.kind in "OSU":
        texts = [
            v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.flat
        ]
        values = np.array(texts, dtype=str).reshape(values.shape)
    try:
        numbers = values.astype(np.float64)
    except ValueError:
        return values
    if ((np.abs(numbers) < 2**53) & (numbers == np.round(numbers))).all():
        return numbers.astype(np.int64)
    return values if values.dtype.kind == "U" else None

"""The metrics, as scikit-learn defines them, and the intervals of their differences. NumPy only.

Each metric also says how far each row pulls it. The spread of the differences between two models'
pulls gives the paired interval: Student's for a mean, DeLong's for AUC, and the delta method's
for the rest. Rows are the independent units, however many labels one has.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from export_pipeline.transforms.gate.measures import Array
from export_pipeline.transforms.gate.quality.catalogue import METRICS
from export_pipeline.transforms.gate.quality.scores import Reading

FEWEST_FOR_AN_INTERVAL = 3
_MOST_CLASSES_IN_A_MATRIX = 100
_NEEDS = {"flag_accuracy": "right", "auc": "scores", "log_loss": "loss"}


@dataclass(frozen=True)
class Estimate:
    value: float
    pulls: Array
    """Each row's share of the estimate's deviation. They sum to 0."""

    def interval_from(self, other: "Estimate", level: float) -> tuple[float, float] | None:
        """Of this value minus the other's, which was measured on the same rows."""
        if (rows := len(self.pulls)) < FEWEST_FOR_AN_INTERVAL:
            return None
        error = math.sqrt(np.square(self.pulls - other.pulls).sum() * rows / (rows - 1))
        reach, difference = error * _student((1 + level) / 2, rows - 1), self.value - other.value
        return difference - reach, difference + reach


def can_measure(metric: str, reading: Reading) -> bool:
    return METRICS[metric].task == reading.task and _NEEDS.get(metric, "row") in reading.entries


def estimate(metric: str, reading: Reading) -> Estimate | None:
    """None where these labels leave it undefined, as those of one class do AUC."""
    return _ESTIMATORS[metric](reading) if reading.entries["count"].any() else None


def spread(reading: Reading) -> float:
    """The mean absolute error of always answering a regression's median label."""
    truth = reading.entries["truth"][reading.entries["count"] > 0]
    return float(np.abs(truth - np.median(truth)).mean())


def skill(reading: Reading) -> float:
    """1 for perfect predictions of any task, and about 0 for those that ignore the inputs."""
    entries = reading.entries
    if reading.task == "regression":
        return 1 - _mae(reading).value / max(spread(reading), 1e-30)
    if reading.task == "ranking":
        chance = entries["length"].mean() / len(np.unique(entries["truth"]))
        return float(entries["hit"].mean() - min(chance, 1))
    _, truth, predicted, totals = _coded(reading)
    chance = totals(truth) @ totals(predicted) / entries["count"].sum() ** 2
    agreed = np.average(truth == predicted, weights=entries["count"])
    auc = _auc(reading) if "scores" in entries else None
    return max(float(agreed - chance) / max(1 - chance, 1e-9), 2 * auc.value - 1 if auc else -1)


def by_class(reading: Reading) -> dict[str, Any]:
    """Precision and recall of each class, and the confusion matrix as [true][predicted]."""
    classes, truth, predicted, totals = _coded(reading)
    count, hits, confusion = len(classes), totals(truth, truth == predicted), None
    if count <= _MOST_CLASSES_IN_A_MATRIX:
        cells = np.bincount(truth * count + predicted, reading.entries["count"], count * count)
        confusion = cells.reshape(count, count).astype(int).tolist()
    return {
        "classes": classes.tolist(),
        "precision": (hits / np.maximum(totals(predicted), 1)).tolist(),
        "recall": (hits / np.maximum(totals(truth), 1)).tolist(),
        "confusion": confusion,
    }


def _mean(reading: Reading, sums: Array) -> Estimate:
    counts = reading.entries["count"]
    value = float(sums.sum() / counts.sum())
    return Estimate(value, _pulls(reading, (sums - value * counts) / counts.sum()))


def _pulls(reading: Reading, of_entries: Array) -> Array:
    return np.bincount(reading.entries["row"], of_entries, reading.rows)


def _accuracy(reading: Reading, of_whole_rows: bool = True) -> Estimate:
    entries = reading.entries
    right = entries["truth"] == entries["predicted"]
    right = entries.get("right", right) if of_whole_rows else right
    return _mean(reading, right * entries["count"])


def _hit_share(reading: Reading, of_predicted: bool) -> Estimate | None:
    """Precision or recall: of class 1 if the other is 0, or else the mean over the classes."""
    classes, truth, predicted, totals = _coded(reading)
    is_binary = set(classes.tolist()) <= {0, 1} and np.isin(reading.entries["truth"], (0, 1)).all()
    weights = (classes == 1) * 1.0 if is_binary else np.full(len(classes), 1 / len(classes))
    has_one_class = (truth == truth[0]).all()
    if has_one_class and (of_predicted or not is_binary or not weights[truth[0]]):
        return None
    group, right = predicted if of_predicted else truth, truth == predicted
    sizes = np.maximum(totals(group), 1)
    shares = totals(group, right) / sizes
    pulls = reading.entries["count"] * (right - shares[group]) * (weights / sizes)[group]
    return Estimate(float(shares @ weights), _pulls(reading, pulls))


def _auc(reading: Reading) -> Estimate | None:
    """With more than two classes, the mean over those in the labels of each against the rest."""
    scores, position = reading.entries["scores"], reading.entries["position"]
    columns = range(scores.shape[1])
    found = []
    for column in columns if len(columns) > 2 else columns[-1:]:
        is_own, ranked = position == column, np.nan_to_num(scores[:, column], nan=-np.inf)
        if is_own.all() or not is_own.any():
            continue
        own, rest = ranked[is_own], ranked[~is_own]
        wins, losses = _share_below(own, rest), 1 - _share_below(rest, own)
        pulls = np.empty(len(ranked))
        pulls[is_own] = (wins - wins.mean()) / len(own)
        pulls[~is_own] = (losses - wins.mean()) / len(rest)
        found.append((wins.mean(), pulls))
    if not found:
        return None
    values, each = zip(*found, strict=True)
    return Estimate(float(np.mean(values)), _pulls(reading, np.mean(each, axis=0)))


def _share_below(values: Array, others: Array) -> Array:
    """For each value, the share of `others` that it beats. A tie counts half."""
    others = np.sort(others)
    below, up_to = others.searchsorted(values, "left"), others.searchsorted(values, "right")
    return (below + up_to) / (2 * len(others))


def _errors(reading: Reading, name: str, power: int) -> Estimate:
    """An answer that is no number is charged the whole range of the labels."""
    entries = reading.entries
    charge = np.ptp(entries["truth"][entries["count"] > 0]) ** power * entries["count"]
    return _mean(reading, np.where(np.isfinite(entries[name]), entries[name], charge))


def _mae(reading: Reading) -> Estimate:
    return _errors(reading, "absolute", 1)


def _rmse(reading: Reading) -> Estimate:
    squared = _errors(reading, "squared", 2)
    root = math.sqrt(squared.value)
    return Estimate(root, squared.pulls / (2 * root or 1))


_ESTIMATORS: dict[str, Callable[[Reading], Estimate | None]] = {
    "accuracy": _accuracy,
    "flag_accuracy": lambda reading: _accuracy(reading, of_whole_rows=False),
    "auc": _auc,
    "precision": lambda reading: _hit_share(reading, of_predicted=True),
    "recall": lambda reading: _hit_share(reading, of_predicted=False),
    "log_loss": lambda reading: _mean(reading, reading.entries["loss"]),
    "mae": _mae,
    "rmse": _rmse,
    "hit_rate": lambda reading: _mean(reading, reading.entries["hit"]),
}


def _coded(reading: Reading) -> tuple[Array, Array, Array, Callable[..., Array]]:
    """The classes; truth and prediction as positions in them; a count of labels by such codes."""
    entries = reading.entries
    both = np.concatenate([entries["truth"], entries["predicted"]])
    classes, codes = np.unique(both, return_inverse=True)
    truth, predicted = np.split(codes, 2)

    def totals(group: Array, counted: Array | bool = True) -> Array:
        return np.bincount(group, entries["count"] * counted, len(classes))

    return classes, truth, predicted, totals


def _student(share: float, freedom: int) -> float:
    """A quantile of Student's t, by Fisher's series: within 1% at 2 degrees of freedom."""
    z = NormalDist().inv_cdf(share)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))

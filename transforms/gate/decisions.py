"""Measures of what an output decides. Each takes the batches of one output through `add`."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from export_pipeline.transforms.gate.measures import (
    Array,
    Finding,
    class_scores,
    count,
    is_float,
    widened,
)
from export_pipeline.transforms.gate.profile import Profile

NEAR_TIE = 0.01
"""Two classes are tied when their scores differ by less than this share of the output's scale."""

_MOST_CLASSES = 1 << 16
_CHANCE = 0.03
"""How often plain bad luck may look like the loss of some class."""
_RARE_ROWS = _MOST_RARE_CLASSES = 3
"""More classes with so few rows are a long tail, in which any rounding loses some."""
_RANKED_SCORES = 10


class Decisions:
    """Counts the places where two models decide alike, in all and for each class."""

    what = "values"

    def __init__(self) -> None:
        self.same = self.total = 0
        self._given, self._lost, self._gained = (collections.Counter[Any]() for _ in range(3))

    @property
    def agreement(self) -> float | None:
        return self.same / self.total if self.total else None

    def add(self, source: Array, result: Array) -> None:
        source, result = source.reshape(-1), result.reshape(-1)
        if is_float(source):  # A NaN is no decision.
            source, result = source[~np.isnan(source)], result[~np.isnan(source)]
        differs = source != result
        self._count(source.size, count(differs))
        self._count_classes(source, source[differs], result[differs])

    def cannot_reach(self, least: float, profile: Profile) -> bool:
        """Whether too many differ already, were all the places still to come alike."""
        return self.total - self.same > (1 - least) * self._most_places(profile) + 1

    def findings(self, least: float, name: Callable[[Any, int], str]) -> Iterator[Finding]:
        """The class that is most surely lost, and the one that is most surely given in error.

        A rare class lies near its boundary, so it may lose ten times the share that all may.
        """
        if not self._given or len(self._given) > _MOST_CLASSES:
            return
        classes = [key for key, _ in self._given.most_common()]
        classes += [key for key in self._gained if key not in self._given]
        given, lost, gained = (
            np.array([counts[key] for key in classes])
            for counts in (self._given, self._lost, self._gained)
        )
        allowed = min(10 * (1 - least), 0.25)
        for figure, giver, other, rows, wrong in (
            ("recall", "source", "result", given, lost),
            ("precision", "result", "source", given - lost + gained, gained),
        ):
            surprise = _surprise(wrong, rows, allowed) / math.log(max(count(rows > 1), 2) / _CHANCE)
            shares = 1 - wrong / np.maximum(rows, 1)
            at = int(surprise.argmax() if surprise.any() else shares.argmin())
            text = (
                f"has a {figure} of {shares[at]:.3g} for {name(classes[at], at)} (the {giver} "
                f"gives it in {rows[at]} places, and the {other} in {rows[at] - wrong[at]} of them)"
            )
            share, excess = float(shares[at]), float(surprise[at])
            yield Finding(
                f"class_{figure}", share, 1 - allowed, "min_agreement", text, True, excess
            )

    def lost_class(self, name: Callable[[Any, int], str]) -> Iterator[Finding]:
        """A rare class that the result never gives. Its rows are too few for `findings`."""
        ranked = self._given.most_common()
        rare = [(at, key, rows) for at, (key, rows) in enumerate(ranked) if rows <= _RARE_ROWS]
        for at, key, rows in rare if len(rare) <= _MOST_RARE_CLASSES else ():
            if self._lost[key] == rows and not self._gained[key]:
                text = (
                    f"has a recall of 0 for {name(key, at)}, which the source gives in {rows} of "
                )
                text += f"{self.total} places"
                yield Finding("rare_class_recall", 0.0, 1 / rows, "min_agreement", text, True, 2.0)
                return

    def _most_places(self, profile: Profile) -> int:
        return profile.size

    def _count(self, places: int, differing: int) -> None:
        self.total += places
        self.same += places - differing

    def _count_classes(self, given: Array, lost: Array, gained: Array) -> None:
        if len(self._given) <= _MOST_CLASSES and len(self._gained) <= _MOST_CLASSES:
            for counts, classes in (
                (self._given, given),
                (self._lost, lost),
                (self._gained, gained),
            ):
                found, times = np.unique(classes, return_counts=True)
                counts.update(dict(zip(found.tolist(), times.tolist(), strict=True)))


class TopClasses(Decisions):
    """A row does not count if the source has a near tie and the result picks one of the tied."""

    what = "top classes"

    def __init__(self, margin: float, are_probabilities: bool) -> None:
        super().__init__()
        self._margin, self._are_probabilities = margin, are_probabilities

    def add(self, source: Array, result: Array) -> None:
        source, result = (
            class_scores(widened(a), self._are_probabilities) for a in (source, result)
        )
        best, picks = source.max(axis=1), result.argmax(axis=1)
        tied = source >= (best - self._margin)[:, None]
        is_open = (tied.sum(axis=1) > 1) & tied[np.arange(len(source)), picks]
        counted = np.isfinite(best) & ~is_open
        super().add(source.argmax(axis=1)[counted], picks[counted])

    def _most_places(self, profile: Profile) -> int:
        return profile.size // profile.columns


class Flags(Decisions):
    """Each column is a class of its own, which a row has if its value is over `threshold`."""

    what = "decisions"

    def __init__(self, columns: int, threshold: float, margin: float) -> None:
        super().__init__()
        self._columns, self._threshold, self._margin = columns, threshold, margin

    def add(self, source: Array, result: Array) -> None:
        source, result = (a.reshape(-1, self._columns) - self._threshold for a in (source, result))
        counted = np.abs(source) > self._margin
        had, has = (source > 0) & counted, (result > 0) & counted
        self._count(count(counted), count(had != has))
        self._count_classes(*(np.nonzero(marks)[1] for marks in (had, had & ~has, has & ~had)))


class Overlap(Decisions):
    """The share of each list's items that the other list has too, wherever they stand in it."""

    what = "items"

    def __init__(self, ranks_scores: bool) -> None:
        super().__init__()
        self._ranks_scores, self._lists, self._order = ranks_scores, 0, 0.0

    def add(self, source: Array, result: Array) -> None:
        length = source.shape[-1] if source.ndim else 1
        source, result = source.reshape(-1, length), result.reshape(-1, length)
        if self._ranks_scores:
            length = min(_RANKED_SCORES, max(length // 2, 1))
            source, result = (np.argsort(-widened(a))[:, :length] for a in (source, result))
        # An item that both lists have from position n on counts in every overlap from there down.
        credit = np.cumsum(1 / np.arange(length, 0, -1))[::-1] / length
        changed = (source != result).any(axis=1)
        self._lists += len(source)
        self._order += count(~changed)
        self._count(length * count(~changed), 0)
        for old, new in zip(source[changed].tolist(), result[changed].tolist(), strict=True):
            places = {item: at for at, item in enumerate(new) if item != old[at]}
            depths = [at for at, item in enumerate(old) if item == new[at]]
            for at, item in enumerate(old):
                if item != new[at] and item in places:
                    depths.append(max(at, places.pop(item)))
            self._count(length, length - len(depths))
            self._order += float(credit[depths].sum())

    def findings(self, least: float, name: Callable[[Any, int], str]) -> Iterator[Finding]:
        if self._lists:
            order = self._order / self._lists
            text = f"keeps {order:.4g} of the source's order (the mean overlap at every depth)"
            # Among a few lists, one swap at the top is a large share.
            limit = 1 - min(10 * (1 - least), 0.25) * (1 + 4 / self._lists)
            yield Finding("order", order, limit, "min_agreement", text, is_share=True)


def _surprise(wrong: Array, rows: Array, allowed: float) -> Array:
    """-log of the chance of so many errors at the allowed rate, by Chernoff's bound."""
    rate = max(allowed, 1e-9)
    share = np.clip(wrong / np.maximum(rows, 1), rate, 1 - 1e-12)
    divergence = share * np.log(share / rate) + (1 - share) * np.log((1 - share) / (1 - rate))
    surprise: Array = rows * divergence
    return surprise

"""The search behind `auto`, apart from any model: the fewest upgrades with which a trial passes."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from export_pipeline.transforms.precisions import SEARCHED_STORAGE


class Option(NamedTuple):
    """One way to store a tensor."""

    storage: str
    bytes: int
    error: float


class Upgrade(NamedTuple):
    key: str
    option: Option


Trial = Callable[[Sequence[Upgrade]], bool]


def rank_upgrades(options: Mapping[str, Sequence[Option]]) -> list[Upgrade]:
    """Orders upgrades by the squared error that each removes for each byte that it adds.

    Each tensor's options run from the smallest, which it starts from, to the largest. Upgrades
    from float16 come last, so that where plain float16 passes, the result is no larger.
    """
    ranked = []
    for key, choices in options.items():
        for old, new in itertools.pairwise(choices):
            worth = (old.error**2 - new.error**2) / (new.bytes - old.bytes)
            ranked.append(((old.storage == SEARCHED_STORAGE[0], -worth), Upgrade(key, new)))
    return [upgrade for _, upgrade in sorted(ranked, key=lambda pair: pair[0])]


def best_of(upgrades: Iterable[Upgrade]) -> dict[str, Option]:
    return dict(sorted(upgrades, key=lambda upgrade: upgrade.option.bytes))


def fewest_upgrades(ranked: Sequence[Upgrade], passes: Trial) -> list[Upgrade]:
    """Bisects for the shortest run of `ranked` that passes; the whole is taken to pass.

    The ranking is only a guess, so the run is trimmed from its end and then from its start. Each
    trim stops at an upgrade that matters, and those two may turn out to be enough.
    """
    needed: list[Upgrade] = []
    rest = list(ranked)

    def enough(count: int) -> bool:
        return passes([*rest[:count], *needed])

    for _ in ("end", "start"):
        if not rest or enough(0):
            return needed
        count = bisect.bisect_left(range(len(rest)), True, lo=1, key=enough)
        needed.append(rest[count - 1])
        rest = rest[: count - 1][::-1]
    return needed if not rest or enough(0) else [*rest, *needed]


def add_upgrades(
    ranked: Sequence[Upgrade], taken: Sequence[Upgrade], passes: Trial
) -> list[Upgrade]:
    """Adds to `taken` the fewest further upgrades that pass: usually few, at worst all."""
    rest = [upgrade for upgrade in ranked if upgrade not in taken]

    def enough(count: int) -> bool:
        return passes([*taken, *rest[:count]])

    least, most = 0, 0
    while most < len(rest) and not enough(most):
        least, most = most + 1, min(2 * most + 1, len(rest))
    return [*taken, *rest[: bisect.bisect_left(range(most), True, lo=least, key=enough)]]

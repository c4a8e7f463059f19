"""The search behind `auto`, apart from any model: the fewest upgrades with which a trial passes."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

ROUNDS = 3


class Option(NamedTuple):
    """One way to store a tensor."""

    storage: str
    bytes: int
    error: float


class Upgrade(NamedTuple):
    key: str
    option: Option


Passes = Callable[[Sequence[Upgrade]], bool]


def rank_upgrades(options: Mapping[str, Sequence[Option]]) -> list[Upgrade]:
    """Orders upgrades by the squared error that each removes for each byte that it adds.

    Each tensor's options run from the smallest, which it starts from, to the largest. Upgrades
    from float16 come last, so that where plain float16 passes, the result is no larger.
    """
    ranked = []
    for key, rungs in options.items():
        for old, new in itertools.pairwise(rungs):
            worth = (old.error**2 - new.error**2) / (new.bytes - old.bytes)
            ranked.append(((old.storage == "float16", -worth), Upgrade(key, new)))
    return [upgrade for _, upgrade in sorted(ranked, key=lambda pair: pair[0])]


def best_of(upgrades: Iterable[Upgrade]) -> dict[str, Option]:
    return dict(sorted(upgrades, key=lambda upgrade: upgrade.option.bytes))


def fewest_upgrades(ladder: Sequence[Upgrade], passes: Passes) -> list[Upgrade]:
    """Bisects for the shortest start of the ladder that passes; the whole is taken to pass.

    The ranking is only a guess. The last upgrade of that start is known to matter, so it is kept,
    and if half of the others can then go, they are searched in the same way.
    """
    needed: list[Upgrade] = []

    def enough(count: int) -> bool:
        return passes([*ladder[:count], *needed])

    limit = len(ladder)
    for _ in range(ROUNDS):
        if not limit or enough(0):
            return needed
        count = bisect.bisect_left(range(limit), True, lo=1, key=enough)
        needed.append(ladder[count - 1])
        limit = (count - 1) // 2
        if count == 1 or not enough(limit):
            return [*ladder[: count - 1], *needed]
    return [*ladder[:limit], *needed]


def climb(ladder: Sequence[Upgrade], taken: Sequence[Upgrade], passes: Passes) -> list[Upgrade]:
    """Adds to `taken` the fewest further upgrades that pass: usually few, at worst all."""
    rest = [upgrade for upgrade in ladder if upgrade not in taken]

    def enough(count: int) -> bool:
        return passes([*taken, *rest[:count]])

    least, most = 0, 0
    while most < len(rest) and not enough(most):
        least, most = most + 1, min(2 * most + 1, len(rest))
    return [*taken, *rest[: bisect.bisect_left(range(most), True, lo=least, key=enough)]]

"""The search behind `auto`, apart from any model: the fewest upgrades with which a trial passes."""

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
    added_bytes: int = 0


Trial = Callable[[Sequence[Upgrade]], bool]


def rank_upgrades(options: Mapping[str, Sequence[Option]]) -> list[Upgrade]:
    """Orders upgrades by the squared error that each removes for each byte that it adds.

    Each tensor's options run from the smallest, which it starts from, to the largest. Upgrades
    from float16 come last, so that where plain float16 passes, the result is no larger.
    """
    ranked = []
    for key, choices in options.items():
        for old, new in itertools.pairwise(choices):
            upgrade = Upgrade(key, new, new.bytes - old.bytes)
            worth = (old.error**2 - new.error**2) / upgrade.added_bytes
            ranked.append(((old.storage == SEARCHED_STORAGE[0], -worth), upgrade))
    return [upgrade for _, upgrade in sorted(ranked, key=lambda pair: pair[0])]


def best_of(upgrades: Iterable[Upgrade]) -> dict[str, Option]:
    return {one.key: one.option for one in sorted(upgrades, key=lambda one: one.option.bytes)}


def fewest_upgrades(ranked: Sequence[Upgrade], passes: Trial, slack: float = 0) -> list[Upgrade]:
    """Bisects for the shortest run of `ranked` that passes; the whole is taken to pass.

    The ranking is only a guess, so the run is trimmed from its end and then from its start. Each
    trim stops at an upgrade that matters, and those two may turn out to be enough. Bisection ends
    once it could save under `slack` bytes.
    """
    needed: list[Upgrade] = []
    rest = list(ranked)

    def enough(count: int) -> bool:
        return passes([*rest[:count], *needed])

    for _ in ("end", "start"):
        if not rest or enough(0):
            return needed
        count = _bisect(rest, enough, 1, len(rest), slack)
        needed.append(rest[count - 1])
        rest = rest[: count - 1][::-1]
    return needed if not rest or enough(0) else [*rest, *needed]


def add_upgrades(
    ranked: Sequence[Upgrade],
    taken: Sequence[Upgrade],
    passes: Trial,
    slack: float = 0,
    least: int = 0,
) -> list[Upgrade]:
    """Adds to `taken` the fewest further upgrades that pass: at `least` so many, at worst all."""
    rest = [upgrade for upgrade in ranked if upgrade not in taken]

    def enough(count: int) -> bool:
        return passes([*taken, *rest[:count]])

    sizes = itertools.accumulate(upgrade.added_bytes for upgrade in rest)
    most = min(max(least, sum(size < slack for size in sizes) * bool(least)), len(rest))
    while most < len(rest) and not enough(most):
        least, most = most + 1, min(2 * most + 1, len(rest))
    return [*taken, *rest[: _bisect(rest, enough, least, most, slack)]]


def _bisect(
    upgrades: Sequence[Upgrade], enough: Callable[[int], bool], least: int, most: int, slack: float
) -> int:
    """How many of the first upgrades are enough, given that `most` are."""
    while least < most and sum(one.added_bytes for one in upgrades[least:most]) >= slack:
        middle = (least + most) // 2
        least, most = (least, middle) if enough(middle) else (middle + 1, most)
    return most

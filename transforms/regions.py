"""Parts of a tensor, which can be picked out of its values as they stream past."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from export_pipeline.transforms.errors import UsageError

_FRAME = re.compile(r"(border|inside)(?:\s*=\s*([1-9]\d*))?", re.IGNORECASE)
_HOW = "write border, inside, border=WIDTH, inside=WIDTH, or a slice such as [..., -3:]"


@dataclass(frozen=True)
class Region:
    """A part of a tensor, after an optional reshape (one size may be -1).

    `where` is "border" or "inside" (of the leading two axes; "border=2" is two deep), or an index
    of slices, integers and an ellipsis: `np.s_[..., -3:]`, or the same as text.
    """

    where: Any
    reshape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self._parsed()

    def __str__(self) -> str:
        if isinstance(self.where, str):
            return self.where
        return f"[{', '.join(map(_index_text, self._parsed()[0]))}]"

    def within(self, shape: Sequence[int]) -> "Selection":
        """Locates this region in a tensor of `shape`, or says why it does not fit."""
        shape = tuple(shape) if self.reshape is None else _reshaped(shape, self.reshape)
        index, inverted = self._parsed()
        spare = len(shape) - sum(part is not ... for part in index)
        if spare < 0:
            raise UsageError(
                f"the region {self} needs {len(shape) - spare} axes, but the shape is "
                f"{list(shape)}; give it a reshape"
            )
        gap = index.index(...) if ... in index else len(index)
        index = (*index[:gap], *[slice(None)] * spare, *index[gap + 1 :])
        try:
            kept = tuple(map(_positions, index, shape))
        except IndexError:
            raise UsageError(f"the region {self} lies outside the shape {list(shape)}") from None
        return Selection(shape, kept, inverted)

    def _parsed(self) -> tuple[tuple[Any, ...], bool]:
        """The index, and whether the region is all that the index leaves out."""
        where = self.where
        if isinstance(where, str) and (frame := _FRAME.fullmatch(where.strip())):
            width = int(frame[2] or 1)
            return (slice(width, -width),) * 2, frame[1].lower() == "border"
        try:
            parts = _parse_index(where) if isinstance(where, str) else where
            index = tuple(map(_checked, parts if isinstance(parts, tuple) else (parts,)))
        except (TypeError, ValueError):
            raise UsageError(f"{where!r} is not a region; {_HOW}") from None
        if index.count(...) > 1:
            raise UsageError(f"the region {where!r} has more than one ellipsis; keep one")
        return index, False


@dataclass(frozen=True)
class Selection:
    """A region located in one shape: the positions kept along each axis, or all the others."""

    shape: tuple[int, ...]
    kept: tuple[range, ...]
    inverted: bool

    def pick(self, values: NDArray[Any], start: int) -> NDArray[Any]:
        """The region's share of `values`, which begin at `start` of the flattened tensor."""
        flat = np.arange(start, start + values.size)
        chosen = np.ones(values.size, bool)
        for axis, kept in enumerate(self.kept):
            if len(kept) < self.shape[axis]:
                at = flat // math.prod(self.shape[axis + 1 :]) % self.shape[axis]
                chosen &= (at >= kept.start) & (at < kept.stop)
                if kept.step > 1:
                    chosen &= (at - kept.start) % kept.step == 0
        return values[chosen != self.inverted]


def _positions(part: slice | int, size: int) -> range:
    chosen = range(size)[part]
    if isinstance(chosen, int):
        return range(chosen, chosen + 1)
    return chosen if chosen.step > 0 else chosen[::-1]


def _reshaped(shape: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...]:
    count, known = math.prod(shape), math.prod(size for size in wanted if size != -1)
    sizes = tuple(count // max(known, 1) if size == -1 else size for size in wanted)
    if math.prod(sizes) != count or list(wanted).count(-1) > 1 or min(sizes, default=0) < 0:
        raise UsageError(f"the {count} values of shape {list(shape)} do not fill {list(wanted)}")
    return sizes


def _parse_index(text: str) -> tuple[Any, ...]:
    def parse(part: str) -> Any:
        if part.strip() == "...":
            return ...
        if ":" not in part:
            return int(part)
        return slice(*(int(bound) if bound.strip() else None for bound in part.split(":")))

    return tuple(map(parse, text.strip().removeprefix("[").removesuffix("]").split(",")))


def _checked(part: Any) -> Any:
    if isinstance(part, slice):
        part.indices(0)  # Rejects a step of zero, and bounds that are not integers.
        return part
    return part if part is ... else operator.index(part)


def _index_text(part: Any) -> str:
    if not isinstance(part, slice):
        return "..." if part is ... else str(part)
    bounds = (part.start, part.stop) if part.step is None else (part.start, part.stop, part.step)
    return ":".join("" if bound is None else str(bound) for bound in bounds)

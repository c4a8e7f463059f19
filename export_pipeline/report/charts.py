"""The geometry of the plots. A series is one SVG path, so 2,000 marks cost about 30 kB."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from export_pipeline.report import figures

_MOST_DECADES = 8
_MOST_TOOLTIPS = 60


class Mark(NamedTuple):
    name: str
    value: float | None
    series: str


@dataclass(frozen=True)
class DotPlot:
    """Values in their given order, on a logarithmic scale. Zeros lie on a floor of their own."""

    marks: Sequence[Mark]
    width = 640
    height = 196
    left = 46
    top = 12
    bottom = 160
    floor = 184

    @property
    def decades(self) -> range:
        sizes = [mark.value for mark in self.marks if mark.value and math.isfinite(mark.value)]
        high = math.floor(math.log10(max(sizes, default=0.1))) + 1
        low = math.floor(math.log10(min(sizes, default=0.1)))
        return range(max(low, high - _MOST_DECADES), high + 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        decades = self.decades
        return [(self._y(10.0**power, decades), figures.number(10.0**power)) for power in decades]

    @property
    def dot_size(self) -> float:
        return 8 if len(self.marks) <= _MOST_TOOLTIPS else 5 if len(self.marks) <= 400 else 3.5

    @property
    def tooltips(self) -> list[tuple[float, float, Mark]]:
        return self._placed() if len(self.marks) <= _MOST_TOOLTIPS else []

    @property
    def series(self) -> dict[str, str]:
        """Lines of no length, which a round cap turns into dots."""
        steps: dict[str, list[str]] = {}
        for x, y, mark in self._placed():
            steps.setdefault(mark.series, []).append(f"M{x:g} {y:g}h0")
        return {name: "".join(steps[name]) for name in sorted(steps)}

    def _placed(self) -> list[tuple[float, float, Mark]]:
        decades, step = self.decades, (self.width - self.left - 4) / len(self.marks)
        return [
            (round(self.left + (index + 0.5) * step, 1), self._y(mark.value, decades), mark)
            for index, mark in enumerate(self.marks)
        ]

    def _y(self, value: float | None, decades: range) -> float:
        if value == 0:
            return self.floor
        power = math.inf if value is None or math.isnan(value) else math.log10(value)
        share = min(max((power - decades[0]) / (len(decades) - 1), 0), 1)
        return round(self.bottom - share * (self.bottom - self.top), 1)


def outline(counts: Sequence[int], height: int = 40) -> str:
    """A histogram's path, one unit to a bin. A lone outlier still shows."""
    tallest = max(counts, default=0) or 1
    tops = (height - math.ceil(count / tallest * height) for count in counts)
    return f"M0 {height}{''.join(f'V{top}h1' for top in tops)}V{height}z"

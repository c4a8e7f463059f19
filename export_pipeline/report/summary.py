"""What the page says about a run, worked out from its results."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from export_pipeline.report.charts import DotPlot, Mark
from export_pipeline.report.figures import Json

_STATUS_ORDER = ("failed", "held", "published", "checked", "planned", "unchanged")
_MOST_CLASSES = 20


@dataclass(frozen=True)
class Export:
    """One result. Any section of it may be missing, since an export can end at any stage."""

    number: int
    result: Json

    def section(self, name: str) -> Json:
        return self.result.get(name) or {}

    @property
    def size_ratio(self) -> float | None:
        before, after = self.result.get("source_bytes"), self.result.get("bytes")
        return after / before if before and after else None

    @property
    def handover(self) -> Json | None:
        return None if self.result.get("error") else self.section("figures").get("handover")

    @cached_property
    def outputs(self) -> list[Json]:
        """The gate's figures, the nearest to their limits first."""
        judged = [_judged(output) for output in self.section("gate").get("outputs") or ()]
        return sorted(judged, key=lambda output: (output["passed"], -(output["used"] or 0)))

    @property
    def worst_output(self) -> Json | None:
        measured = (output for output in self.outputs if output["used"] is not None)
        return max(measured, key=lambda output: output["used"], default=None)

    @cached_property
    def tensors(self) -> list[Json]:
        return self._measured(self.section("plan").get("tensors") or ())

    @cached_property
    def dropped(self) -> list[Json]:
        return self._measured(self.section("plan").get("dropped") or ())

    @cached_property
    def error_plot(self) -> DotPlot | None:
        plan = {tensor["key"]: tensor for tensor in self.tensors}
        errors = self.section("figures").get("errors", {})
        marks = [Mark(plan[k]["name"], error, plan[k]["storage"]) for k, error in errors.items()]
        return DotPlot(marks) if any(errors.values()) else None

    @property
    def decisions(self) -> list[Json]:
        """The plan in a few lines: tensors that were treated alike, for the same reason."""
        groups = collections.defaultdict(list)
        for tensor in self.tensors:
            groups[tensor["storage"], tensor["memory"], tensor["reason"]].append(tensor)
        lines = []
        for alike in groups.values():
            sizes = {size: sum(one[size] for one in alike) for size in ("source_bytes", "bytes")}
            lines.append({**alike[0], "count": len(alike), **sizes})
        return sorted(lines, key=lambda line: -line["source_bytes"])

    @property
    def tracked(self) -> list[Json]:
        """All that tracing saved, in one list. Variables, which are the many, come last."""
        return [
            {"kind": kind, **(item if isinstance(item, Mapping) else {"path": item})}
            for kind in ("asset", "table", "constant", "variable")
            for item in self.section("tracked").get(f"{kind}s", ())
        ]

    @property
    def classes(self) -> list[int]:
        """The positions of the classes to show: of many, those that are most often missed."""
        recall = self.section("gate")["accuracy"]["recall"]
        return sorted(sorted(range(len(recall)), key=recall.__getitem__)[:_MOST_CLASSES])

    def _measured(self, tensors: Sequence[Json]) -> list[Json]:
        """Tensors of the plan, with their readable names and their errors."""
        names, errors = (self.section("figures").get(part, {}) for part in ("names", "errors"))
        return [
            {**one, "name": names.get(one["key"], one["path"]), "error": errors.get(one["key"])}
            for one in tensors
        ]


class Run:
    """A run's exports, those that need attention first."""

    def __init__(self, results: Sequence[Json]) -> None:
        ordered = sorted(results, key=lambda result: _STATUS_ORDER.index(result["status"]))
        self.exports = [Export(number, result) for number, result in enumerate(ordered, 1)]
        self.statuses = collections.Counter(result["status"] for result in ordered)
        sized = [e.result for e in self.exports if e.size_ratio and not e.result.get("error")]
        self.source_bytes = sum(result["source_bytes"] for result in sized)
        self.bytes = sum(result["bytes"] for result in sized)
        # The page keeps to a few megabytes: the more exports, the less of each.
        self.most_rows = max(10, 6000 // max(len(results), 1))
        self.most_histograms = 8 if len(results) <= 50 else 4

    @property
    def nearest_to_limit(self) -> Export | None:
        passed = [e for e in self.exports if e.worst_output and not e.result.get("error")]
        return max(passed, key=lambda export: (export.worst_output or {})["used"], default=None)


def _judged(output: Json) -> Json:
    """Adds `used`, the error as a share of its limit, and whether the figures pass."""
    error, limit = output.get("error"), output.get("error_limit")
    agreement, least = output.get("agreement"), output.get("agreement_limit")
    used = None
    if error is not None and limit is not None:
        used = error / limit if limit else math.inf if error else 0.0
    agrees = agreement is None or least is None or agreement >= least
    return {**output, "used": used, "agrees": agrees, "passed": agrees and (used or 0) <= 1}

"""What the gate found."""

from dataclasses import asdict, dataclass, field
from typing import Any

from export_pipeline.transforms.gate.calls import Call
from export_pipeline.transforms.gate.compare import Verdict

# Timings of one model differ by this much from run to run.
_SLOWER_RATIO, _SLOWER_MS = 1.2, 0.2


@dataclass(frozen=True)
class Latency:
    """The best time of each model for one request, in the C++ loader."""

    signature: str
    rows: int
    source_ms: float
    result_ms: float

    @property
    def is_slower(self) -> bool:
        return self.result_ms > max(self.source_ms * _SLOWER_RATIO, self.source_ms + _SLOWER_MS)


@dataclass
class Report:
    mode: str
    calls: list[Call] = field(default_factory=list)
    loaders: list[str] = field(default_factory=list)
    """Those in which the result was run."""

    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """By loader."""

    skipped: dict[str, str] = field(default_factory=dict)
    """By loader: what the source itself could not do there."""

    unchecked: dict[str, str] = field(default_factory=dict)
    """By signature: why its answers were not compared."""

    live: Verdict | None = None
    latency: Latency | None = None
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def answers_differ(self) -> bool:
        return not all(verdict.passed for verdict in self.verdicts.values())

    @property
    def accuracy(self) -> dict[str, Any] | None:
        return next((v.accuracy for v in self.verdicts.values() if v.accuracy), None)

    def to_json(self) -> dict[str, Any]:
        """The manifest's `gate` section."""
        outputs = [
            asdict(figure) | {"loader": loader}
            for loader, verdict in self.verdicts.items()
            for figure in verdict.figures
        ]
        overall = Verdict([f for verdict in self.verdicts.values() for f in verdict.figures])
        sampled = [call for call in self.calls if call.origin]
        return {
            "mode": self.mode,
            "inputs": "samples" if sampled else "generated" if self.calls else None,
            "rows": _most_rows(sampled or self.calls),
            "generated_for": sorted({call.signature for call in self.calls if call.generated}),
            "loaders": self.loaders,
            "skipped": self.skipped,
            "unchecked": self.unchecked,
            "max_error": overall.max_error,
            "min_agreement": overall.min_agreement,
            "outputs": outputs,
            "live": self.live and _live_json(self.live),
            "latency": self.latency and asdict(self.latency),
            "accuracy": self.accuracy,
        }


def _most_rows(calls: list[Call]) -> int:
    """Signatures that share a file see the same rows, so these are not added up."""
    firsts = [call for call in calls if not call.repeated]
    names = {call.signature for call in firsts}
    return max((sum(c.rows for c in firsts if c.signature == name) for name in names), default=0)


def _live_json(live: Verdict) -> dict[str, Any]:
    return {
        "signatures": sorted({figure.signature for figure in live.figures if figure.measured}),
        "max_error": live.max_error,
        "min_agreement": live.min_agreement,
    }

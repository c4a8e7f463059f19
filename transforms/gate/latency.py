"""Whether the result is faster or slower than its source, by more than the host's noise."""

from dataclasses import dataclass
from typing import Any, Literal

from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.runtime.timing import Timing

Change = Literal["faster", "slower", "none"]

# Timings of one model differ by this much from load to load.
_LEAST_RATIO, _LEAST_MS = 1.1, 0.2
_RATIO_TO_WARN_AT = 1.25


@dataclass(frozen=True)
class Latency:
    """Each model's time for one request, in the C++ loader."""

    signature: str
    rows: int
    source: Timing
    result: Timing
    change: Change

    def warnings(self) -> list[str]:
        if self.change != "slower" or self.result.ms < self.source.ms * _RATIO_TO_WARN_AT:
            return []
        return [
            f"The result is slower than the source on this host: {self.result.ms:.3g} ms "
            f"against {self.source.ms:.3g} ms for {self.signature} at batch {self.rows}."
        ]

    def to_json(self) -> dict[str, Any]:
        described: dict[str, Any] = {"signature": self.signature, "rows": self.rows}
        for side, timing in (("source", self.source), ("result", self.result)):
            described |= {f"{side}_ms": timing.ms, f"{side}_range": [timing.low_ms, timing.high_ms]}
        return described | {"change": self.change}


def compare_latency(
    call: Call, source: ModelRunner, before: Timing, result: ModelRunner
) -> Latency | None:
    """`before` is the source's time, from when it was loaded. The result is loaded now."""
    if not (after := result.timing(call)):
        return None
    change = change_between(before, after)
    if change != "none" and result.work(call.signature) == source.work(call.signature):
        change = "none"
    if change != "none":
        # The host's load may have changed in between, so both are timed again, in the other order.
        after = result.timing(call, thoroughly=True) or after
        result.unload()
        before = source.timing(call, thoroughly=True) or before
        source.unload()
        if change_between(before, after) != change:
            change = "none"
    return Latency(call.signature, call.rows, before, after, change)


def change_between(source: Timing, result: Timing) -> Change:
    def is_ahead(one: Timing, other: Timing) -> bool:
        by_enough = other.ms > max(one.ms * _LEAST_RATIO, one.ms + _LEAST_MS)
        return by_enough and one.high_ms < other.low_ms

    return (
        "faster" if is_ahead(result, source) else "slower" if is_ahead(source, result) else "none"
    )

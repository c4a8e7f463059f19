"""What the gate found."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.gate.accuracy import Labelled
from export_pipeline.transforms.gate.compare import Verdict
from export_pipeline.transforms.gate.latency import Latency
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.causes import refuse_if_unanswerable
from export_pipeline.transforms.runtime.runner import Outcome, first_error
from export_pipeline.transforms.samples.calls import no_input_accepted


@dataclass
class Report:
    mode: str
    calls: Sequence[Call] = ()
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
    def labelled(self) -> Labelled:
        return next((verdict.labelled for verdict in self.verdicts.values()), Labelled())

    def account_for_gaps(self, source_outcomes: Sequence[Outcome]) -> None:
        """Nothing failed. Makes sure that this is not because nothing was compared."""
        figures = next(iter(self.verdicts.values())).figures
        compared = {figure.signature for figure in figures}
        for call, outcome in zip(self.calls, source_outcomes, strict=True):
            if call.signature not in compared and isinstance(outcome, Exception):
                refuse_if_unanswerable(call.signature, outcome)
        if not any(figure.measured for figure in figures):
            why = first_error(source_outcomes) or "every output is empty, NaN or infinite"
            raise Refused(
                f"The source gives no answer that can be compared ({why}). Check its weights, "
                "and set `samples` to a file of real rows."
            )
        for call, outcome in zip(self.calls, source_outcomes, strict=True):
            if call.signature not in compared and call.signature not in self.unchecked:
                if isinstance(outcome, Exception):
                    raise no_input_accepted(call.signature, outcome)
                self.leave_unchecked(call.signature, "it has no outputs")
        self.warnings += [
            f"Output {figure.output!r} of {figure.signature} had no finite value to compare."
            for figure in figures
            if not figure.measured
        ]

    def account_for_label(self, label: str | None, limits: Limits) -> None:
        if not label or self.labelled:
            return
        problem = (
            f"No output predicts the label {label!r}, so there is no accuracy. Labels must be "
            "class numbers from 0, one-hot rows, class names or items that the model gives, or "
            "numbers in an output's shape."
        )
        if limits.max_accuracy_drop is not None:
            raise Refused(problem)
        self.warnings.append(problem)

    def leave_unchecked(self, signature: str, why: str) -> None:
        self.unchecked[signature] = why
        self.warnings.append(f"{signature} was NOT checked: {why}.")

    def to_json(self) -> dict[str, Any]:
        """The manifest's `gate` section."""
        outputs = [
            asdict(figure) | {"loader": loader}
            for loader, verdict in self.verdicts.items()
            for figure in verdict.figures
        ]
        overall = Verdict([f for verdict in self.verdicts.values() for f in verdict.figures])
        # Signatures that share a file see the same rows, so these are not added up.
        sampled, others, generated = Counter[str](), Counter[str](), set()
        for call in self.calls:
            (sampled if call.origin else others)[call.signature] += call.rows * (not call.repeated)
            generated |= {call.signature} if call.generated else set()
        return {
            "mode": self.mode,
            "inputs": "samples" if sampled else "generated" if self.calls else None,
            "rows": max((sampled or others).values(), default=0),
            "generated_for": sorted(generated),
            "loaders": self.loaders,
            "skipped": self.skipped,
            "unchecked": self.unchecked,
            "max_error": overall.max_error,
            "min_agreement": overall.min_agreement,
            "outputs": outputs,
            "live": self.live and _live_json(self.live),
            "latency": self.latency and self.latency.to_json(),
            "accuracy": self.labelled.accuracy(),
        }


def _live_json(live: Verdict) -> dict[str, Any]:
    return {
        "signatures": sorted({figure.signature for figure in live.figures if figure.measured}),
        "max_error": live.max_error,
        "min_agreement": live.min_agreement,
    }

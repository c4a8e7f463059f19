"""How far a result may differ from its source."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.kinds import Kind
from export_pipeline.transforms.precisions import precision_named
from export_pipeline.transforms.text import suggestion

T = TypeVar("T")
Limit = float | Mapping[str, float] | None
"""One figure for all outputs, or a map whose keys are `output` or `signature/output`."""

EXACT = precision_named(None).max_error
_HALF_FUSING = 0.05


@dataclass(frozen=True)
class Limits:
    """What the user asked for, and the defaults for the outputs that this leaves out."""

    max_error: Limit = None
    min_agreement: Limit = None
    max_accuracy_drop: float | None = None
    default_error: float = EXACT
    default_agreement: float = 1.0
    quality: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By metric, the limits that are set: `at_least`, `worse_than_live` and so on."""
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    """The user's `outputs`."""
    typical_error: float = precision_named(None).typical_error

    @classmethod
    def of(cls, settings: Any, source_precision: str | None, precision: str | None) -> Self:
        """The limits for a port; `settings` has the user's limits as attributes."""
        asked = (settings.max_error, settings.min_agreement, settings.max_accuracy_drop)
        quality = {metric: bounds.given for metric, bounds in settings.quality.items()}
        source, result = precision_named(source_precision), precision_named(precision)
        if precision is None or (result == source and not result.is_searched):
            return cls(*asked, quality=quality, kinds=settings.outputs)
        rounding = [result, source] if not result.is_narrow or source.is_mixed else [result]
        return cls(
            *asked,
            default_error=max(one.max_error for one in rounding),
            default_agreement=min(one.min_agreement for one in rounding),
            quality=quality,
            kinds=settings.outputs,
            typical_error=max(one.typical_error for one in rounding),
        )

    def for_tracing(self, source_precision: str | None) -> Self:
        """The limits between a live function and its saved graph, which round alike but for fusing.

        They are the user's own only where those are looser, and never the port's defaults.
        """
        is_half = precision_named(source_precision).is_narrow
        error, agreement = (_HALF_FUSING, 0.99) if is_half else (10 * EXACT, 1.0)
        return type(self)(
            max_error=_each(self.max_error, lambda limit: max(limit, error)),
            min_agreement=_each(self.min_agreement, lambda limit: min(limit, agreement)),
            default_error=error,
            default_agreement=agreement,
            kinds=self.kinds,
            typical_error=2 * error if is_half else type(self).typical_error,
        )

    def error_for(self, signature: str, output: str) -> float:
        return _pick(self.max_error, signature, output, self.default_error)

    def agreement_for(self, signature: str, output: str, default: float | None = None) -> float:
        default = self.default_agreement if default is None else default
        return _pick(self.min_agreement, signature, output, default)

    def loosened_for(self, signature: str, output: str) -> set[str]:
        """The keys by which the user has said what is good enough, in place of our measures."""
        error, agreement = self.error_for(signature, output), self.agreement_for(signature, output)
        is_loose = {
            "max_error": error > self.default_error or error == math.inf,
            "min_agreement": agreement < self.default_agreement or not agreement,
        }
        return {key for key, loose in is_loose.items() if loose}

    def check_names(self, outputs: Iterable[tuple[str, str]]) -> None:
        """Raises if a map names something that is none of these (signature, output) pairs."""
        pairs = list(outputs)
        names = sorted({output for _, output in pairs})
        known = [*names, *(f"{signature}/{output}" for signature, output in pairs)]
        for setting, limit in (
            ("max_error", self.max_error),
            ("min_agreement", self.min_agreement),
            ("outputs", self.kinds),
        ):
            for name in limit if isinstance(limit, Mapping) else ():
                if name not in known:
                    raise ExportError(
                        f"{setting} names the output {name!r}, which the model does not have. "
                        f"Its outputs are: {', '.join(names)}. "
                        + suggestion(name, known, "Name one of them.")
                    )


def for_output(setting: Mapping[str, T], signature: str, output: str) -> T | None:
    return setting.get(f"{signature}/{output}", setting.get(output))


def _pick(limit: Limit, signature: str, output: str, default: float) -> float:
    own = for_output(limit, signature, output) if isinstance(limit, Mapping) else limit
    return default if own is None else own


def _each(limit: Limit, change: Callable[[float], float]) -> Limit:
    if isinstance(limit, Mapping):
        return {name: change(value) for name, value in limit.items()}
    return None if limit is None else change(limit)

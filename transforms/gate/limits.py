"""How far a result may differ from its source."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.precisions import precision_named
from export_pipeline.transforms.text import suggestion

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

    @classmethod
    def of(cls, settings: Any, source_precision: str | None, precision: str | None) -> Self:
        """The limits for a port; `settings` has the user's limits as attributes."""
        asked = (settings.max_error, settings.min_agreement, settings.max_accuracy_drop)
        quality = {metric: bounds.given for metric, bounds in settings.quality.items()}
        source, result = precision_named(source_precision), precision_named(precision)
        if precision is None or (result == source and not result.is_searched):
            return cls(*asked, quality=quality)
        error = result.max_error
        if not result.is_narrow or source.is_mixed:
            error = max(error, source.max_error)
        return cls(*asked, default_error=error, default_agreement=0.99, quality=quality)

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
        )

    def error_for(self, signature: str, output: str) -> float:
        return _pick(self.max_error, signature, output, self.default_error)

    def agreement_for(self, signature: str, output: str) -> float:
        return _pick(self.min_agreement, signature, output, self.default_agreement)

    def check_names(self, outputs: Iterable[tuple[str, str]]) -> None:
        """Raises if a map names something that is none of these (signature, output) pairs."""
        pairs = list(outputs)
        names = sorted({output for _, output in pairs})
        known = [*names, *(f"{signature}/{output}" for signature, output in pairs)]
        for setting, limit in (
            ("max_error", self.max_error),
            ("min_agreement", self.min_agreement),
        ):
            for name in limit if isinstance(limit, Mapping) else ():
                if name not in known:
                    raise ExportError(
                        f"{setting} names the output {name!r}, which the model does not have. "
                        f"Its outputs are: {', '.join(names)}. "
                        + suggestion(name, known, "Name one of them.")
                    )


def _pick(limit: Limit, signature: str, output: str, default: float) -> float:
    if isinstance(limit, Mapping):
        return limit.get(f"{signature}/{output}", limit.get(output, default))
    return default if limit is None else limit


def _each(limit: Limit, change: Callable[[float], float]) -> Limit:
    if isinstance(limit, Mapping):
        return {name: change(value) for name, value in limit.items()}
    return None if limit is None else change(limit)

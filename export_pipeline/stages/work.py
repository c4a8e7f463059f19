"""What one stage hands to the next."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from export_pipeline.config.settings import Settings


@dataclass(frozen=True)
class Work:
    """One export on its way. A stage sees only paths on its own machine."""

    settings: Settings

    traced: Path | None = None
    """The source as a SavedModel (or a checkpoint prefix), before any weight step."""

    live_answers: Path | None = None
    """What the live builder, Keras model or transform answered; `traced` must agree."""

    reference: Path | None = None
    """What the result must answer like: `traced`, after the weight steps."""

    training: Path | None = None
    """A folder with the live object as a checkpoint, optimizer included. Steps change it too."""

    carried: Path | None = None
    """A folder whose contents go into the result as they are, beside the model."""

    result: Path | None = None
    """The folder to publish. It holds real files, never links."""

    signatures: dict[str, str] | None = None
    """The result's signatures, mapped to their names in `reference`; None keeps them all."""

    notes: dict[str, Any] = field(default_factory=dict)
    """JSON for the manifest and the report, by section."""

    warnings: tuple[str, ...] = ()

    def noting(self, *warnings: str, **sections: Any) -> Self:
        """Returns a copy that also carries these warnings and these sections of notes."""
        return replace(self, notes=self.notes | sections, warnings=self.warnings + warnings)

"""What became of an export, and how a display hears of it."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from export_pipeline.transforms.redaction import Redaction

Status = Literal["published", "unchanged", "held", "planned", "checked", "failed"]


@dataclass(frozen=True)
class Result:
    """The outcome of one export. `to_json` gives its entry in the `--json` document."""

    name: str
    status: Status
    version: int | None = None
    """The version that was published or, if nothing needed to be, the one that stands."""
    path: str | None = None
    source_bytes: int | None = None
    bytes: int | None = None
    error: str | None = None
    cause: Literal["refused", "error"] | None = None
    """Why it failed: a check said no, or something went wrong."""
    reason: str = ""
    """Why the export ran, or why it did not have to."""
    warnings: tuple[str, ...] = ()
    seconds: float = 0.0
    notes: dict[str, Any] = field(default_factory=dict, repr=False)
    """What the stages found, by section: `plan`, `gate`, `tracked` and so on."""
    redaction: Redaction = field(default_factory=Redaction, repr=False, compare=False)

    def with_warning(self, text: str) -> Self:
        return replace(self, warnings=(*self.warnings, text))

    def to_json(self, *, figures: bool = False) -> dict[str, Any]:
        """The fields, then the sections of the notes. `figures` are bulky, and for the report."""
        own = {name: getattr(self, name) for name in _OWN_KEYS} | {"warnings": list(self.warnings)}
        left_out = own.keys() if figures else {*own, "figures", "quotes"}
        return own | {name: notes for name, notes in self.notes.items() if name not in left_out}

    def for_report(self) -> dict[str, Any]:
        """`to_json`, with the figures and without what is private."""
        document = self.to_json(figures=True)
        return self.redaction.with_quotes(document.pop("quotes", ()))(document)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        own = {name: document[name] for name in _OWN_KEYS}
        notes = {name: notes for name, notes in document.items() if name not in own}
        own["warnings"] = tuple(own["warnings"])
        return cls(**own, notes=notes)


_OWN_KEYS = [each.name for each in fields(Result) if each.name not in ("notes", "redaction")]


class Watcher:
    """Hears of a run's progress, from any thread. This one ignores it."""

    def planning(self, count: int) -> None:
        """A run of this many exports has begun."""

    def doing(self, name: str, label: str, done: int = 0, total: int | None = None) -> None:
        """An export has begun some work, or has got further with it."""

    def waiting(self, name: str) -> None:
        """An export is planned, and waits for its turn."""

    def finished(self, result: Result) -> None:
        """An export has its result."""

"""What a version says about itself."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from export_pipeline.versions.documents import Document

MANIFEST = "assets.extra/export.json"


class FileCheck(TypedDict):
    bytes: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Manifest(Document):
    key: str
    """Stands for everything that decided this result."""

    source_key: str
    """Like `key`, but without the library versions: what a rollback holds back."""

    settings: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """The user's own notes."""

    libraries: dict[str, str] = field(default_factory=dict)
    gate: dict[str, Any] = field(default_factory=dict)

    files: dict[str, FileCheck] = field(default_factory=dict)
    """Every other file of the version. The store adds those that are not given."""

    notes: dict[str, Any] = field(default_factory=dict)
    """What else the stages noted, by section."""

    plan: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sections = (self.settings, self.libraries, self.gate, self.files, self.notes, self.plan)
        if not all(isinstance(section, dict) for section in (*sections, self.metadata)):
            raise TypeError("a section is not a mapping")
        for name, check in self.files.items():
            if not (isinstance(check["bytes"], int) and isinstance(check["sha256"], str)):
                raise TypeError(f"{name} has no size or no checksum")

    @property
    def inputs(self) -> dict[str, str] | None:
        """A digest of each setting that decided the result."""
        return self.notes.get("inputs")

    @property
    def precision(self) -> str | None:
        """As published: what was asked for, or else what the source had."""
        return (
            self.plan.get("precision")
            or self.settings.get("precision")
            or self.plan.get("source_precision")
        )

"""What one stage hands to the next."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Required, Self, TypedDict, Unpack

from export_pipeline.config.settings import Settings
from export_pipeline.reads.record import Read
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.samples.files import IMAGES_SIGNATURE, SampleFiles
from export_pipeline.transforms.sources.detect import detect
from export_pipeline.versions.manifest import MANIFEST, FileCheck, Manifest

CLASS_NAMES_FILE = Path("assets.extra", "class_names.json")


class SourceNotes(TypedDict, total=False):
    kind: Required[str]
    modules: list[str]
    assets: list[str]
    digest: str
    """Of all that a builder made. `weights_digest` is of its weights alone."""
    weights_digest: str


class Notes(TypedDict, total=False):
    """What the stages found, as the JSON that the manifest, the result and the report show."""

    source: SourceNotes
    source_bytes: int
    files_read: list[Read]
    tracked: dict[str, list[Any]]
    weights: list[dict[str, Any]]
    """A record of each step."""
    preprocess: dict[str, Any]
    images: dict[str, Any]
    """How `serving_images` makes pixels, and for which input."""
    plan: dict[str, Any]
    files: dict[str, FileCheck]
    """Files of the result that were hashed as they were written. No stage may change them."""
    stripped: list[dict[str, Any]]
    gate: dict[str, Any]
    quality: dict[str, Any]
    baseline: str
    """Names the model that `quality` calls live."""
    slices: list[dict[str, Any]]
    """They hold values of the samples, and stay out of the manifest."""
    quotes: list[str]
    """The parts of messages that may hold values of rows. Only the terminal shows them."""
    figures: dict[str, Any]
    """What only the report shows. It is bulky, and stays out of the manifest."""


class RefusedWithNotes(Refused):
    """A refusal that keeps what its stage found, for the result and the report."""

    def __init__(
        self, message: str, notes: Notes | None = None, warnings: Sequence[str] = ()
    ) -> None:
        self.notes, self.warnings = notes or Notes(), tuple(warnings)
        super().__init__(message, self.notes.get("gate"))


@dataclass(frozen=True)
class Published:
    """A version in the store, which may be in a bucket."""

    number: int
    location: str


@dataclass(frozen=True)
class SourcePrecision:
    """How a narrow source was stored, before weight steps widened it to work on its values."""

    name: str
    storage: dict[str, str]
    """The stored type of each tensor, by key."""
    keep_float32: tuple[str, ...]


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

    labelled: Path | None = None
    """A folder with copies of the samples that also hold the label which the transform makes."""

    carried: Path | None = None
    """A folder whose contents go into the result as they are, beside the model."""

    result: Path | None = None
    """The folder to publish. It holds real files, never links."""

    signatures: dict[str, str] | None = None
    """The result's signatures, mapped to their names in `reference`; None keeps them all."""

    source_precision: SourcePrecision | None = None
    """What the port has to return to, as no `precision` is set."""

    scores: Path | None = None
    """What the gate kept of the source's and the result's answers to labelled rows."""

    live: Published | None = None
    baseline: Published | None = None
    """The version that the setting `baseline` names by its number."""

    notes: Notes = field(default_factory=Notes)
    warnings: tuple[str, ...] = ()
    sample_warnings: tuple[str, ...] = ()
    """Those that may quote the samples. They stay out of the manifest."""

    @property
    def precision(self) -> str | None:
        """What to port to. None leaves `reference` as it is."""
        return self.source_precision.name if self.source_precision else self.settings.precision

    @property
    def has_baseline(self) -> bool:
        """Whether there is a model that the result may be no worse than."""
        named = self.settings.baseline
        return bool(self.live) if named == "live" else named != "none"

    def source_bytes(self, model: Path) -> int:
        """As noted, or else the size of `model` without `assets.extra`, which is no part of it."""
        if noted := self.notes.get("source_bytes"):
            return noted
        files = (file for file in detect(model).files if model / "assets.extra" not in file.parents)
        return sum(file.stat().st_size for file in files)

    def labelled_copy(self, index: int, file: str) -> Path:
        assert self.labelled
        return self.labelled / str(index) / f"{Path(file).name}.jsonl"

    def with_labelled_samples(self) -> Self:
        """Returns a copy whose `samples` are those in `labelled`, for each file that has one."""
        if not self.labelled:
            return self
        indices = itertools.count()

        def chosen(file: str) -> str:
            return str(copy) if (copy := self.labelled_copy(next(indices), file)).exists() else file

        samples = self.settings.map_samples(chosen)
        return replace(self, settings=self.settings.model_copy(update={"samples": samples}))

    def with_image_samples(self) -> Self:
        """Returns a copy whose `samples` know how images become pixels, and folders classes."""
        settings, chosen = self.settings, self.notes.get("images", {})

        def told(at: str) -> SampleFiles:
            files = at.files if isinstance(at, SampleFiles) else ()
            return SampleFiles(at, files, settings.image_recipe | chosen, settings.class_names)

        samples = settings.map_samples(told)
        if isinstance(samples, dict) and chosen.get("signature") in samples:
            samples.setdefault(IMAGES_SIGNATURE, samples[chosen["signature"]])
        return replace(self, settings=settings.model_copy(update={"samples": samples}))

    def with_notes(self, *warnings: str, **sections: Unpack[Notes]) -> Self:
        """Returns a copy that also carries these warnings and these sections of notes."""
        return replace(self, notes=self.notes | sections, warnings=self.warnings + warnings)

    def with_quotes(self, quotes: Sequence[str]) -> Self:
        return self.with_notes(quotes=[*self.notes.get("quotes", ()), *quotes]) if quotes else self


def manifest_in(model: Path) -> Manifest | None:
    """The manifest of a model that is one of our versions."""
    with contextlib.suppress(OSError, ExportError):
        return Manifest.from_bytes((model / MANIFEST).read_bytes(), str(model))
    return None

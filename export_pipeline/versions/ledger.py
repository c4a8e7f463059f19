"""The store's permanent records. Each is created once, by whoever comes first, and never changed.

tries/EXPORT.K   the K-th number that an export tried, so that its retries try the same ones
claims/N         who owns number N
endings/N        a tombstone: why version N is not there: it was pruned, or never finished
tags/N           the bucket's checksums of version N, where copying it into place changed them
holds/NAME       a source, or one export of it, that was rolled back; the only record ever deleted
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from export_pipeline.storage import Missing, join
from export_pipeline.storage.backend import Backend
from export_pipeline.storage.locations import version_number
from export_pipeline.versions.documents import Damaged, Document
from export_pipeline.versions.manifest import Manifest

RECORDS = ".export-pipeline"

Record = TypeVar("Record", bound=Document)


def short_name(text: str) -> str:
    """Any text, as a safe name for a file."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


@dataclass(frozen=True, kw_only=True)
class Try(Document):
    number: int


@dataclass(frozen=True, kw_only=True)
class Claim(Document):
    """With no `export`, a number that is merely out of use, such as another tool's."""

    export: str | None = None

    workspace: str = ""
    """Where the version lay, complete, when the claim was made."""

    tags: dict[str, str] = field(default_factory=dict)
    """The version's files, each with the bucket's checksum of it."""

    source_key: str | None = None
    inputs: dict[str, str] | None = None
    """As in the manifest, for a rollback that comes after the version is pruned."""

    restores: int | None = None
    """For a rollback, the version that first had these bytes."""


@dataclass(frozen=True, kw_only=True)
class Tags(Document):
    tags: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Tombstone(Document):
    cause: Literal["pruned", "abandoned"]


@dataclass(frozen=True, kw_only=True)
class Hold(Document):
    source_key: str

    version: int
    """The version that was rolled back."""

    to: int

    inputs: dict[str, str] | None = None
    """Those of the one export of the source that is held. Without them, every export of it is."""

    @property
    def name(self) -> str:
        return _hold_name(self.source_key, self.inputs)

    def __str__(self) -> str:
        origin = "this source" if self.inputs is None else "this source with these settings"
        return (
            f"version {self.version} came from {origin} and was rolled back to version "
            f"{self.to} at {self.created}; --force publishes it again"
        )


def _hold_name(source_key: str, inputs: dict[str, str] | None) -> str:
    return source_key if inputs is None else f"{source_key} {sorted(inputs.items())}"


class Ledger:
    """The records of one model. Methods that write take a scratch folder on the same storage."""

    def __init__(self, backend: Backend, model_dir: str) -> None:
        self._backend, self._root = backend, join(model_dir, RECORDS)

    def claimed(self) -> set[int]:
        names = self._backend.children(join(self._root, "claims"))
        return {number for name in names if (number := version_number(name)) is not None}

    def claim_on(self, number: int) -> Claim | None:
        try:
            return self._read(Claim, f"claims/{number}")
        except Damaged:
            return Claim()  # Its name alone keeps the number out of use.

    def claim(self, number: int, claim: Claim, scratch: str) -> Claim:
        """Returns the claim that stands: this one, or one that came first."""
        try:
            return self._decide(f"claims/{number}", claim, scratch)
        except Damaged:
            return Claim()

    def try_number(self, export: str, turn: int, number: int, scratch: str) -> int:
        """Returns the number that every attempt at this export must try on this turn."""
        return self._decide(f"tries/{export}.{turn}", Try(number=number), scratch).number

    def claims_of(self, export: str) -> Iterator[tuple[int, Claim]]:
        for turn in itertools.count():
            tried = self._read(Try, f"tries/{export}.{turn}")
            if not tried:
                return
            if (claim := self.claim_on(tried.number)) and claim.export == export:
                yield tried.number, claim

    def tombstone_of(self, number: int) -> Tombstone | None:
        return self._read(Tombstone, f"endings/{number}")

    def mark_gone(self, number: int, tombstone: Tombstone, scratch: str) -> Tombstone:
        return self._decide(f"endings/{number}", tombstone, scratch)

    def installed_tags(self, number: int) -> dict[str, str]:
        with contextlib.suppress(Damaged):
            if record := self._read(Tags, f"tags/{number}"):
                return record.tags
        return {}

    def note_tags(self, number: int, tags: dict[str, str], scratch: str) -> None:
        self._decide(f"tags/{number}", Tags(tags=tags), scratch)

    def hold_on_export(self, manifest: Manifest) -> Hold | None:
        names = (_hold_name(manifest.source_key, manifest.inputs), manifest.source_key)
        found = (self._read(Hold, f"holds/{short_name(name)}") for name in names)
        return next(filter(None, found), None)

    def holds(self) -> list[Hold]:
        names = self._backend.children(join(self._root, "holds"))
        found = (self._read(Hold, f"holds/{name}") for name in names if not name.startswith("."))
        return [hold for hold in found if hold]

    def hold(self, hold: Hold, scratch: str) -> None:
        self._decide(f"holds/{short_name(hold.name)}", hold, scratch)

    def release(self, name: str) -> None:
        location = join(self._root, "holds", short_name(name))
        if self._backend.stat(location):  # Publishing alone should need no right to delete records.
            self._backend.delete(location)

    def _read(self, kind: type[Record], name: str) -> Record | None:
        location = join(self._root, name)
        with contextlib.suppress(Missing):
            return kind.from_bytes(self._backend.read(location), location)
        return None

    def _decide(self, name: str, record: Record, scratch: str) -> Record:
        """Returns the record that stands under this name, creating it if none does."""
        while not (standing := self._read(type(record), name)):
            if self._backend.create(join(self._root, name), record.to_bytes(), scratch):
                return record
        return standing

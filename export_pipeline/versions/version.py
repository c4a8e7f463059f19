"""One numbered folder, and whether it is what its manifest says."""

import contextlib
from dataclasses import dataclass
from typing import Literal

from export_pipeline.storage import Missing, checksum, join
from export_pipeline.storage.backend import Backend, Entry
from export_pipeline.storage.parallel import Transfer
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.saved_model import MODEL_FILES
from export_pipeline.versions.documents import Damaged, timestamp
from export_pipeline.versions.ledger import Claim
from export_pipeline.versions.manifest import MANIFEST, Manifest

Kind = Literal["savedmodel", "training"]


@dataclass(frozen=True)
class Version:
    number: int
    path: str

    created: str | None
    """When it was published, in ISO 8601 and UTC."""

    bytes: int
    """Of all its files."""

    manifest: Manifest | None
    """None if another tool wrote the version, or if the manifest is damaged."""

    problems: tuple[str, ...] = ()
    """What is wrong at a glance, from names and sizes. `VersionStore.check` reads the bytes too."""

    restores: int | None = None
    """For a rollback, the version that first had these bytes."""

    kind: Kind | None = "savedmodel"
    """What it is or, if damaged, was. None: by all signs it never held a model."""

    @property
    def origin(self) -> int:
        return self.number if self.restores is None else self.restores


def numbered(versions: list[Version], number: int) -> Version:
    for version in reversed(versions):
        if version.number == number:
            return version
    raise ExportError(f"There is no version {number}. Choose from {listed(versions)}.")


def listed(versions: list[Version]) -> str:
    numbers = [str(version.number) for version in versions]
    return ", ".join(numbers if len(numbers) <= 12 else [*numbers[:3], "…", *numbers[-8:]])


def read_version(backend: Backend, number: int, path: str, claim: Claim | None) -> Version:
    files = backend.files(path)
    ours = claim if claim and claim.export else None
    manifest, problems = None, []
    try:
        if MANIFEST in files:
            with contextlib.suppress(Missing):
                manifest = Manifest.from_bytes(backend.read(join(path, MANIFEST)), MANIFEST)
    except Damaged as error:
        problems = [str(error)]
    if manifest:
        problems = _against_manifest(files, manifest)
    elif not problems:
        missing = [f"{name} is missing" for name in ours.tags if name not in files] if ours else []
        problems = missing or _against_custom(files)
    modified = max((entry.modified for entry in files.values()), default=None)
    dated = ours or manifest
    return Version(
        number=number,
        path=path,
        created=dated.created if dated else None if modified is None else timestamp(modified),
        bytes=sum(entry.size for entry in files.values()),
        manifest=manifest,
        problems=tuple(problems),
        restores=ours.restores if ours else None,
        kind=_kind(set(files), manifest, ours),
    )


def _kind(names: set[str], manifest: Manifest | None, ours: Claim | None) -> Kind | None:
    if ours and (not names or names & ours.tags.keys()):
        names = names | ours.tags.keys()
    names = names | (manifest.files.keys() if manifest else set())
    if any(name in MODEL_FILES or name.startswith("variables/variables.") for name in names):
        return "savedmodel"
    return "training" if MANIFEST in names else None


def changed_files(backend: Backend, version: Version, good_tags: dict[str, str]) -> list[str]:
    """Checksums the files, but for those that still have a tag that is known to be good."""
    if not version.manifest:
        return []
    expected = version.manifest.files
    # Files of the wrong size are among the version's problems already.
    suspects = [
        name
        for name, entry in backend.files(version.path).items()
        if name in expected
        and entry.size == expected[name]["bytes"]
        and not (entry.tag and entry.tag == good_tags.get(name))
    ]
    transfer = Transfer("checking", sum(expected[name]["bytes"] for name in suspects))

    def problem(name: str) -> str | None:
        with contextlib.suppress(Missing):
            same = checksum(join(version.path, name), transfer.advance) == expected[name]["sha256"]
            return None if same else f"{name} does not match its checksum"
        return f"{name} is missing"

    return [found for found in transfer.each(problem, suspects) if found]


def _against_manifest(files: dict[str, Entry], manifest: Manifest) -> list[str]:
    problems = [] if manifest.files else [f"{MANIFEST} lists no files"]
    for name, expected in manifest.files.items():
        if name not in files:
            problems.append(f"{name} is missing")
        elif files[name].size != expected["bytes"]:
            problems.append(f"{name} has {files[name].size} bytes, not {expected['bytes']}")
    # File managers and NFS leave hidden files behind, which no loader reads.
    foreign = sorted(files.keys() - manifest.files.keys() - {MANIFEST})
    return problems + [
        f"{name} is not in the manifest" for name in foreign if "/." not in f"/{name}"
    ]


def _against_custom(files: dict[str, Entry]) -> list[str]:
    """Without a manifest, all there is to go by is what a SavedModel usually holds."""
    if not any(name in files and files[name].size for name in MODEL_FILES):
        return ["saved_model.pb is missing or empty"]
    has_index = "variables/variables.index" in files
    has_data = any(name.startswith("variables/variables.data-") for name in files)
    if has_index != has_data:
        return [f"variables/variables.{'data-*' if has_index else 'index'} is missing"]
    return []

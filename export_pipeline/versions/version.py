"""One numbered folder, and whether it is what its manifest says."""

import contextlib
from dataclasses import dataclass

from export_pipeline.storage import Missing, checksum, join
from export_pipeline.storage.backend import Backend, Entry
from export_pipeline.storage.parallel import Transfer
from export_pipeline.transforms.sources.saved_model import MODEL_FILES
from export_pipeline.versions.documents import Damaged, timestamp
from export_pipeline.versions.ledger import Claim
from export_pipeline.versions.manifest import MANIFEST, Manifest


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

    @property
    def origin(self) -> int:
        return self.number if self.restores is None else self.restores


def read_version(backend: Backend, number: int, path: str, claim: Claim | None) -> Version:
    files = backend.files(path)
    ours = claim if claim and claim.export else None
    manifest, problems = None, []
    try:
        manifest = Manifest.from_bytes(backend.read(join(path, MANIFEST)), MANIFEST)
        problems = _against_manifest(files, manifest)
    except Damaged as error:
        problems = [str(error)]
    except Missing:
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
    )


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

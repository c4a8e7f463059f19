"""Filling a workspace with a whole version."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from export_pipeline.storage import checksum, join
from export_pipeline.storage.local import DISK
from export_pipeline.storage.parallel import Transfer
from export_pipeline.transforms.errors import ExportError
from export_pipeline.versions.folders import VersionFolder
from export_pipeline.versions.manifest import MANIFEST, FileCheck, Manifest
from export_pipeline.versions.version import Version


def stage_folder(
    base: VersionFolder, workspace: str, folder: Path, manifest: Manifest
) -> dict[str, str]:
    """Stages a local folder and its manifest. Returns the files' tags."""
    staged = base.staged(workspace)
    sizes = {name: entry.size for name, entry in DISK.files(str(folder)).items()}
    sizes.pop(MANIFEST, None)  # A source that we published brings its old one along.
    if not sizes:
        raise ExportError(f"{folder} holds no files, so there is nothing to publish.")
    transfer = Transfer("storing", sum(sizes.values()))
    sums = {
        n: known["sha256"] for n, known in manifest.files.items() if known["bytes"] == sizes.get(n)
    }

    def add_up(name: str) -> None:
        sums[name] = checksum(folder / name, lambda _: transfer.advance(0))  # To hear of a stop.

    # Side by side, the checksums are done while the disk or the network is still writing.
    jobs: list[Callable[[], None]] = []
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        jobs.append(partial(base.stage, folder / name, join(staged, name), transfer.advance))
        if name not in sums:
            jobs.append(partial(add_up, name))
    transfer.each(lambda job: job(), jobs)

    files = {name: FileCheck(bytes=size, sha256=sums[name]) for name, size in sizes.items()}
    data = replace(manifest, files=files).to_bytes()
    base.backend.write(join(staged, MANIFEST), data)
    return _completed(base, str(folder), staged, sizes | {MANIFEST: len(data)})


def stage_version(base: VersionFolder, workspace: str, version: Version) -> dict[str, str]:
    """Stages a copy of a published version, byte for byte. Returns the files' tags."""
    staged = base.staged(workspace)
    sizes = {name: entry.size for name, entry in base.backend.files(version.path).items()}
    if sum(sizes.values()) != version.bytes:
        raise ExportError(f"{version.path} changed or was pruned while it was being read.")
    transfer = Transfer("copying", version.bytes)

    def copy(name: str) -> None:
        # Never a link: damage to one version must not reach another.
        base.backend.copy(join(version.path, name), join(staged, name), transfer.advance)

    transfer.each(copy, sizes)
    return _completed(base, version.path, staged, sizes)


def _completed(
    base: VersionFolder, source: str, staged: str, sizes: dict[str, int]
) -> dict[str, str]:
    base.complete(source, staged)
    found = base.backend.files(staged)
    if {name: entry.size for name, entry in found.items()} != sizes:
        raise ExportError(
            f"{base.model_dir}: the files changed while they were being stored, so nothing was "
            "published. Run again."
        )
    return {name: entry.tag for name, entry in found.items()}

"""The last stage: it writes the manifest and makes the result the next version."""

from dataclasses import replace
from pathlib import Path

from export_pipeline.plan.identity import libraries
from export_pipeline.plan.job import UNPUBLISHED_NOTES, Job
from export_pipeline.plan.unchanged import holds_on
from export_pipeline.reads.sealing import sealed
from export_pipeline.stages.work import Published
from export_pipeline.storage.local import DISK
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.redaction import WITHHELD
from export_pipeline.transforms.text import listing
from export_pipeline.versions import Manifest, Version, VersionStore
from export_pipeline.versions.manifest import MANIFEST, FileCheck


def with_rivals(job: Job) -> Job:
    """Tells the job's work which versions it is held to, as the store is now."""
    store, number = VersionStore(job.model_dir), job.settings.baseline
    live, baseline = None if job.settings.to_train_on else store.live(), None
    if isinstance(number, int):
        versions = {version.number: version for version in store.versions()}
        if number not in versions:
            raise ExportError(
                f"`baseline` names version {number}, which {job.model_dir} does not have. Its "
                f"versions are: {listing(versions)}. Name one of them, a model, live or none."
            )
        baseline = Published(number, versions[number].path)
    held_to = Published(live.number, live.path) if live else None
    return replace(job, work=replace(job.work, live=held_to, baseline=baseline))


def publish(job: Job, folder: Path, live: Published | None) -> Job:
    """Raises `Overtaken` if `live`, against which the result was checked, is no longer live."""
    store = VersionStore(job.model_dir)
    holds = holds_on(job, store)  # A rollback may have come while the export ran.
    if holds and not job.run_options.force:
        return job.ending("held", store.newest(), reason=str(next(iter(holds.values()))), notes={})
    job = with_changed_inputs(job)
    if job.run_options.check:
        return job.ending("checked", bytes=_size_as_version(folder, _manifest(job)))
    settings = job.settings
    is_held_to_live = not settings.to_train_on and (
        settings.compatible or settings.baseline == "live"
    )
    version = store.publish(
        folder,
        _manifest(job),
        job.id,
        settings.version_number,
        if_live=(live.number if live else None) if is_held_to_live else "any",
    )
    for name in holds:
        store.release(name)
    return published(job, version, store)


def published(job: Job, version: Version, store: VersionStore) -> Job:
    """Ends a job whose version is in the store."""
    job = job.with_notes(*store.warnings_for(version))
    return job.ending("published", version).pruned(store)


def with_changed_inputs(job: Job) -> Job:
    """Refuses rewritten inputs. If files only came or went, no later run may trust the key."""
    assert job.inputs
    # Once uploaded, the launcher's files are out of reach, and their copies cannot change.
    if not job.inputs.changed(in_buckets_only=bool(job.uploaded)):
        return job
    identity = replace(job.identity, parts=job.identity.parts | {"an input in use": job.id})
    return replace(job, identity=identity)


def _size_as_version(folder: Path, manifest: Manifest) -> int:
    """With the manifest that the store would write. Every checksum in it has the same length."""
    sizes = {name: file.size for name, file in DISK.files(str(folder)).items() if name != MANIFEST}
    files = {name: FileCheck(bytes=size, sha256="0" * 64) for name, size in sizes.items()}
    return sum(sizes.values()) + len(replace(manifest, files=files).to_bytes())


def _manifest(job: Job) -> Manifest:
    redaction = job.redaction.with_quotes(job.work.notes.get("quotes", ()))
    left_out = ("files_read", "files", *UNPUBLISHED_NOTES)
    notes = {name: section for name, section in job.work.notes.items() if name not in left_out}
    notes = redaction(notes | {"warnings": job.work.warnings})
    if reads := job.work.notes.get("files_read"):
        notes["files_read"] = sealed(reads, job.identity.secret)
    settings = job.settings.map_locations(redaction.name_of).model_dump(by_alias=True)
    metadata = settings.pop("metadata")
    glance = {"glance": job.glance} if job.glance else {}
    return Manifest(
        key=job.identity.key,
        source_key=job.identity.source_key,
        settings=settings | {"args": dict.fromkeys(job.settings.args, WITHHELD)},
        metadata=metadata,
        libraries=libraries(),
        plan=notes.pop("plan", {}),
        gate=notes.pop("gate", {}),
        files=job.work.notes.get("files", {}),
        notes=notes | {"inputs": job.identity.parts, "export_id": job.id} | glance,
    )

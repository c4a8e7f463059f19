"""The last stage: it writes the manifest and makes the result the next version."""

from dataclasses import replace
from pathlib import Path

from export_pipeline.plan.identity import libraries
from export_pipeline.plan.job import Job
from export_pipeline.plan.unchanged import holds_on
from export_pipeline.versions import Manifest, Version, VersionStore

_NOT_IN_NOTES = ("plan", "gate", "figures")


def publish(job: Job, folder: Path) -> Job:
    store = VersionStore(job.model_dir)
    holds = holds_on(job.identity, store)  # A rollback may have come while the export ran.
    if holds and not job.run_options.force:
        return job.ending("held", store.newest(), reason=str(next(iter(holds.values()))), notes={})
    job = with_changed_inputs(job)
    version = store.publish(folder, _manifest(job), job.id, job.settings.version_number)
    for source_key in holds:
        store.release(source_key)
    return published(job, version, store)


def published(job: Job, version: Version, store: VersionStore) -> Job:
    """Ends a job whose version is in the store."""
    if job.settings.version_number is not None and (warning := store.warning_for(version.number)):
        job = job.warning(warning)
    if not loads_from(version.path):
        job = job.warning(
            f"TensorFlow reads the brackets or backslashes in {job.model_dir} as a pattern, and "
            "will not find the weights there. Serve the model from a path without them"
        )
    return job.ending("published", version).pruned(store)


def loads_from(location: str) -> bool:
    """Whether TensorFlow, which takes a checkpoint's path for a glob, finds files in this place."""
    return "[" not in location and "\\" not in location


def with_changed_inputs(job: Job) -> Job:
    """If an input was written to since it was hashed, no later run may trust the key."""
    assert job.inputs
    # Once uploaded, the launcher's files are out of reach, and their copies cannot change.
    if not (changed := job.inputs.changed(in_buckets_only=bool(job.uploaded))):
        return job
    identity = replace(job.identity, parts=job.identity.parts | {"an input in use": job.id})
    warning = f"{changed[0]} was written to during the export, so the next run will export it again"
    return replace(job, identity=identity).warning(warning)


def _manifest(job: Job) -> Manifest:
    notes = job.work.notes
    return Manifest(
        key=job.identity.key,
        source_key=job.identity.source_key,
        settings=job.settings.model_dump(by_alias=True),
        libraries=libraries(),
        plan=notes.get("plan", {}),
        gate=notes.get("gate", {}),
        notes={name: section for name, section in notes.items() if name not in _NOT_IN_NOTES}
        | {"inputs": job.identity.parts, "export_id": job.id, "warnings": job.work.warnings},
    )

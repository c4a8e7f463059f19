"""Decides whether an export has to run. To call a changed model unchanged is the worst fault."""

from dataclasses import replace

from export_pipeline.config.fields import FunctionName
from export_pipeline.plan.identity import FILES_READ, TRACED, Identity
from export_pipeline.plan.job import Job
from export_pipeline.reads.record import first_changed
from export_pipeline.reads.sealing import unsealed
from export_pipeline.versions import Hold, Version, VersionStore


def judge(job: Job, store: VersionStore) -> Job:
    """Ends a job that need not run, and gives any other its reason.

    A builder is judged twice: before tracing, by what is known then, and afterwards.
    """
    if job.run_options.force:
        return replace(job, reason="forced")
    newest = store.newest()
    identity, reason = _compare(job, newest, store)
    if newest and newest.manifest:
        size = newest.manifest.notes.get("source_bytes") or 0
        job = replace(job, expected_bytes=max(job.expected_bytes, size))
    wanted = job.settings.version_number
    if newest and not reason and wanted in (None, newest.number):
        return job.ending("unchanged", newest, reason=f"same as version {newest.number}")
    if not identity.awaited and (holds := holds_on(replace(job, identity=identity), store)):
        return job.ending("held", newest, reason=str(next(iter(holds.values()))), notes={})
    if wanted is not None and newest and wanted != newest.number:
        numbered = next((found for found in store.versions() if found.number == wanted), None)
        if numbered and not _compare(job, numbered, store)[1]:
            return job.ending("unchanged", numbered, reason=f"same as version {wanted}")
    # What the plan found, such as the name of a changed module, says more than a second look.
    first_look = job.reason if job.settings.depends_on is not None else ""
    return replace(job, reason=first_look or reason or "version_number changed")


def holds_on(job: Job, store: VersionStore) -> dict[str, Hold]:
    """The rollbacks that keep this export from being published, by name."""
    return {
        name: hold
        for name, hold in store.holds().items()
        if job.identity.has_source(hold.source_key)
        and (hold.inputs is None or job.identity.has_settings(hold.inputs, job.settings))
    }


def _compare(job: Job, version: Version | None, store: VersionStore) -> tuple[Identity, str]:
    """Returns all that is known of the job's identity, and how it differs from a version."""
    identity = job.identity
    if version is None:
        return identity, "no earlier version"
    if version.problems:
        return identity, f"version {version.number} is damaged: {version.problems[0]}"
    if version.manifest is None:
        return identity, f"version {version.number} was written by another tool"
    notes = version.manifest.notes
    differences = []
    reads = unsealed(notes.get("files_read"), identity.secret)
    if identity.awaited == FILES_READ and reads is not None:
        builder = job.settings.source
        assert isinstance(builder, FunctionName)
        import_path = job.run_options.import_path
        if name := first_changed(reads, builder, () if builder.is_file else import_path):
            differences.append(f"{name} changed")
        else:
            identity = identity.with_reads(reads)
    differences += identity.differences(notes.get("inputs", {}), version.manifest.libraries)
    if differences:
        return identity, "; ".join(differences)
    if identity.awaited:
        hint = "a builder without depends_on is traced each time"
        return identity, hint if identity.awaited == TRACED else "its files are not on record"
    if identity.key != version.manifest.key:
        return identity, f"version {version.number} has another key"
    if problems := store.check(version):
        return identity, f"version {version.number} is damaged: {problems[0]}"
    return identity, ""

"""`keep_versions`, which applies to unchanged exports as to published ones."""

from dataclasses import replace

from export_pipeline.plan.job import Job
from export_pipeline.transforms.errors import ExportError
from export_pipeline.versions import VersionStore


def pruned(job: Job, store: VersionStore) -> Job:
    """Applies `keep_versions` to a job that has ended. Its version stands whatever happens."""
    result = job.result
    if result is None or result.status == "held" or job.settings.keep_versions is None:
        return job
    try:
        store.prune(job.settings.keep_versions, spare=result.version)
    except ExportError as error:
        return replace(job, result=result.with_warning(f"old versions were not pruned: {error}"))
    return job

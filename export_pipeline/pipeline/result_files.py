"""How results get back from workers: as files in staging, which works on every runner."""

import contextlib
import json

from export_pipeline import storage
from export_pipeline.plan.job import Job
from export_pipeline.plan.result import Result
from export_pipeline.storage.schemes import backend_for


def post(job: Job) -> None:
    assert job.result
    # An attempt that lost a race with its twin must not hide the twin's success.
    if job.result.status != "failed" or not posted(job):
        document = json.dumps(job.result.to_json(figures=True), default=str)
        storage.write_bytes(storage.join(_folder(job.staging), job.id), document.encode())


def posted(job: Job) -> Result | None:
    with contextlib.suppress(storage.Missing):
        document = storage.read_bytes(storage.join(_folder(job.staging), job.id))
        return Result.from_json(json.loads(document))
    return None


def posted_ids(staging: str) -> set[str]:
    return set(backend_for(staging).children(_folder(staging)))


def _folder(staging: str) -> str:
    return storage.join(staging, "results")

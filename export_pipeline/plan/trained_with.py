"""Keeps a bundle's model with the transform that it was first published with."""

from export_pipeline.plan.identity import TRACED
from export_pipeline.plan.job import Job
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.redaction import last_name
from export_pipeline.versions import Manifest, VersionStore


def check_transform(job: Job) -> Job:
    """Refuses another analysis under an unchanged model, unless the user has named it.

    Notes which it is. Only its name is kept: a version holds no path.
    """
    assert job.inputs
    assert job.inputs.settings.preprocess
    assert job.settings.preprocess
    given, found = str(job.settings.preprocess.from_), str(job.inputs.settings.preprocess.from_)
    name = None if job.identity.analysis else last_name(found)
    notes = job.work.notes["preprocess"]
    for version in reversed(VersionStore(job.model_dir).versions() if job.settings.source else []):
        if not (version.manifest and _has_same_model(job, version.manifest)):
            continue
        earlier = version.manifest.notes["preprocess"]
        is_same = earlier.get("transform") == notes["transform"]
        is_named = name and last_name(given) == name and _is_new_name(name, version.manifest)
        if not (is_same or is_named or job.identity.has_source(version.manifest.source_key)):
            earlier_one = f" ({old})" if (old := earlier.get("from")) else ""
            step = "rename its folder" if name and given == found else f"set `from` to {found}"
            raise Refused(
                f"The model is the one in version {version.number}, but its transform has been "
                "analysed again, so ids and scales may no longer be those that it learnt. Train it "
                "again, or point `preprocess.from` at the analysis that it was trained with"
                f"{earlier_one}. If that is the new one, {step}."
            )
        break
    return job.with_notes(preprocess=notes | {"from": name})


def _is_new_name(name: str, manifest: Manifest) -> bool:
    """A folder that was written over keeps its name, and nobody has chosen what it now holds."""
    preprocess = manifest.settings.get("preprocess") or {}
    return name != manifest.notes["preprocess"].get("from", last_name(preprocess.get("from") or ""))


def _has_same_model(job: Job, manifest: Manifest) -> bool:
    if not (earlier := manifest.notes.get("preprocess")):
        return False
    if "model" in earlier:
        return bool(earlier["model"] == job.work.notes["preprocess"]["model"])
    parts = manifest.notes.get("inputs", {})  # The first release noted no more than these.
    return all(
        parts.get(name) == job.identity.parts.get(name)
        for name in ("source", "args", "depends_on", "weights", TRACED)
    )

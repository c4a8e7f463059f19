"""The warm-up requests of a result that has passed the gate."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from export_pipeline.config.settings import Settings
from export_pipeline.stages.serving import server_setup
from export_pipeline.stages.work import Work, manifest_in
from export_pipeline.transforms.passes.xla import ops_for_xla
from export_pipeline.transforms.runtime import warmup
from export_pipeline.transforms.runtime.effects import changes_state
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.served import ServedModel
from export_pipeline.transforms.samples.calls import plan_calls
from export_pipeline.transforms.samples.made_up import made_up_requests, real_requests
from export_pipeline.transforms.savedmodel.callers import why_no_batching
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.savedmodel.interface import interface_of
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.versions.manifest import MANIFEST


def warm_up(work: Work) -> Work:
    """Adds to notes["gate"] the signatures that have warm-up requests, and where those are from."""
    result = work.result
    assert result
    notes: dict[str, object] = {"warmup": [], "warmup_inputs": None}
    try:
        if work.settings.warmup and (work.settings.samples or _has_warmup(result)):
            notes |= _write(work, SavedModel(result))
    except LoaderError as error:
        work = work.with_notes(f"The warm-up requests were left out, as they fail: {error}")
    if not notes["warmup_inputs"]:
        warmup.remove_warmup(result)
    return work.with_notes(gate=work.notes["gate"] | notes)


def warm_up_failure(work: Work) -> str | None:
    """Why the server would not get past the warm-up requests of a result that is not ours."""
    assert work.result
    if not _has_warmup(work.result):
        return None
    try:
        with ServedModel(SavedModel(work.result), server_setup(work.settings)) as served:
            warmup.replay_warmup(served)
    except LoaderError as error:
        return f"Its warm-up requests would stop Serving's load: {error}"
    return None


def _write(work: Work, model: SavedModel) -> dict[str, object]:
    """Requests in the samples' shapes replace those that came with the source."""
    settings, source = work.settings, work.traced or work.reference
    origin = "source" if _has_warmup(model.folder) else None
    batches = _first_samples(model, settings)
    if origin and source and _may_hold_samples(source):
        origin, batches = None, batches or warmup.read_warmup(model.folder)
    are_real = settings.warmup == "samples"
    find = real_requests if are_real else made_up_requests
    with ServedModel(model, server_setup(settings)) as served:
        requests = {
            name: request
            for name in _warmable(model, settings)
            if name in batches
            and (request := _first_batched(served, name, find(served, name, batches[name])))
        }
        if requests:
            warmup.write_warmup(model.folder, requests)
            origin = "samples" if are_real else "generated"
        return {"warmup": warmup.replay_warmup(served), "warmup_inputs": origin} if origin else {}


def _has_warmup(model: Path) -> bool:
    return (model / warmup.WARMUP_FILE).exists()


def _may_hold_samples(source: Path) -> bool:
    """The first release stored sample rows, and its manifests name no origin."""
    manifest = manifest_in(source)
    origin = manifest and manifest.gate.get("warmup_inputs")
    return (source / MANIFEST).exists() and origin not in ("generated", "source")


def _first_samples(model: SavedModel, settings: Settings) -> dict[str, Arrays]:
    names = {name: name for name in model.signatures}
    plan = plan_calls(
        model,
        settings.samples,
        settings.label,
        names,
        probes=(),
        rounds=1,
        encoding=settings.encoding,
    )
    return {call.signature: call.inputs for call in plan.calls if call.origin}


def _warmable(model: SavedModel, settings: Settings) -> list[str]:
    """The file must load with batching on too, whatever `server` says, and must change no state."""
    compiled = {} if settings.server.xla else ops_for_xla(model)
    return [
        name
        for name, signature in interface_of(model).items()
        if not (name in compiled or why_no_batching(signature) or changes_state(model, name))
    ]


def _first_batched(served: ServedModel, name: str, requests: Iterable[Arrays]) -> Arrays | None:
    for request in requests:
        with contextlib.suppress(LoaderError):
            served.check_batching(name, request)
            return request
    return None

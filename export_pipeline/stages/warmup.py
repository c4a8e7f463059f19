"""The warm-up requests of a result that has passed the gate."""

from export_pipeline.config.settings import Settings
from export_pipeline.stages.work import Work
from export_pipeline.transforms.runtime import warmup
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.runner import session_config
from export_pipeline.transforms.samples.calls import plan_calls
from export_pipeline.transforms.savedmodel.model import SavedModel


def warm_up(work: Work) -> Work:
    """Adds the signatures that have warm-up requests to notes["gate"]."""
    assert work.result
    settings, warmed = work.settings, []
    if not settings.warmup:
        warmup.remove_warmup(work.result)
    elif settings.samples or (work.result / warmup.WARMUP_FILE).exists():
        model = SavedModel(work.result)
        calls = _first_samples(model, settings)
        try:
            warmed = warmup.write_warmup(model, calls, session_config(bool(settings.device)))
        except LoaderError as error:
            work = work.with_notes(f"The warm-up requests were left out, as they fail: {error}")
    return work.with_notes(gate=work.notes["gate"] | {"warmup": warmed})


def warm_up_failure(work: Work) -> str | None:
    """Why the server would not get past the warm-up requests of a result that is not ours."""
    assert work.result
    try:
        warmup.replay_warmup(work.result, session_config(bool(work.settings.device)))
    except LoaderError as error:
        return f"Its warm-up requests would stop Serving's load: {error}"
    return None


def _first_samples(model: SavedModel, settings: Settings) -> list[Call]:
    names = {name: name for name in model.signatures}
    return plan_calls(
        model,
        settings.samples,
        settings.label,
        names,
        probes=(),
        rounds=1,
        encoding=settings.encoding,
    ).calls

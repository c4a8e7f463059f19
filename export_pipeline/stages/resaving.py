"""What the stages share that load a model, put something in front of it, and save it again."""

from pathlib import Path
from typing import Any

from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError, Refused, brief
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.live import LiveAnswers
from export_pipeline.transforms.precision.detect import precision_of
from export_pipeline.transforms.runtime.confine import load_for_saving
from export_pipeline.transforms.runtime.runner import ModelRunner


def check_tracing(work: Work) -> None:
    """The gate will see only the bundle, so the model is held to its live answers here."""
    if not (work.traced and work.live_answers):
        return
    recorded = LiveAnswers(work.live_answers)
    with ModelRunner.source(work.traced) as traced:
        precision = precision_of(traced.model)
        limits = Limits.of(work.settings, precision, precision).for_tracing(precision)
        verdict = recorded.judge(traced.model, traced.answer(recorded.calls), limits)
    for failure in verdict.failures:
        raise Refused(f"Before bundling, the saved model differs from the live one: {failure}")


def load_to_resave(folder: Path) -> Any:
    if not folder.is_dir():
        raise ExportError("`preprocess` needs a model to feed, and a checkpoint has only weights.")
    try:
        return load_for_saving(folder)
    except Refused:
        raise
    except Exception as error:  # Old and damaged models raise nearly every type here.
        raise ExportError(f"The model does not load for bundling: {brief(error)}") from error

"""Loads, traces and asks the source as a Python object.

Each stage that needs it loads it, since only paths pass on.
"""

import tempfile
from pathlib import Path
from typing import Any

from export_pipeline.config.fields import FunctionName, InMemory
from export_pipeline.config.settings import Settings
from export_pipeline.transforms.gate.live import Functions, record_live_answers
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.sources.detect import detect
from export_pipeline.transforms.sources.source import LiveSource, Source, renamings
from export_pipeline.transforms.tracing.save import Traced, save_traced
from export_pipeline.transforms.user_code.functions import call_builder


def load_source(settings: Settings, source: Source | None = None) -> Any:
    """What the builder returns, or what the files of a `LiveSource` hold."""
    if isinstance(settings.source, InMemory):
        return settings.source.model()
    if isinstance(settings.source, FunctionName):
        return call_builder(settings.source, settings.args)
    with tempfile.TemporaryDirectory(prefix="export-pipeline-") as scratch:
        source = source or detect(str(settings.source)).unpacked(Path(scratch))
        assert isinstance(source, LiveSource)
        return source.load(trusted=settings.trust_lambda_layers, to_train_on=settings.to_train_on)


def save_source(settings: Settings, built: Any, folder: Path) -> Traced:
    """Traces what `load_source` gave, or a model like it, into a SavedModel."""
    return save_traced(
        built,
        folder,
        renamings(settings.signatures, settings.source),
        device=settings.device,
        keep_gradients=any(step.finetune for step in settings.weights),
        output_names=settings.output_names,
        strip_summaries=settings.strip_control_dependencies,
    )


def record_answers(
    settings: Settings, functions: Functions, model: SavedModel, folder: Path
) -> Path | None:
    """What the live `functions` answer, if the gate is to hold `model` to that."""
    if settings.verify != "outputs":
        return None
    file = folder / "live_answers"
    return record_live_answers(
        functions, model, settings.samples, settings.label, file, settings.encoding
    )

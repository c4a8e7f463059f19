"""The source as a Python object. Each stage that needs it loads it, since only paths pass on."""

import tempfile
from pathlib import Path
from typing import Any

from export_pipeline.config.fields import FunctionName, InMemory
from export_pipeline.config.settings import Settings
from export_pipeline.transforms.sources.detect import detect
from export_pipeline.transforms.sources.source import LiveSource, Source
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

"""From a path or URL to its contents."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from export_pipeline import storage
from export_pipeline.inspection.contents import Contents
from export_pipeline.inspection.keras_files import open_keras
from export_pipeline.inspection.tensorflow_files import open_checkpoint, open_saved_model
from export_pipeline.transforms.sources.detect import detect


@contextlib.contextmanager
def opened(location: str) -> Iterator[Contents]:
    """The model at `location`, or the newest one in a folder of versions or checkpoints."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="catalog-")))
        source = detect(storage.fetch(location, scratch, newest_only=True))
        if source.kind == "keras":
            contents = open_keras(source, scratch, stack)
        elif source.kind == "checkpoint":
            contents = open_checkpoint(source)
        else:
            contents = open_saved_model(source)
        contents.location = location if storage.is_remote(location) else str(source.path)
        contents.tensors.sort(key=lambda tensor: tensor.role != "weight")
        yield contents

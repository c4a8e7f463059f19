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
from export_pipeline.transforms.sources.frozen_graph import FrozenGraph
from export_pipeline.transforms.sources.keras_model import KerasSource
from export_pipeline.transforms.sources.saved_model import SavedModelSource
from export_pipeline.transforms.sources.source import Source


@contextlib.contextmanager
def opened(location: str) -> Iterator[Contents]:
    """The model at `location`, or the newest one in a folder of versions or checkpoints."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="catalog-")))
        source = storage.fetch_source(location, scratch)
        contents = _open(source, scratch, stack)
        is_copy = source.path.is_relative_to(scratch)
        contents.location = location if is_copy else str(source.path)
        contents.tensors.sort(key=lambda tensor: tensor.role != "weight")
        yield contents


def _open(source: Source, scratch: Path, stack: contextlib.ExitStack) -> Contents:
    """A kind whose weights cannot be read where they lie is shown as the SavedModel it makes."""
    if isinstance(source, SavedModelSource):
        return open_saved_model(source)
    if isinstance(source, KerasSource):
        return open_keras(source, scratch, stack)
    if source.checkpoint:
        return open_checkpoint(source)
    if isinstance(source, FrozenGraph):
        converted = source.to_saved_model(scratch / "converted", guessing=True)
    else:
        converted = source.to_saved_model(scratch / "converted")
    contents = _open(detect(converted), scratch, stack)
    contents.source, contents.format = source, source.title
    return contents

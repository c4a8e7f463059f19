"""What trace, port and verify do for the formats that training goes on from.

Trace keeps the live object as a checkpoint beside the SavedModel, and weight steps change both.
The result is made from the first, then loaded, traced and held against the second.
"""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from export_pipeline.config.fields import FunctionName
from export_pipeline.stages.formats import checkpoint, keras_file
from export_pipeline.stages.loading import save_source
from export_pipeline.stages.weights import FINETUNE_LOGS
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.writing import copy_folder
from export_pipeline.transforms.weights import training


class Format(Protocol):
    """What the module of a format has."""

    NEEDS_GRAPH: bool

    def check(self, built: Any) -> None:
        """Raises if it cannot hold this live source."""

    def write(self, work: Work, result: Path) -> tuple[str, list[str]]:
        """Fills the folder to publish. Returns the source's precision, and any warnings."""

    def reload(self, work: Work, result: Path, folder: Path) -> Any:
        """Loads the result as its users will. None, if no model comes of that."""


FORMATS: dict[str, Format] = {"keras": keras_file, "checkpoint": checkpoint}


def keep_training_state(work: Work, folder: Path, built: Any) -> Work:
    """For trace: sets `training` to a checkpoint of what a builder or a Keras file gave."""
    if work.settings.to_train_on:
        FORMATS[work.settings.format].check(built)
    if not training.is_checkpointable(built):
        return work
    state = folder / "training"
    if not work.settings.to_train_on:
        # Here it only tells the steps which weights exist that serving does not read.
        with contextlib.suppress(ExportError):
            training.save_object(built, state)
            work = replace(work, training=state)
        return work
    optimizer = getattr(built, "optimizer", None)
    is_file = not isinstance(work.settings.source, FunctionName)
    if is_file and (optimizer is None or not optimizer.iterations.numpy()):
        work = work.with_notes("No optimizer state could be read from the source, so none is kept.")
    training.save_object(built, state)
    return replace(work, training=state)


def write_result(work: Work, folder: Path) -> Work:
    """For port: sets `result`, and the notes that a port would."""
    assert work.reference
    assert work.traced
    settings, result = work.settings, folder / "result"
    result.mkdir(parents=True, exist_ok=True)
    source_precision, warnings = FORMATS[settings.format].write(work, result)
    copy_folder(work.reference / FINETUNE_LOGS, result / FINETUNE_LOGS)
    plan = {
        "precision": settings.precision or source_precision,
        "source_precision": source_precision,
    }
    return replace(work, result=result).with_notes(
        *warnings,
        plan=plan | {"tensors": [], "dropped": []},
        stripped=[],
        source_bytes=work.source_bytes(work.training or work.traced),
    )


def reload_result(work: Work, folder: Path) -> Path | None:
    """For verify: a SavedModel traced from the result, if a model can be loaded from that."""
    assert work.result
    built = FORMATS[work.settings.format].reload(work, work.result, folder)
    if built is None:
        return None
    return save_source(work.settings, built, folder / "reloaded").model.folder

"""`format: checkpoint`: `ckpt.*` and a state file, slots included."""

import shutil
from pathlib import Path
from typing import Any

from export_pipeline.stages.loading import load_source, save_source
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.writing import copy_folder
from export_pipeline.transforms.sources.meta_graph import holds_paths, meta_file
from export_pipeline.transforms.weights import training
from export_pipeline.transforms.weights.editable import PREFIX, EditableWeights, in_float32

NEEDS_GRAPH = False


def check(built: Any) -> None:
    """The weights of any model will do."""


def write(work: Work, result: Path) -> tuple[str, list[str]]:
    state = _state(work, result.parent)
    stored = {value.dtype.name for value in state.values.values()}
    if work.settings.precision and (narrow := stored & {"float16", "bfloat16"}):
        raise ExportError(
            f"The source holds {min(narrow)} variables, and a checkpoint has to keep the types of "
            "the model that restores it. Leave `precision` out."
        )
    training.publish_checkpoint(state, result, is_one_object=bool(work.training or state.model))
    if state.model:
        copy_folder(state.path / "assets", result / "assets")
    return "float32", [] if state.model else _copy_graph(work, result)


def _copy_graph(work: Work, result: Path) -> list[str]:
    """A TF1 `.meta` goes along, unless it has paths: without their folders it would not run."""
    assert work.traced
    if not (graph := meta_file(work.traced)).is_file() or _is_remapped(work):
        return []
    try:
        if holds_paths(work.traced):
            return [f"{graph.name} was left out: it holds absolute paths. The weights are whole."]
    except ExportError as error:
        return [f"The graph was left out: {error}"]
    shutil.copyfile(graph, meta_file(result / PREFIX))
    return []


def reload(work: Work, result: Path, folder: Path) -> Any:
    """Compares tensor by tensor first. With no model to restore it into, that is all."""
    training.check_checkpoint(result, _state(work, folder))
    # After a remap, the builder may well make the model of the old vocabulary.
    if not work.training or _is_remapped(work):
        return None
    built = load_source(work.settings)
    save_source(work.settings, built, folder / "unrestored")  # Makes any late variables.
    training.restore_object(built, result)
    return built


def _state(work: Work, folder: Path) -> EditableWeights:
    """What a published checkpoint has to hold."""
    assert work.reference
    state = EditableWeights(work.training / PREFIX if work.training else work.reference)
    return in_float32(state, folder / "float32") if state.checkpoint.encodings else state


def _is_remapped(work: Work) -> bool:
    return any(step.remap_vocabulary for step in work.settings.weights)

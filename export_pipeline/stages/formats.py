"""What trace, port and verify do for the formats that training goes on from.

Trace keeps the live object as a checkpoint beside the SavedModel, and weight steps change both.
The result is made from the first, then loaded, traced and held against the second.
"""

import contextlib
import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from export_pipeline.config.fields import FunctionName
from export_pipeline.config.settings import Settings
from export_pipeline.stages.weights import FINETUNE_LOGS
from export_pipeline.stages.work import Work
from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.errors import ExportError, Refused, brief
from export_pipeline.transforms.live import policy
from export_pipeline.transforms.savedmodel.writing import copy_folder
from export_pipeline.transforms.sources.detect import detect
from export_pipeline.transforms.sources.keras_file import load_keras
from export_pipeline.transforms.tracing.save import save_traced
from export_pipeline.transforms.user_code.functions import call_builder
from export_pipeline.transforms.weights import training
from export_pipeline.transforms.weights.hdf5_optimizer import mend_optimizer
from export_pipeline.transforms.weights.revision import PREFIX, EditableWeights, in_float32

KERAS_FILE = "model.keras"


def keep_training_state(work: Work, folder: Path, built: Any) -> Work:
    """For trace: sets `training` to a checkpoint of what a builder or a Keras file gave."""
    if work.settings.format == "keras" and not is_keras(built, "Model"):
        raise _needs_keras_model()
    if not training.is_checkpointable(built):
        return work
    state = folder / "training"
    if work.settings.format == "savedmodel":
        # Here it only tells the steps which weights exist that serving does not read.
        with contextlib.suppress(ExportError):
            training.save_object(built, state)
            work = replace(work, training=state)
        return work
    if work.notes["source"]["kind"] == "keras":
        mend_optimizer(built, detect(str(work.settings.source)).path)
        if getattr(built, "optimizer", None) is None or not built.optimizer.iterations.numpy():
            work = work.with_notes(
                "No optimizer state could be read from the source, so none is kept."
            )
    training.save_object(built, state)
    return replace(work, training=state)


def digest(work: Work, built: Any, served: str, stored: dict[str, str] | None) -> str:
    """For trace: extends a builder's digest by the training state that it would publish."""
    return training.digest(built, work.training, served, stored) if work.training else served


def write_result(work: Work, folder: Path) -> Work:
    """For port: sets `result`, and the notes that a port would."""
    assert work.reference
    settings, result = work.settings, folder / "result"
    result.mkdir(parents=True, exist_ok=True)
    write = _write_keras if settings.format == "keras" else _write_checkpoint
    source_precision = write(work, result)
    copy_folder(work.reference / FINETUNE_LOGS, result / FINETUNE_LOGS)
    plan = {
        "precision": settings.precision or source_precision,
        "source_precision": source_precision,
    }
    return replace(work, result=result).with_notes(
        plan=plan | {"tensors": [], "dropped": []}, stripped=[], source_bytes=_source_bytes(work)
    )


def reload_result(work: Work, folder: Path) -> Path | None:
    """For verify: loads the result as its users will, and returns a SavedModel traced from that.

    A checkpoint is first compared tensor by tensor. With no model to restore it into, that is all.
    """
    assert work.result
    settings = work.settings
    signatures = cast("dict[str, str] | None", settings.signatures)  # Trace refused other kinds.
    if settings.format == "keras":
        try:
            built = policy.load_like(
                _build(settings), work.result / KERAS_FILE, with_optimizer=True
            )
        except (ValueError, TypeError, OSError) as error:
            raise Refused(f"Keras cannot load the result: {brief(error)}") from error
    else:
        training.check_checkpoint(work.result, _state(work, folder))
        # After a remap, the builder may well make the model of the old vocabulary.
        if not work.training or any(step.remap_vocabulary for step in settings.weights):
            return None
        built = _build(settings)
        save_traced(built, folder / "unrestored", signatures)  # Makes any late variables.
        training.restore_object(built, work.result)
    save_traced(built, folder / "reloaded", signatures)
    return folder / "reloaded"


def _write_checkpoint(work: Work, result: Path) -> str:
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
    elif (graph := Path(f"{work.traced}.meta")).is_file() and _keeps_shapes(work.settings):
        shutil.copyfile(graph, result / f"{PREFIX}.meta")
    return "float32"


def _write_keras(work: Work, result: Path) -> str:
    if not work.training:
        raise _needs_keras_model()
    model = _build(work.settings)
    training.restore_object(model, work.training)
    source_precision = policy.policy_of(model)
    if work.settings.precision not in (None, source_precision):
        model = policy.switch_precision(model, work.settings.precision)
    model.save(str(result / KERAS_FILE))
    # A float32 model's config cannot say which layers a later switch must leave alone.
    with zipfile.ZipFile(result / KERAS_FILE, "a") as archive:
        if pinned := policy.pinned_layers(model):
            archive.comment = json.dumps({"pinned_to_float32": pinned}).encode()
    return source_precision


def _state(work: Work, folder: Path) -> EditableWeights:
    """What a published checkpoint has to hold."""
    assert work.reference
    state = EditableWeights(work.training / PREFIX if work.training else work.reference)
    return in_float32(state, folder / "float32") if state.checkpoint.encodings else state


def _build(settings: Settings) -> Any:
    """The live source again, since only paths pass from stage to stage."""
    assert settings.source
    if isinstance(settings.source, FunctionName):
        return call_builder(settings.source, settings.args)
    file = detect(settings.source).path
    model = load_keras(file, settings.trust_lambda_layers, with_optimizer=True)
    mend_optimizer(model, file)
    not_ours = (OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile)
    with contextlib.suppress(*not_ours), zipfile.ZipFile(file) as archive:
        policy.pin_layers(model, json.loads(archive.comment)["pinned_to_float32"])
    return model


def _keeps_shapes(settings: Settings) -> bool:
    return not any(step.remap_vocabulary for step in settings.weights)


def _source_bytes(work: Work) -> int:
    assert work.traced
    files = detect(work.training or work.traced).files
    return work.notes.get("source_bytes") or sum(file.stat().st_size for file in files)


def _needs_keras_model() -> ExportError:
    return ExportError(
        "`format: keras` needs a Keras model: a .keras or .h5 file, or a builder that returns one. "
        "For anything else, `format: checkpoint` keeps the weights to train on."
    )

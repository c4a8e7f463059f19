"""The trace stage: any source becomes a SavedModel, or stays the one that it is."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline.config.fields import FunctionName
from export_pipeline.config.settings import Settings, TensorNames
from export_pipeline.stages.weights import digests_after_steps
from export_pipeline.stages.work import SourceNotes, Work
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.live import record_live_answers
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.sources import meta_graph
from export_pipeline.transforms.sources.detect import Source, detect
from export_pipeline.transforms.sources.keras_file import load_keras
from export_pipeline.transforms.tracing.digest import digests
from export_pipeline.transforms.tracing.save import save_traced
from export_pipeline.transforms.user_code.functions import call_builder, local_modules


def trace(work: Work, folder: Path) -> Work:
    """Sets `traced`, `reference`, `signatures`, `live_answers`, and notes on the source."""
    settings = work.settings
    if settings.source is None:
        raise ExportError(f"{settings.name} has no `source`. Name the model to export.")
    if isinstance(settings.source, FunctionName):
        return _from_live(work, folder, call_builder(settings.source, settings.args), "builder")
    source = detect(settings.source)
    if source.kind == "keras":
        to_train_on = settings.format != "savedmodel"
        model = load_keras(source.path, settings.trust_lambda_layers, with_optimizer=to_train_on)
        work = work.with_notes(source_bytes=sum(file.stat().st_size for file in source.files))
        return _from_live(work, folder, model, source.kind)
    work = work.with_notes(source={"kind": source.kind, "modules": [], "assets": []})
    if source.kind == "checkpoint":
        traced = _from_checkpoint(settings, source, folder / "traced")
        return replace(work, traced=traced, reference=traced)
    traced = source.saved_model
    return replace(work, traced=traced, reference=traced, signatures=_renamings(settings))


def _from_live(work: Work, folder: Path, built: Any, kind: str) -> Work:
    settings = work.settings
    traced = save_traced(
        built,
        folder / "traced",
        _renamings(settings),
        device=settings.device,
        keep_gradients=any(step.finetune for step in settings.weights),
    )
    source = SourceNotes(kind=kind, modules=[], assets=traced.asset_paths)
    if kind == "builder":
        source["modules"] = local_modules()
    work = replace(work, traced=traced.model.folder, reference=traced.model.folder)
    work = work.with_notes(*traced.warnings, source=source, tracked=traced.tracked)
    if settings.weights or settings.format != "savedmodel":
        from export_pipeline.stages import formats  # It imports Keras, which few exports need.

        work = formats.keep_training_state(work, folder, built)
    if kind == "builder":
        source["digest"], source["weights_digest"] = _digests(work, folder, traced.model, built)
        work = work.with_notes(source=source)
    if settings.verify != "outputs":
        return work
    # Last, since these calls may change the live state.
    file = folder / "live_answers"
    answers = record_live_answers(
        traced.functions, traced.model, settings.samples, settings.label, file, settings.encoding
    )
    return replace(work, live_answers=answers)


def _digests(work: Work, folder: Path, model: SavedModel, built: Any) -> tuple[str, str]:
    """What a builder is judged by."""
    settings, served, training = work.settings, None, None
    if settings.weights:
        served, training = digests_after_steps(work, folder)
    whole, weights = digests(model, bool(settings.weights or settings.keep_float32), served)
    if settings.format != "savedmodel":
        from export_pipeline.stages import formats

        whole = formats.digest(work, built, whole, training)
    return whole, weights


def _from_checkpoint(settings: Settings, source: Source, folder: Path) -> Path:
    if settings.signatures:
        named = {n: s for n, s in settings.signatures.items() if isinstance(s, TensorNames)}
        if len(named) < len(settings.signatures):
            raise _needs_tensor_names(source)
        meta_graph.saved_model_from_meta(source, named, folder)
        return folder
    if settings.format == "checkpoint":
        return source.path
    raise _needs_tensor_names(source)


def _needs_tensor_names(source: Source) -> ExportError:
    if not meta_graph.meta_file(source.path).is_file():
        return ExportError(
            f"{source.path} is a checkpoint: it holds weights and no graph to serve. Write a "
            "builder that makes the model and load these with `weights: [{restore: {from: ...}}]`, "
            "or publish the weights alone with `format: checkpoint`."
        )
    placeholders = ", ".join(meta_graph.placeholders_in(source.path)) or "none"
    return ExportError(
        f"{source.path} is a TF1 checkpoint, whose graph has no signature. Name its tensors: "
        "`signatures: {serving_default: {inputs: {x: 'x:0'}, outputs: {y: 'Softmax:0'}}}`. "
        f"Its placeholders include: {placeholders}."
    )


def _renamings(settings: Settings) -> dict[str, str] | None:
    if not settings.signatures:
        return None
    renamings = {new: old for new, old in settings.signatures.items() if isinstance(old, str)}
    if len(renamings) < len(settings.signatures):
        raise ExportError(
            f"`signatures` names tensors, which is for a TF1 checkpoint. For {settings.source}, "
            "map each new name to one of its signatures: {serving_default: predict}."
        )
    return renamings

"""The trace stage: any source becomes a SavedModel, or stays the one that it is."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline.config.fields import FunctionName, InMemory
from export_pipeline.config.settings import Settings
from export_pipeline.reads.record import quick_state
from export_pipeline.reads.watch import Watch
from export_pipeline.stages import formats
from export_pipeline.stages.keras_check import check_keras_models
from export_pipeline.stages.loading import load_source, record_answers, save_source
from export_pipeline.stages.weights import digests_after_steps
from export_pipeline.stages.work import SourceNotes, Work
from export_pipeline.transforms.gate.live import LiveAnswers
from export_pipeline.transforms.live.snapshot import captured_by, preserving
from export_pipeline.transforms.passes.strip import drop_summaries
from export_pipeline.transforms.runtime.effects import changes_state
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.output_names import rename_outputs
from export_pipeline.transforms.savedmodel.writing import write_with_links
from export_pipeline.transforms.sources.detect import detect
from export_pipeline.transforms.sources.source import LiveSource, renamings
from export_pipeline.transforms.tracing.digest import digests
from export_pipeline.transforms.user_code.functions import local_modules
from export_pipeline.transforms.weights import training


def trace(work: Work, folder: Path) -> Work:
    """Sets `traced`, `reference`, `signatures`, `live_answers`, and notes on the source."""
    settings = work.settings
    assert settings.source
    if isinstance(settings.source, FunctionName):
        return _from_live(work, folder)
    source = detect(settings.source).unpacked(folder)
    if isinstance(source, LiveSource):
        return _from_live(work.with_notes(source_bytes=source.size), folder, source)
    work = work.with_notes(source={"kind": source.kind, "modules": [], "assets": []})
    if source.saved_model:
        work = replace(work, signatures=renamings(settings.signatures, settings.source))
    needs_graph = not settings.to_train_on or formats.FORMATS[settings.format].NEEDS_GRAPH
    if source.checkpoint and not (needs_graph or settings.signatures):
        traced = source.checkpoint
    else:
        signatures = settings.model_dump(include={"signatures"})["signatures"]
        traced = source.to_saved_model(folder / "traced", signatures)
        if settings.output_names or settings.strip_control_dependencies:
            return _edited(work, SavedModel(traced), folder / "edited")
    return replace(work, traced=traced, reference=traced)


def _edited(work: Work, model: SavedModel, folder: Path) -> Work:
    """As tracing does for a live source: the gate needs the new names, and can open no writer."""
    settings, traced = work.settings, model.folder
    stripped = drop_summaries(model.program) if settings.strip_control_dependencies else []
    if (settings.output_names and rename_outputs(model, settings.output_names)) or stripped:
        write_with_links(model, traced := folder)
    return replace(work, traced=traced, reference=traced).with_notes(stripped=stripped)


def _from_live(work: Work, folder: Path, files: LiveSource | None = None) -> Work:
    settings, kind = work.settings, files.kind if files else "builder"
    watch = _watch_over(settings)
    # A builder's functions may go on reading while they are traced.
    with watch.watching() if watch else contextlib.nullcontext():
        built = load_source(settings, files)
        traced = save_source(settings, built, folder / "traced")
    if watch:
        reads = watch.reads(traced.asset_paths)
        if settings.depends_on is not None:
            work = work.with_notes(files_read=reads)
    source = SourceNotes(kind=kind, modules=[], assets=traced.asset_paths)
    is_callers = isinstance(settings.source, InMemory)
    if kind == "builder" and not is_callers:
        source["modules"] = local_modules()
    work = replace(work, traced=traced.model.folder, reference=traced.model.folder)
    work = work.with_notes(
        *traced.warnings, source=source, tracked=traced.tracked, stripped=traced.stripped
    )
    if settings.weights or settings.to_train_on:
        work = formats.keep_training_state(work, folder, built)
    if kind == "builder":
        source["digest"], source["weights_digest"] = _digests(work, folder, traced.model, built)
        work = work.with_notes(source=source)
    if settings.verify != "outputs":
        return work
    # Last, since these calls may change the live state.
    functions = [function.concrete for function in traced.functions.values()]
    with preserving(captured_by(functions) if is_callers and changes_state(traced.model) else ()):
        answers = record_answers(settings, traced.functions, traced.model, folder)
    if any(function.keras for function in traced.functions.values()):
        check_keras_models(settings, traced, LiveAnswers(answers).calls if answers else [])
    return replace(work, live_answers=answers)


def _watch_over(settings: Settings) -> Watch | None:
    """Without `depends_on` no record is kept, but a file that is rewritten is still noticed."""
    builder = settings.source
    if not isinstance(builder, FunctionName) or isinstance(builder, InMemory):
        return None
    if settings.depends_on is None:
        return Watch(builder, (), quick_state)
    return Watch(builder, settings.depends_on)


def _digests(work: Work, folder: Path, model: SavedModel, built: Any) -> tuple[str, str]:
    """What a builder is judged by."""
    settings, served, stored = work.settings, None, None
    if settings.weights:
        served, stored = digests_after_steps(work, folder)
    whole, weights = digests(model, bool(settings.weights or settings.keep_float32), served)
    if settings.to_train_on and work.training:  # That state is published too.
        whole = training.digest(built, work.training, whole, stored)
    return whole, weights

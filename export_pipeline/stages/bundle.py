"""Puts an analysed transform in front of the model, or makes a model of the transform alone."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from export_pipeline.config.settings import Settings
from export_pipeline.stages.loading import record_answers
from export_pipeline.stages.resaving import check_tracing, load_to_resave
from export_pipeline.stages.weights import FINETUNE_LOGS
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.samples import binding
from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.specs import NamesMismatch
from export_pipeline.transforms.samples.table import find_column
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.writing import copy_folder
from export_pipeline.transforms.sources.transform_output import find_transform
from export_pipeline.transforms.text import listing, suggestion
from export_pipeline.transforms.tft_bundle import labels, layout
from export_pipeline.transforms.tft_bundle.bundle import EXAMPLES_INPUT, Chain
from export_pipeline.transforms.tft_bundle.transform import Transform
from export_pipeline.transforms.tft_bundle.vocabularies import refuse_extra_ids
from export_pipeline.transforms.tracing.digest import digests
from export_pipeline.transforms.tracing.endpoints import DEFAULT
from export_pipeline.transforms.tracing.save import save_traced

EXAMPLES = "serving_examples"


def bundle(work: Work, folder: Path) -> Work:
    """Sets `traced` and `reference` to the bundle, and `live_answers` to what its halves answer."""
    settings = work.settings
    assert settings.preprocess
    saved_transform = find_transform(Path(str(settings.preprocess.from_))).saved_model
    transform = Transform(saved_transform)
    warnings: list[str] = []
    if work.reference:
        check_tracing(work)
        root = load_to_resave(work.reference)
        names = _signature_names(root.signatures, work.signatures)
        signatures = {new: root.signatures[old] for new, old in names.items()}
        chains = _chains(transform, signatures, bool(work.signatures), warnings)
    else:
        root, label = tf.Module(), find_column(settings.label or "", transform.inputs)
        chains = {DEFAULT: Chain(transform, label=label)}
        layout.copy_output(saved_transform, folder / "carried")
        work = replace(work, carried=folder / "carried").with_notes(source={"kind": "transform"})
    main = next(iter(chains.values()))
    _check(main, settings)
    class_ids: labels.ClassIds = {}
    if settings.label:
        work, class_ids = _with_made_labels(work, main, folder / "labelled")
        settings = work.settings

    functions, references = {}, {}
    for name, chain in chains.items():
        pairs = zip(chain.functions(), chain.references(), strict=True)
        for signature, pair in zip([name, EXAMPLES][: 1 + (chain is main)], pairs, strict=False):
            functions[signature], references[signature] = pair
    # Saved from the model's own root, its weights keep their paths.
    root.signatures = functions
    chosen = None if work.reference else _chosen(settings)
    traced = save_traced(root, folder / "bundle", chosen, device=settings.device)
    references = {new: references[old] for new, old in chosen.items()} if chosen else references
    answers = record_answers(settings, references, traced.model, folder)
    saved = traced.model.folder
    notes: dict[str, Any] = {"features": list(main.features), "outputs": main.outputs}
    notes |= _analysis(saved_transform)
    notes["transform"] = digests(SavedModel(saved_transform)).whole
    if work.reference:
        model = SavedModel(work.reference)
        whole, weights = digests(model)
        # What it has learnt is the same under any TensorFlow, unlike its graph.
        notes["model"] = weights if traced.tracked["variables"] else whole
        if class_ids:
            notes["class_ids"] = class_ids
        if not ModelRunner.source(saved).uses_files:  # These calls are not confined.
            for name, chain in chains.items():
                refuse_extra_ids(chain, saved_transform / "assets", model, names[name])
        copy_folder(work.reference / FINETUNE_LOGS, saved / FINETUNE_LOGS)
    work = replace(work, traced=saved, reference=saved, live_answers=answers, signatures=None)
    return work.with_notes(*warnings, *traced.warnings, preprocess=notes, tracked=traced.tracked)


def _with_made_labels(work: Work, chain: Chain, folder: Path) -> tuple[Work, labels.ClassIds]:
    """Where `label` is an output of the transform, later stages read samples that hold it."""
    settings, labelled = work.settings, replace(work, labelled=folder)
    assert settings.label
    assert settings.samples
    files = [settings.samples] if isinstance(settings.samples, str) else settings.samples.values()
    class_ids: dict[str, int] = {}
    for index, file in enumerate(files):
        table = open_table(file, list(chain.transform.inputs), settings.encoding)
        output = labels.label_output(
            chain.transform, settings.label, table, recoded=chain.answers_in_numbers
        )
        if not output and len(files) == 1 and not find_column(settings.label, table.columns):
            choices = dict.fromkeys([*filter(None, table.columns), *chain.transform.outputs])
            raise ExportError(
                f"{file} has no column for the label {settings.label!r}, and the transform no such "
                f"output. {suggestion(settings.label, choices)}"
            )
        if output and work.reference and output in chain.outputs:
            raise _fed_the_label(output)
        if output:
            copy = labelled.labelled_copy(index, file)
            try:
                class_ids |= labels.write_labelled(chain.transform, output, table, copy)
            except NamesMismatch:  # Only one of several files needs to give the label.
                copy.unlink()
                if len(files) == 1:
                    raise
    return labelled.with_labelled_samples() if folder.exists() else work, class_ids


def _fed_the_label(label: str) -> Refused:
    return Refused(
        f"The model's inputs are made from the label {label!r}, which no request will have. "
        "Keep it out of them in the preprocessing function, or correct `label`."
    )


def _signature_names(signatures: Any, kept: Mapping[str, str] | None) -> dict[str, str]:
    """The bundle's names, mapped to the model's."""
    names = dict(kept or {name: name for name in signatures if not name.startswith("__saved")})
    if not kept and len(names) == 1:
        names = {DEFAULT: next(iter(names))}
    if not kept and DEFAULT not in names:
        raise ExportError(
            f"Which of the signatures {listing(names)} does the transform feed? "
            f"Choose with `signatures: {{{DEFAULT}: NAME}}`."
        )
    return names


def _chains(
    transform: Transform, signatures: Mapping[str, Any], are_chosen: bool, warnings: list[str]
) -> dict[str, Chain]:
    """The main signature first. It must fit the transform, as must any that the user chose."""
    chains = {}
    for name in sorted(signatures, key=lambda name: name != DEFAULT):
        try:
            if name == EXAMPLES:
                raise ExportError(f"The name {EXAMPLES} is kept for the bundle's own signature.")
            chain = Chain(transform, signatures[name])
            if not chain.features:
                raise ExportError(f"The signature {name!r} needs no raw feature.")
            chains[name] = chain
        except ExportError as error:
            if are_chosen or name == DEFAULT:
                raise
            warnings.append(f"The signature {name!r} is left out of the bundle. {error}")
    return chains


def _chosen(settings: Settings) -> dict[str, str] | None:
    """Without a model, `signatures` selects among the bundle's own."""
    return {new: str(old) for new, old in (settings.signatures or {}).items()} or None


def _check(chain: Chain, settings: Settings) -> None:
    if not chain.features:
        raise ExportError("No output of the transform is left to serve without the label.")
    if settings.label and (label := find_column(settings.label, chain.features)):
        raise _fed_the_label(label)
    # A tf.Example may lack a feature, so the gate would take a misnamed column for a missing one.
    if isinstance(settings.samples, str):
        table = open_table(settings.samples, list(chain.features), settings.encoding)
        dense = [name for name, feature in chain.features.items() if not feature.is_list]
        lacking = [name for name in dense if find_column(name, table.columns) is None]
        if lacking and any(table.columns) and not find_column(EXAMPLES_INPUT, table.columns):
            raise ExportError(str(binding.mismatch(table, "feature", lacking, dense)))


def _analysis(saved_transform: Path) -> dict[str, Any]:
    file = saved_transform.with_name(layout.ANALYSIS_NOTES)
    is_ours = file.is_file() and not file.is_symlink()
    return {"analysis": json.loads(file.read_text("utf-8"))} if is_ours else {}

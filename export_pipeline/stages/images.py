"""The images stage: the model is saved again, with `serving_images` beside its own signatures."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from export_pipeline.stages.loading import record_answers
from export_pipeline.stages.resaving import check_tracing, load_to_resave
from export_pipeline.stages.weights import widened
from export_pipeline.stages.work import CLASS_NAMES_FILE, Work
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.images.choosing import Chooser, leaves_pixels_unscaled
from export_pipeline.transforms.images.signature import ImageSignature
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.samples.class_names import read_class_names
from export_pipeline.transforms.samples.files import IMAGES_SIGNATURE, SampleFiles
from export_pipeline.transforms.samples.pixels import SCALES
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.signatures import select_signatures
from export_pipeline.transforms.savedmodel.writing import copy_folder
from export_pipeline.transforms.text import listing
from export_pipeline.transforms.tracing.endpoints import DEFAULT
from export_pipeline.transforms.tracing.save import save_traced


def images(work: Work, folder: Path) -> Work:
    """Sets `traced`, `reference`, notes["images"], and `live_answers` from the model as it was."""
    assert work.reference
    work = work.with_notes(source_bytes=work.source_bytes(work.reference))
    check_tracing(work)
    work = widened(work, folder / "float32")
    assert work.reference
    settings, model = work.settings, SavedModel(work.reference)
    kept = work.signatures or {name: name for name in model.signatures}
    kept = {new: old for new, old in kept.items() if new != IMAGES_SIGNATURE}
    select_signatures(model, kept)
    if (main := next(iter(kept)) if len(kept) == 1 else DEFAULT) not in kept:
        raise ExportError(
            f"Which of the signatures {listing(kept)} takes the images? Make it {DEFAULT} with "
            f"`signatures: {{{DEFAULT}: NAME}}`."
        )
    names = read_class_names(settings.class_names) if settings.class_names else []
    samples = settings.samples.get(main) if isinstance(settings.samples, dict) else settings.samples
    with ModelRunner.source(work.reference, {main: kept[main]}) as runner:
        chooser = Chooser(runner, settings.image_recipe)
        head = chooser.head(names, settings.outputs)
        listed = samples if isinstance(samples, SampleFiles) else None
        scale, why = chooser.scale(listed, settings.label, head)
        if not why and leaves_pixels_unscaled(runner.model, kept[main]):
            raise Refused(
                "The model does not scale its pixels, and nothing shows what it was trained on. "
                f"A wrong guess gives wrong classes, so set `images: {{scale: {scale}}}`, or "
                f"whichever it was of {listing(SCALES)}."
            )
    recipe, takes = replace(chooser.recipe, scale=scale), chooser.takes
    notes = asdict(recipe) | {"why": why or "the default", "signature": main}
    notes |= {"input": takes.name, "dtype": takes.spec.dtype.name, "shape": takes.spec.shape}
    if names and head:
        notes |= {"output": head.output, "classes": len(names)}
    work = work.with_notes(images=notes).with_image_samples()

    root = load_to_resave(model.folder)
    own = {new: root.signatures[old] for new, old in kept.items()}
    added = ImageSignature(own[main], takes, recipe, head, names)
    root.signatures = own | {IMAGES_SIGNATURE: added.function()}
    traced = save_traced(root, folder / "model", device=settings.device)
    saved = _finished(traced.model, model, names)
    references: dict[str, Any] = traced.functions | {IMAGES_SIGNATURE: added.reference}
    answers = record_answers(work.settings, references, traced.model, folder)
    return replace(work, traced=saved, reference=saved, live_answers=answers, signatures=None)


def _finished(saved: SavedModel, source: SavedModel, names: list[str]) -> Path:
    """Saving forgets which signatures are for Classify and Regress."""
    for name, signature in source.signatures.items():
        saved.signatures[name].method_name = signature.method_name
    saved.file.write_bytes(saved.proto.SerializeToString(deterministic=True))
    copy_folder(source.folder / "assets.extra", saved.folder / "assets.extra")
    (file := saved.folder / CLASS_NAMES_FILE).unlink(missing_ok=True)
    if names:
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(names), encoding="utf-8")
    return saved.folder

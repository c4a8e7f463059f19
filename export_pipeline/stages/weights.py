"""The weights stage: runs the steps in order, and makes their result the gate's reference."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from export_pipeline.config import steps
from export_pipeline.config.settings import Settings
from export_pipeline.stages.work import SourcePrecision, Work, manifest_in
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.precision.detect import precision_of
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.sources.detect import detect
from export_pipeline.transforms.weights import combine
from export_pipeline.transforms.weights.combine import Record, Target
from export_pipeline.transforms.weights.editable import PREFIX, EditableWeights
from export_pipeline.transforms.weights.matching import Rules, find
from export_pipeline.transforms.weights.remap import Remap, remap

FINETUNE_LOGS = Path("assets.extra", "finetune")


def weights(work: Work, folder: Path) -> Work:
    """Sets `reference`, `training` and notes["weights"], which has a record of each step."""
    if not work.settings.weights:
        return work
    work = widened(work, folder / "float32")
    assert work.reference
    served = EditableWeights(
        work.reference, list(work.signatures.values()) if work.signatures else None
    )
    run = _Run(work, served, folder)
    records = [run.step(number) for number in range(len(work.settings.weights))]
    served, training = run.finish()
    work = replace(work, reference=served.path, training=training.path.parent if training else None)
    return work.with_notes(*_warnings(work.settings, records), weights=records)


def widened(work: Work, folder: Path) -> Work:
    """Makes one of our narrow ports an ordinary model, and notes what the port has to return to."""
    assert work.reference
    saved = detect(work.reference).saved_model
    if not (saved and (model := SavedModel(saved)).checkpoint and model.checkpoint.encodings):
        return work
    if work.settings.precision is None and not work.settings.to_train_on:
        work = replace(work, source_precision=_source_precision(model, model.checkpoint))
    port_model(saved, folder, "float32")
    return replace(work, reference=folder).with_notes(source_bytes=work.source_bytes(saved))


def _source_precision(model: SavedModel, checkpoint: Checkpoint) -> SourcePrecision:
    """Only its manifest tells that a version was ported with `auto`, or kept some ops wide."""
    manifest = manifest_in(model.folder)
    is_searched = manifest and manifest.precision == "auto"
    return SourcePrecision(
        "auto" if is_searched else precision_of(model),
        {key: tensor.stored_dtype.name for key, tensor in checkpoint.tensors.items()},
        tuple(manifest.settings.get("keep_float32") or ()) if manifest else (),
    )


def digests_after_steps(work: Work, folder: Path) -> list[dict[str, str] | None]:
    """For trace: digests of the served and the training weights, as the first steps leave them.

    A builder's random start decides nothing once it is overwritten. This writes no file, so it
    stops at the first remap or finetune. What goes wrong is left for the stage to report.
    """
    assert work.reference
    try:
        run = _Run(work, EditableWeights(work.reference), folder)
        for number, entry in enumerate(work.settings.weights):
            if entry.remap_vocabulary or entry.finetune:
                break
            run.step(number)
        return run.digests()
    except ExportError:
        return [None, None]


class _Run:
    """The served model, and the training state if that is published: each step changes both."""

    def __init__(self, work: Work, served: EditableWeights, folder: Path) -> None:
        self._settings, self._signatures = work.settings, work.signatures or {}
        self._served = served
        self._whole = EditableWeights(work.training / PREFIX) if work.training else None
        self._training = self._whole if work.settings.to_train_on else None
        self._folders = (folder / str(number) for number in itertools.count())

    def step(self, number: int) -> Record:
        entry, later = self._settings.weights[number], self._settings.weights[number + 1 :]
        try:
            match step := entry.step:
                case steps.RemapVocabulary():
                    record = self._remap(step)
                case steps.Finetune():
                    record = self._finetune(step)
                case _:
                    record = self._combine(step, self._served, later)
                    if self._training:
                        record = self._combine(step, self._training, later)
        except ExportError as error:
            kind = Refused if isinstance(error, Refused) else ExportError
            raise kind(f"Weights step {number + 1}, {entry.kind}: {error}") from error
        settings = step.model_dump(mode="json", by_alias=True)
        return {"step": entry.kind, "settings": settings, **record}

    def digests(self) -> list[dict[str, str] | None]:
        return [self._served.digests(), self._training.digests() if self._training else None]

    def finish(self) -> tuple[EditableWeights, EditableWeights | None]:
        return self._written(self._served), self._training and self._written(self._training)

    def _written(self, editable: EditableWeights) -> EditableWeights:
        for key in editable.reshaped:
            raise ExportError(
                f"{editable.weights[key].label} was restored with the shape "
                f"{list(editable.values[key].shape)}, which the model cannot take until its "
                "vocabulary is remapped. Put remap_vocabulary right after that step."
            )
        return editable.write(next(self._folders)) if editable.is_changed else editable

    def _combine(
        self,
        step: steps.Restore | steps.Blend | steps.Average,
        editable: EditableWeights,
        later: Sequence[steps.WeightStep],
    ) -> Record:
        remaps = [entry.remap_vocabulary for entry in later if entry.remap_vocabulary]
        to_remap = {find(editable.weights, name).key for one in remaps for name in one.axes}
        rules = Rules(step.scope, step.into, step.rename, step.ignore)
        target = Target(editable, rules, to_remap, self._whole)
        if isinstance(step, steps.Restore):
            return combine.restore(target, self._stored(step.from_))
        if isinstance(step, steps.Blend):
            other = self._stored(step.with_) if step.with_ else editable
            return combine.blend(target, other, step.rate)
        # Planning has put the `last` checkpoints themselves in `from`, oldest first.
        return combine.average(target, [self._stored(path) for path in step.from_])

    def _stored(self, location: str) -> EditableWeights:
        return EditableWeights(detect(location).unpacked(next(self._folders)).path)

    def _remap(self, step: steps.RemapVocabulary) -> Record:
        plan = Remap(step.axes, Path(step.old), Path(step.new), step.initial, step.offset)
        check = self._settings.verify == "outputs"
        self._served, record = remap(self._served, plan, next(self._folders), check)
        if self._training:
            plan = replace(plan, offset=record["offset"])
            self._training, _ = remap(self._training, plan, next(self._folders), check=False)
        return record

    def _finetune(self, step: steps.Finetune) -> Record:
        from export_pipeline.transforms.weights import tune  # Only this step needs Keras.

        served = self._written(self._served)
        if not served.model:
            raise ExportError(
                "A checkpoint alone has no graph to train through. Give a builder or a SavedModel "
                "as the source, and `restore` the checkpoint in the step before."
            )
        if not (label := step.label or self._settings.label):
            raise ExportError(f"Set `label` to the column of {step.data} that holds the answers.")
        names = self._signatures or {name: name for name in served.model.signatures}
        name = tune.choose("signature", step.signature, list(names), ("serving_default", "serve"))
        rows = tune.Rows(
            served.model,
            names[name],
            Path(step.data),
            label,
            step.batch_size,
            self._settings.encoding,
        )
        own = {"data", "label", "batch_size", "signature"}
        folder = next(self._folders)
        values, record = tune.tune(
            served, rows, log_dir=folder / FINETUNE_LOGS, **step.model_dump(exclude=own)
        )
        served.values |= values
        self._served = served.write(folder)
        if self._training:
            combine.mirror(self._training, self._served, values.keys())
        return record | {"logs": str(FINETUNE_LOGS)}


def _warnings(settings: Settings, records: list[Record]) -> list[str]:
    warnings = []
    for entry, record in zip(settings.weights, records, strict=True):
        if entry.average and len(record["inputs"]) < (entry.average.last or 0):
            warnings.append(
                f"average was asked for the last {entry.average.last} checkpoints, and found "
                f"only {len(record['inputs'])}."
            )
        if entry.finetune and not record["best_step"]:
            warnings.append("finetune did not lower the loss, so the weights stay as they were.")
        if record.get("slots_left_behind") and settings.to_train_on and not entry.blend:
            warnings.append(
                f"{entry.kind} left {record['slots_left_behind']} optimizer slots behind. To keep "
                "them, give the source the same optimizer, or make the checkpoint the source."
            )
    return warnings

"""One `predict`, from its arguments to the output file. It runs in a child process."""

import copy
import gzip
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.isolation.stopping import interruptible
from export_pipeline.predict.answers import Answerer, Answers
from export_pipeline.predict.earlier import holds_answers, mark
from export_pipeline.predict.formats import writer_for
from export_pipeline.predict.formats.sheet import Sheet
from export_pipeline.predict.inference import ServingHandler, add_inference
from export_pipeline.predict.keep import kept_columns, stated_type
from export_pipeline.predict.launch import PredictRequest, PredictResult
from export_pipeline.predict.spool import Spool
from export_pipeline.runners import Runner
from export_pipeline.stages.work import manifest_in
from export_pipeline.transforms.errors import ExportError, UsageError, brief
from export_pipeline.transforms.images.choosing import leaves_pixels_unscaled
from export_pipeline.transforms.runtime.effects import changes_state
from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError
from export_pipeline.transforms.samples.calls import input_specs
from export_pipeline.transforms.samples.feeds import Feeder
from export_pipeline.transforms.samples.files import IMAGES_SIGNATURE
from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.generated.examples import example_features
from export_pipeline.transforms.samples.images import FILE, ImageTable, are_images
from export_pipeline.transforms.samples.shards import ShardTable
from export_pipeline.transforms.samples.specs import Feature, InputSpec, NamesMismatch
from export_pipeline.transforms.samples.table import Table
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.text import suggestion

_REJECTED_ROWS_LISTED = 100


def run(request: PredictRequest, scratch: Path, staging: str) -> PredictResult:
    """Writes the answers to `scratch`/output. Workers read and write under `staging`."""
    runner, spool = Runner(request.beam_options), Spool(staging)
    model = _saved_model(request.model, scratch)
    table, answerer = _prepare(request, model, scratch)
    signature = answerer.signature
    result = PredictResult(signature, table.unit, _caution(table, model, signature))
    pieces = spool.put_rows(table.rows(list({*answerer.feeder.columns, *answerer.kept.values()})))
    if not pieces:
        raise table.no_rows()
    location = str(model.folder)
    if not runner.shared_disk:
        storage.upload(model.folder, location := storage.join(staging, "model"))
    # What a model with state answers depends on the rows before.
    in_order = changes_state(model, signature)
    runs = [range(pieces)] if in_order else [range(n, n + 1) for n in range(pieces)]
    try:
        pipeline = runner.pipeline()
        add_inference(pipeline, spool, runs, ServingHandler(location, answerer, spool))
        with interruptible():
            runner.run(pipeline)
    except UsageError:
        raise
    except Exception as error:  # Runners wrap what went wrong in types of their own.
        _refuse_unloadable(model)
        raise ExportError(f"The pipeline failed: {brief(error)}") from error
    kept = {name: stated_type(table, column) for name, column in answerer.kept.items()}
    outputs = sorted(endpoints(model.signatures[signature].outputs))
    sheet = Sheet(lambda: _counted(spool.answers(pieces), result), kept, outputs)
    opened: Any = gzip.open if request.output.lower().endswith(".gz") else open
    with opened(scratch / "output", "wb") as stream:
        writer_for(request.output)(sheet, stream)
    mark(scratch / "output")
    if isinstance(table, ImageTable | ShardTable):
        for rejected in result.errors:
            rejected["place"] = table.place(rejected["line"]).removeprefix(f"{scratch}/")
    return result


def _caution(table: Table, model: SavedModel, signature: str) -> str | None:
    inputs = input_specs(endpoints(model.signatures[signature].inputs)).values()
    takes_floats = any(spec.dtype.kind == "f" for spec in inputs)
    if not (isinstance(table, ImageTable) and takes_floats) or table.location.images:
        return None
    advice = "export it with `images`, and give `predict` that version."
    if leaves_pixels_unscaled(model, signature):
        raise UsageError(f"The model does not scale its pixels. To say how to, {advice}")
    return (
        "The images were stretched to fit, with pixels from 0 to 255. For a model that was "
        f"trained otherwise, {advice}"
    )


def _saved_model(location: str, scratch: Path) -> SavedModel:
    source = storage.fetch_source(location, scratch)
    if source.checkpoint:
        raise UsageError(
            f"{location} is a checkpoint, which has no signature to run. Publish it with "
            "`export-pipeline export`, and give `predict` the model's folder."
        )
    return SavedModel(source.to_saved_model(scratch / "traced"))


def _refuse_unloadable(model: SavedModel) -> None:
    try:
        CppModel(model.folder).close()
    except LoaderError as error:
        raise ExportError(
            f"{model.folder} does not load as a server would load it: {error}"
        ) from error


def _prepare(request: PredictRequest, model: SavedModel, scratch: Path) -> tuple[Table, Answerer]:
    file = storage.fetch_rows(request.input, scratch)
    names = list(model.signatures)
    has_images = are_images(file.files)
    usual = IMAGES_SIGNATURE if has_images and IMAGES_SIGNATURE in names else "serving_default"
    name = request.signature or (names[0] if len(names) == 1 else usual)
    if name not in names:
        raise UsageError(
            f"{request.model} has no signature {name!r}. Name one with --signature. "
            f"{suggestion(name, names)}"
        )
    inputs = endpoints(model.signatures[name].inputs)
    if not inputs:
        raise UsageError(f"The signature {name!r} takes no inputs. Name another with --signature.")
    outputs = endpoints(model.signatures[name].outputs)
    features = example_features(model, name)
    wanted = [*inputs, *(features or ()), *filter(None, [request.label]), *request.keep]
    manifest = manifest_in(model.folder)
    file.images = manifest.notes.get("images", {}) if manifest else {}
    table = open_table(file, wanted, request.encoding)
    kept = kept_columns(
        [*[FILE] * (has_images and FILE not in outputs), *request.keep], table, outputs
    )
    if not request.force:
        # Ids beside outputs look just like ids beside labels, so where it can, the mark decides.
        can_mark = not storage.is_remote(request.output) and mark(scratch)
        holds = partial(
            holds_answers, inputs=inputs, outputs=outputs, kept=() if can_mark else kept
        )
        storage.refuse_overwriting(request.output, "earlier answers", holds)
    feeder = _feeder(table, input_specs(inputs), request.label, features, kept.values())
    batch_axes = {endpoint.shape[:1] for endpoint in inputs.values() if endpoint.shape}
    unbatched = frozenset(
        output
        for output, endpoint in outputs.items()
        if endpoint.shape is not None and endpoint.shape[:1] not in {(None,), *batch_axes}
    )
    is_fixed = bool(batch_axes - {(None,)})
    return table, Answerer(feeder, name, request.batch_size, unbatched, is_fixed, kept)


def _feeder(
    table: Table,
    inputs: Mapping[str, InputSpec],
    label: str | None,
    features: Mapping[str, Feature] | None,
    kept: Collection[str],
) -> Feeder:
    """Where all the columns make up one input between them, a kept id is not one of them."""
    try:
        return Feeder(table, inputs, label, features)
    except NamesMismatch as mismatch:
        rest = copy.copy(table)
        rest.columns = [name for name in table.columns if name not in kept or name == label]
        try:
            return Feeder(rest, inputs, label, features)
        except ExportError:
            raise mismatch from None


def _counted(batches: Iterator[Answers], result: PredictResult) -> Iterator[Answers]:
    """Counts the answers while they are read, anew for each pass that a writer makes."""
    result.rows, result.rejected, result.errors = 0, 0, []
    for answers in batches:
        result.rows += len(answers.lines)
        result.rejected += answers.error is not None
        if answers.error is not None and len(result.errors) < _REJECTED_ROWS_LISTED:
            result.errors.append({"line": answers.lines[0], "error": answers.error})
        yield answers

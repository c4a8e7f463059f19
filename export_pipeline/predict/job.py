"""One `predict`, from its arguments to the output file. It runs in a child process."""

from functools import partial
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.predict.answers import Answerer
from export_pipeline.predict.earlier import holds_answers
from export_pipeline.predict.inference import ServingHandler, add_inference
from export_pipeline.predict.launch import PredictRequest, PredictResult
from export_pipeline.predict.spool import Spool
from export_pipeline.runners import Runner
from export_pipeline.transforms.errors import ExportError, UsageError, brief
from export_pipeline.transforms.runtime.effects import changes_state
from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError
from export_pipeline.transforms.samples.calls import input_specs
from export_pipeline.transforms.samples.feeds import open_feeder
from export_pipeline.transforms.samples.generated.examples import example_features
from export_pipeline.transforms.samples.table import Table
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.text import suggestion

_REJECTED_ROWS_LISTED = 100


def run(request: PredictRequest, scratch: Path, staging: str) -> PredictResult:
    """Writes the answers to `scratch`/output. Workers read and write under `staging`."""
    runner, spool = Runner(request.beam_options), Spool(staging)
    model = _saved_model(request.model, scratch)
    table, answerer = _prepare(request, model, storage.fetch(request.input, scratch))
    pieces = spool.put_rows(table.rows(answerer.feeder.columns))
    if not pieces:
        raise table.no_rows()
    location = str(model.folder)
    if not runner.shared_disk:
        storage.upload(model.folder, location := storage.join(staging, "model"))
    # What a model with state answers depends on the rows before.
    in_order = changes_state(model, answerer.signature)
    runs = [range(pieces)] if in_order else [range(n, n + 1) for n in range(pieces)]
    try:
        with runner.pipeline() as pipeline:
            add_inference(pipeline, spool, runs, ServingHandler(location, answerer))
    except UsageError:
        raise
    except Exception as error:  # Runners wrap what went wrong in types of their own.
        _refuse_unloadable(model)
        raise ExportError(f"The pipeline failed: {brief(error)}") from error
    return _collect(spool, pieces, table, scratch / "output", answerer.signature)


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


def _prepare(request: PredictRequest, model: SavedModel, file: Path) -> tuple[Table, Answerer]:
    names = list(model.signatures)
    name = request.signature or (names[0] if len(names) == 1 else "serving_default")
    if name not in names:
        raise UsageError(
            f"{request.model} has no signature {name!r}. Name one with --signature. "
            f"{suggestion(name, names)}"
        )
    inputs = endpoints(model.signatures[name].inputs)
    if not inputs:
        raise UsageError(f"The signature {name!r} takes no inputs. Name another with --signature.")
    outputs = endpoints(model.signatures[name].outputs)
    if not request.force:
        holds = partial(holds_answers, inputs=inputs, outputs=outputs)
        storage.refuse_overwriting(request.output, "answers such as this model gives", holds)
    features = example_features(model, name)
    specs = input_specs(inputs)
    table, feeder = open_feeder(file, specs, request.label, features, request.encoding)
    batch_axes = {endpoint.shape[:1] for endpoint in inputs.values() if endpoint.shape}
    unbatched = frozenset(
        output
        for output, endpoint in outputs.items()
        if endpoint.shape is not None and endpoint.shape[:1] not in {(None,), *batch_axes}
    )
    return table, Answerer(feeder, name, request.batch_size, unbatched)


def _collect(spool: Spool, pieces: int, table: Table, file: Path, signature: str) -> PredictResult:
    rows, rejected = 0, 0
    listed: list[dict[str, Any]] = []
    with file.open("w", encoding="utf-8", newline="\n") as output:
        for number in range(pieces):
            for answer in spool.answers(number):
                output.write(answer.text + "\n")
                rows, rejected = rows + 1, rejected + bool(answer.error)
                if answer.error and len(listed) < _REJECTED_ROWS_LISTED:
                    listed.append({"line": answer.line, "error": answer.error})
    return PredictResult(signature, rows, rejected, listed, table.unit)

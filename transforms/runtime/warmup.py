"""Warm-up requests. Serving replays them as it loads a version, and one failure stops the load."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from export_pipeline.transforms.errors import brief
from export_pipeline.transforms.runtime import logs
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.effects import changes_state
from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError
from export_pipeline.transforms.savedmodel.endpoints import Arrays, endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel

WARMUP_FILE = Path("assets.extra", "tf_serving_warmup_requests")
_MOST_RECORDS = 1000  # Serving's limit.


def write_warmup(model: SavedModel, calls: Sequence[Call], config: Any = None) -> list[str]:
    """Stores one request for each signature that has samples and changes no state.

    Returns those signatures. Without any, requests that came with the source stay if they still
    work. Raises `LoaderError` if the file does not replay, and then removes it.
    """
    file = model.folder / WARMUP_FILE
    firsts = {call.signature: call for call in reversed(calls) if not call.generated}
    chosen = [
        call for _, call in sorted(firsts.items()) if not changes_state(model, call.signature)
    ]
    if not any(call.origin for call in calls):
        chosen = []
    if not chosen and not file.exists():
        return []
    try:
        with CppModel(model.folder, config) as loaded:
            if chosen:
                file.parent.mkdir(exist_ok=True)
                file.unlink(missing_ok=True)
                logs.write_logs(file, [_smallest(model, loaded, call) for call in chosen])
            return _replay(file, loaded)
    except LoaderError:
        remove_warmup(model.folder)
        raise


def replay_warmup(folder: Path, config: Any = None) -> None:
    """Raises `LoaderError` if the model has warm-up requests on which Serving would fail."""
    if (folder / WARMUP_FILE).exists():
        with CppModel(folder, config) as loaded:
            _replay(folder / WARMUP_FILE, loaded)


def remove_warmup(folder: Path) -> None:
    (folder / WARMUP_FILE).unlink(missing_ok=True)


def _smallest(model: SavedModel, loaded: CppModel, call: Call) -> PredictionLog:
    """One row warms a model as well as a batch does, and shows less of the user's data."""
    inputs = endpoints(model.signatures[call.signature].inputs).values()
    is_open = all(e.shape is None or e.shape[:1] == (None,) for e in inputs)
    if is_open and {array.shape[:1] for array in call.inputs.values()} == {(call.rows,)}:
        row = {name: array[:1] for name, array in call.inputs.items()}
        try:
            loaded.run(call.signature, row)
            return logs.predict_log(call.signature, row)
        except LoaderError:
            pass  # The model needs a whole batch.
    return logs.predict_log(call.signature, call.inputs)


def _replay(file: Path, loaded: CppModel) -> list[str]:
    try:
        records = logs.read_logs(file, _MOST_RECORDS + 1)
        requests = [request for record in records for request in _requests(record)]
    except (tf.errors.OpError, DecodeError, TypeError, ValueError) as error:
        raise LoaderError(f"the file is damaged: {brief(error)}") from None
    if len(records) > _MOST_RECORDS:
        raise LoaderError(f"Serving takes at most {_MOST_RECORDS} of them")
    for signature, inputs in requests:
        loaded.run(signature, inputs)
    return sorted({signature for signature, _ in requests})


def _requests(record: PredictionLog) -> Iterator[tuple[str, Arrays]]:
    """What Serving would run for a record of any of the four kinds that it replays."""
    kind = record.WhichOneof("log_type")
    if kind not in ("predict_log", "classify_log", "regress_log", "multi_inference_log"):
        raise LoaderError(f"Serving does not replay a {kind or 'record without a request'}")
    request = getattr(record, kind).request
    inputs = logs.arrays_in(request.inputs) if kind == "predict_log" else _examples(request.input)
    for task in request.tasks if kind == "multi_inference_log" else [request]:
        yield task.model_spec.signature_name or "serving_default", inputs


def _examples(given: Any) -> Arrays:
    with_context = given.example_list_with_context
    context = with_context.context.SerializeToString()
    examples = [*given.example_list.examples, *with_context.examples]
    return {"inputs": np.array([context + e.SerializeToString() for e in examples], object)}

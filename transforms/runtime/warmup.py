"""The warm-up file. Serving replays it as it loads a version, and one failure stops the load."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from export_pipeline.transforms.errors import brief
from export_pipeline.transforms.runtime import logs
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.served import ServedModel
from export_pipeline.transforms.savedmodel.endpoints import Arrays

WARMUP_FILE = Path("assets.extra", "tf_serving_warmup_requests")
_MOST_RECORDS = 1000  # Serving's limit.


def write_warmup(folder: Path, requests: Mapping[str, Arrays]) -> None:
    """Stores one request for each signature, in place of any that were there."""
    remove_warmup(folder)
    (file := folder / WARMUP_FILE).parent.mkdir(exist_ok=True)
    logs.write_logs(file, [logs.predict_log(name, requests[name]) for name in sorted(requests)])


def read_warmup(folder: Path) -> dict[str, Arrays]:
    """What `write_warmup` stored."""
    with _reading():
        requests = (record.predict_log.request for record in _records(folder))
        return {one.model_spec.signature_name: logs.arrays_in(one.inputs) for one in requests}


def replay_warmup(served: ServedModel) -> list[str]:
    """Returns the signatures that it warms. Raises `LoaderError` if it would stop the load."""
    with _reading():
        records = _records(served.model.folder)
        return sorted({signature for record in records for signature in served.replay(record)})


def remove_warmup(folder: Path) -> None:
    (folder / WARMUP_FILE).unlink(missing_ok=True)


def _records(folder: Path) -> list[PredictionLog]:
    file = folder / WARMUP_FILE
    records = logs.read_logs(file, _MOST_RECORDS + 1) if file.exists() else []
    if len(records) > _MOST_RECORDS:
        raise LoaderError(f"Serving takes at most {_MOST_RECORDS} of them")
    return records


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except LoaderError:
        raise
    except (tf.errors.OpError, DecodeError, TypeError, ValueError, MemoryError) as error:
        raise LoaderError(f"the file is damaged: {brief(error)}") from None

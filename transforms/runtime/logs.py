"""Requests and answers on disk, as TensorFlow Serving keeps them: a TFRecord of PredictionLogs."""

import inspect
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from export_pipeline.transforms.savedmodel.endpoints import Arrays, as_array


def predict_log(signature: str, inputs: Arrays, outputs: Arrays | None = None) -> PredictionLog:
    log = PredictionLog()
    request, response = log.predict_log.request, log.predict_log.response
    request.model_spec.signature_name = signature
    for tensors, arrays in ((request.inputs, inputs), (response.outputs, outputs or {})):
        for name, array in arrays.items():
            tensors[name].CopyFrom(tf.make_tensor_proto(array, tf.as_dtype(array.dtype)))
    return log


def arrays_in(tensors: Mapping[str, Any]) -> Arrays:
    """The inputs of a request, or the outputs of a response."""
    return {
        name: as_array(tf.make_ndarray(tensor), tf.as_dtype(tensor.dtype))
        for name, tensor in sorted(tensors.items())
    }


def write_logs(file: Path, logs: Iterable[PredictionLog]) -> None:
    with tf.io.TFRecordWriter(str(file)) as writer:
        for log in logs:
            writer.write(log.SerializeToString(deterministic=True))


def read_logs(file: Path, most: int | None = None) -> list[PredictionLog]:
    # Starting tf.data would take a sixth of a small model's whole check. The wrapper would warn.
    records = inspect.unwrap(tf.compat.v1.io.tf_record_iterator)(str(file))
    return [PredictionLog.FromString(record) for record in itertools.islice(records, most)]

"""A model's answers for a whole data set, in this process."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.live.calling import LiveModel


def predict(model: Any, dataset: Iterable[Any]) -> Any:
    """Runs `model` on each batch, and returns its outputs as arrays, with the batches joined.

    `model` is a Keras model, a callable, a loaded SavedModel or the path of one. A batch is the
    inputs, `(inputs, labels)` or `(inputs, labels, weights)`; labels are passed over, in a dict of
    features too. The result has the structure of the model's output: an array, a dict or a tuple.
    """
    live = LiveModel(model, as_served=True)
    outputs = (live.call_on_features(_without_labels(batch, live.input_count)) for batch in dataset)
    answers = [tf.nest.map_structure(_off_the_device, output) for output in outputs]
    if not answers:
        raise ExportError("The dataset is empty, so there is nothing to predict.")
    return tf.nest.map_structure(_joined, *answers)


def _without_labels(batch: Any, wanted: int) -> Any:
    """A flat tuple with as many items as the model has inputs is taken for those inputs."""
    if not isinstance(batch, tuple) or hasattr(batch, "_fields"):
        return batch
    all_inputs = wanted > 1 and len(batch) == wanted and not tf.nest.is_nested(batch[0])
    return batch if all_inputs else batch[0]


def _off_the_device(value: Any) -> Any:
    return value if isinstance(value, tf.RaggedTensor | tf.SparseTensor) else np.asarray(value)


def _joined(*parts: Any) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.to_dense(
            tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        ).numpy()
    if isinstance(parts[0], tf.RaggedTensor):
        return tf.concat(parts, axis=0).numpy()
    if len({part.shape[1:] for part in parts}) > 1:
        rows = [row for part in parts for row in part]
        return np.fromiter(rows, object, len(rows))
    return np.concatenate([np.atleast_1d(part) for part in parts])

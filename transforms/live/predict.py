"""A model's answers for a whole data set, in this process."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.text import listing


def predict(model: Any, dataset: Iterable[Any]) -> Any:
    """Runs `model` on each batch, and returns its outputs as arrays, with the batches joined.

    `model` is a Keras model, a callable, a loaded SavedModel or the path of one. A batch is the
    inputs, `(inputs, labels)` or `(inputs, labels, weights)`; labels are passed over, in a dict of
    features too. The result has the structure of the model's output: an array, a dict or a tuple.
    """
    if isinstance(model, str | os.PathLike):
        model = tf.saved_model.load(os.fspath(model))
    call = _caller(model)
    answers = [tf.nest.map_structure(_off_the_device, call(batch)) for batch in dataset]
    if not answers:
        raise ExportError("The dataset is empty, so there is nothing to predict.")
    return tf.nest.map_structure(_joined, *answers)


def _caller(model: Any) -> Callable[[Any], Any]:
    if is_keras(model, "Model"):
        return lambda batch: model(_for_keras(model, batch), training=False)
    if signatures := getattr(model, "signatures", None):
        name = "serving_default" if len(signatures) > 1 else next(iter(signatures))
        if name not in signatures:
            raise ExportError(
                f"Choose a signature: pass model.signatures[NAME], of {listing(signatures)}."
            )
        model = signatures[name]
    positional, named = getattr(model, "structured_input_signature", ((), {}))
    if named and not positional:
        return lambda batch: model(**_by_name(named, batch))
    if not callable(model):
        raise ExportError(f"A {type(model).__name__} cannot be called. Pass the function to run.")
    return lambda batch: _call_function(model, batch)


def _without_labels(batch: Any, wanted: int) -> Any:
    """A flat tuple with as many items as the model has inputs is taken for those inputs."""
    if not isinstance(batch, tuple) or hasattr(batch, "_fields"):
        return batch
    all_inputs = wanted > 1 and len(batch) == wanted and not tf.nest.is_nested(batch[0])
    return batch if all_inputs else batch[0]


def _selected(features: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    if lacking := [name for name in names if name not in features]:
        raise ExportError(
            f"The model wants {listing(lacking)}, and the dataset has {listing(features)}. "
            "Name the features as the model does."
        )
    return {name: features[name] for name in names}


def _for_keras(model: Any, batch: Any) -> Any:
    wanted = getattr(model, "inputs", None) or []
    inputs = _without_labels(batch, len(wanted))
    if not isinstance(inputs, Mapping) or not wanted:
        return inputs
    structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    if isinstance(structure, Mapping):
        return _selected(inputs, structure.keys())
    names = getattr(model, "input_names", None) or [tensor.name for tensor in wanted]
    values = list(_selected(inputs, names).values())
    return values if len(values) > 1 or isinstance(structure, list) else values[0]


def _by_name(specs: Mapping[str, Any], batch: Any) -> dict[str, tf.Tensor]:
    inputs = _without_labels(batch, len(specs))
    if not isinstance(inputs, Mapping):
        if len(specs) > 1:
            raise ExportError(f"The model takes {listing(specs)} by name. Make each batch a dict.")
        inputs = dict.fromkeys(specs, inputs)
    return {
        name: value if tf.is_tensor(value) else tf.convert_to_tensor(value, specs[name].dtype)
        for name, value in _selected(inputs, specs).items()
    }


def _call_function(function: Callable[..., Any], batch: Any) -> Any:
    parameters = inspect.signature(function).parameters.values()
    required = [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    inputs = _without_labels(batch, len(required))
    if isinstance(inputs, Mapping):
        first = next(iter(getattr(function, "input_signature", None) or ()), None)
        if isinstance(first, Mapping):
            return function(_selected(inputs, first.keys()))
        if len(required) > 1 or (required and required[0] in inputs and first is not None):
            return function(**_selected(inputs, required))
    return function(*inputs) if len(required) > 1 else function(inputs)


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

"""Traces a model of Keras 3 or Keras 2 for inference."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from export_pipeline.transforms.compat import keras_types, tf_private
from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.tracing import naming
from export_pipeline.transforms.user_code.functions import users_code

_GENERATED_NAME = re.compile(r"(input_layer|input|keras_tensor)(_\d+)?")


class KerasCall(NamedTuple):
    """How a model is called for inference."""

    model: Any
    step: Callable[..., Any]
    specs: list[Any]
    """A nest for each of `step`'s arguments."""
    is_guessed: bool

    def predict(self, flat: list[Any], eagerly: bool) -> list[Any]:
        """Answers as `predict` does to a first batch: by a function for these very shapes."""
        tensors = [*map(tf.convert_to_tensor, flat)]
        values = tf.nest.pack_sequence_as(self.specs, tensors, expand_composites=True)
        is_eager = eagerly or getattr(self.model, "run_eagerly", False)
        with tf.summary.record_if(False):
            outputs = (self.step if is_eager else tf.function(self.step))(*values)
        return [x for x in tf.nest.flatten(outputs, expand_composites=True) if x is not None]


class TracedModel(NamedTuple):
    concrete: Any
    inputs: dict[str, tf.TensorSpec]
    warnings: tuple[str, ...]
    call: KerasCall


class _Inputs(NamedTuple):
    arguments: dict[str, Any]
    """Nests of specs, by the name of `call`'s argument."""
    names: dict[tuple[Any, ...], str]
    warnings: tuple[str, ...] = ()


def trace(model: Any, what: str) -> TracedModel:
    """Traces the model with `training=False`, on the inputs that it was built for."""
    failures = []
    for inputs in _candidates(model, what):
        step, nests = _step(model, list(inputs.arguments)[1:]), list(inputs.arguments.values())
        try:
            with users_code(f"{what} could not be traced. The model"):
                concrete = tf.function(step, input_signature=nests).get_concrete_function()
        except ExportError as error:
            failures.append(error)
        else:
            specs = naming.input_specs(inputs.arguments, what, inputs.names)
            call = KerasCall(model, step, nests, is_guessed=bool(inputs.warnings))
            return TracedModel(concrete, specs, inputs.warnings, call)
    if _has_own_step(model):
        raise ExportError(
            f"{failures[0]}\nIts own predict_step is what gets served. To serve its `call`, "
            "return a tf.function with an input signature."
        )
    raise failures[0]


def layer_names(model: Any, outputs: Any, what: str) -> list[str] | None:
    """The outputs' names in Keras 2's own SavedModel, where a dict keeps its keys."""
    if isinstance(outputs, Mapping):
        return naming.output_names(outputs, what)
    heads, flat = getattr(model, "outputs", None) or [], tf.nest.flatten(outputs)
    if len(heads) != len(flat):
        return None
    layers = [keras_types.layer_of(head).name for head in heads]
    names = [f"{x}_{n}" if (n := layers[:at].count(x)) else x for at, x in enumerate(layers)]
    pairs = zip(names, flat, strict=True)
    return [part for name, value in pairs for part in naming.output_names({name: value}, what)]


def _has_own_step(model: Any) -> bool:
    usual = keras_types.library_of(model).Model.predict_step
    return getattr(model.predict_step, "__func__", None) is not usual


def _step(model: Any, keywords: list[str]) -> Callable[..., Any]:
    pack = keras_types.library_of(model).utils.pack_x_y_sample_weight
    uses_own_step = _has_own_step(model) and not keywords

    def serve(*values: Any) -> Any:
        if uses_own_step:
            return model.predict_step(pack(values[0]))
        return model(values[0], **dict(zip(keywords, values[1:], strict=False)), training=False)

    return serve


def _candidates(model: Any, what: str) -> Iterator[_Inputs]:
    parameters = [*inspect.signature(model.call).parameters, "inputs"]
    if declared := getattr(model.call, "input_signature", None):
        yield _Inputs(dict(zip(parameters, declared, strict=False)), {})
    elif getattr(model, "inputs", None):
        yield _declared_inputs(model)
    elif saved := getattr(model, "save_spec", lambda: None)():  # Keras 2 notes its first call.
        arguments = dict(zip(parameters, saved[0], strict=False)) | saved[1]
        yield _Inputs(tf.nest.map_structure(naming.with_name, arguments), {})
    elif shapes := keras_types.build_shapes(model):  # Keras 3 notes only the shapes.
        for dtype in (tf.float32, tf.int64, tf.string):
            yield _guessed_inputs(model, shapes, dtype)
    else:
        raise ExportError(
            f"{what}: the Keras model {model.name!r} has never been called, so it has no input "
            "signature. Start it with keras.Input, or call it once in the builder."
        )


def _declared_inputs(model: Any) -> _Inputs:
    nest = keras_types.input_structure(model)
    leaves = tf_private.leaves_with_paths(nest)
    # A Sequential model takes the size of its first batch for part of its shape.
    is_sequential = is_keras(model, "Sequential")
    is_stateful = any(getattr(layer, "stateful", False) for layer in keras_types.all_layers(model))
    specs = [_spec(leaf, free_batch=is_sequential and not is_stateful) for _, leaf in leaves]
    names = {}
    for path, leaf in leaves:
        name = keras_types.layer_of(leaf).name
        has_key = bool(path) and isinstance(path[-1], str)
        if not (has_key and _GENERATED_NAME.fullmatch(name)):
            names["inputs", *path] = name
    return _Inputs({"inputs": _plain(tf.nest.pack_sequence_as(nest, specs))}, names)


def _spec(tensor: Any, free_batch: bool) -> tf.TypeSpec:
    if isinstance(
        own := getattr(tensor, "type_spec", None), tf.RaggedTensorSpec | tf.SparseTensorSpec
    ):
        return own
    shape = tf.TensorShape(tensor.shape)
    shape = [None, *shape[1:]] if free_batch and shape.rank else shape
    dtype = tf.as_dtype(tensor.dtype)
    if getattr(tensor, "ragged", False):
        splits = tf.as_dtype(tensor.row_splits_dtype or tf.int64)
        return tf.RaggedTensorSpec(shape, dtype, tensor.ragged_rank, splits)
    kind = tf.SparseTensorSpec if getattr(tensor, "sparse", False) else tf.TensorSpec
    return kind(shape, dtype)


def _guessed_inputs(model: Any, shapes: dict[str, Any], dtype: tf.DType) -> _Inputs:
    def specs(nest: Any) -> Any:
        if isinstance(nest, dict):
            return {key: specs(item) for key, item in nest.items()}
        if any(isinstance(item, list | tuple | dict | tf.TensorShape) for item in nest):
            return (tuple if isinstance(nest, tuple) else list)(map(specs, nest))
        return tf.TensorSpec([None, *nest[1:]] if len(nest) else [], dtype)

    arguments = {k.removesuffix("_shape"): specs(v) for k, v in shapes.items() if v is not None}
    parameters = list(inspect.signature(model.call).parameters)
    if len(arguments) == 1 and parameters:  # `build(input_shape)` has a name of its own.
        arguments = {parameters[0]: next(iter(arguments.values()))}
    warning = (
        f"The subclassed Keras model {model.name!r} does not record its inputs' types, so they are "
        f"taken as {dtype.name}. To choose, return a tf.function with an input signature."
    )
    return _Inputs(arguments, {}, (warning,))


def _plain(nest: Any) -> Any:
    """Keras wraps the containers that it tracks, and tf.function does not know the wrappers."""
    if isinstance(nest, dict):
        return {key: _plain(item) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return (list if isinstance(nest, list) else tuple)(map(_plain, nest))
    return nest

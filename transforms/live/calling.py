"""How to call a live model, whatever its kind, on one batch of inputs."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat.keras_types import input_structure, is_keras
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.text import listing


class NotCallable(ExportError, TypeError):
    """There is no one function of a model to call."""


class LiveModel:
    """A Keras model, a callable, a module with one `tf.function`, a SavedModel or its path.

    With `as_served`, a loaded model that has signatures answers through one, not `__call__`.
    """

    def __init__(self, model: Any, *, as_served: bool = False) -> None:
        if isinstance(model, str | os.PathLike):
            model = tf.saved_model.load(os.fspath(model))
        self._model = model  # Without it, a signature loses its variables.
        self._is_keras = is_keras(model, "Layer")
        self._function = model if self._is_keras else _function_of(model, as_served)
        positional, named = getattr(self._function, "structured_input_signature", ((), {}))
        self._signature: dict[str, tf.TensorSpec] = {} if positional else named

    @property
    def specs(self) -> dict[str, Any]:
        """What has the dtype and shape of each input, by name; empty if they are unknown."""
        if self._is_keras:
            return {one.name: one for one in getattr(self._function, "inputs", None) or ()}
        declared = self._declared()
        if declared and all(isinstance(spec, tf.TensorSpec) for spec in declared):
            return dict(zip(inspect.signature(self._function).parameters, declared, strict=False))
        return self._signature

    @property
    def input_count(self) -> int:
        return len(self.specs if self._is_keras else self._signature or self._required())

    def call(self, inputs: Any) -> Any:
        """`inputs` are one value, a tuple of arguments or a dict of them, and nothing else."""
        if isinstance(inputs, tuple):
            if self._is_keras:
                return self.call_on_features(list(inputs))
            if not self._signature:
                return self._function(*inputs)
            # A saved signature keeps no order of its inputs.
            inputs = dict(zip(sorted(self._signature), inputs, strict=False))
        if isinstance(inputs, Mapping):
            if self._is_keras and len(inputs) == 1:
                return self.call_on_features(*inputs.values())
            if self._signature or (not self._is_keras and self._takes(inputs)):
                return self._by_name(inputs)
        return self.call_on_features(inputs)

    def call_on_features(self, features: Any) -> Any:
        """Of a dict of features, the model gets those that it names."""
        if self._is_keras:
            return self._function(self._for_keras(features), training=False)
        names = list(self._signature) or self._required()
        if not isinstance(features, Mapping):
            if self._signature and len(names) > 1:
                raise ExportError(f"The model takes {listing(names)}. Make each batch a dict.")
            if self._signature:
                return self._by_name({names[0]: features})
            is_several = len(names) > 1 and isinstance(features, tuple | list)
            return self._function(*features) if is_several else self._function(features)
        first = next(iter(self._declared()), None)
        if isinstance(first, Mapping):
            return self._function(_selected(features, first.keys()))
        if self._signature or len(names) > 1 or (first is not None and set(names) & set(features)):
            return self._by_name(_selected(features, names))
        return self._function(features)

    def _by_name(self, inputs: Mapping[str, Any]) -> Any:
        tensors = {
            name: tf.convert_to_tensor(inputs[name], spec.dtype)
            for name, spec in self._signature.items()
            if name in inputs and not tf.is_tensor(inputs[name])
        }
        return self._function(**{**inputs, **tensors})

    def _for_keras(self, inputs: Any) -> Any:
        if not isinstance(inputs, Mapping) or not self.specs:
            return inputs
        model = self._function
        structure = input_structure(model)
        if isinstance(structure, Mapping):
            return _selected(inputs, structure.keys())
        values = list(_selected(inputs, getattr(model, "input_names", None) or self.specs).values())
        return values if len(values) > 1 or isinstance(structure, list) else values[0]

    def _declared(self) -> Any:
        return getattr(self._function, "input_signature", None) or ()

    def _required(self) -> list[str]:
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except ValueError:  # A builtin, or one of NumPy's.
            return []
        return [
            p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
        ]

    def _takes(self, named: Mapping[str, Any]) -> bool:
        """Whether these are the function's arguments, rather than its one argument."""
        try:
            inspect.signature(self._function).bind(**named)
        except (TypeError, ValueError):
            return False
        return True


def _function_of(model: Any, as_served: bool) -> Callable[..., Any]:
    functions = dict(getattr(model, "signatures", {}))
    if callable(model) and not (functions and as_served):
        return model.__call__ if hasattr(model.__call__, "input_signature") else model
    functions = functions or {
        name: getattr(model, name)
        for name, value in inspect.getmembers_static(model)
        if isinstance(value, tf.types.experimental.PolymorphicFunction)
    }
    name = next(iter(functions)) if len(functions) == 1 else "serving_default"
    if name not in functions:
        raise NotCallable(
            f"{type(model).__name__} is not callable as it is. Pass the function to run, such as "
            f"model.signatures[NAME]. Its functions: {listing(functions)}."
        )
    return functions[name]


def _selected(features: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    if lacking := [name for name in names if name not in features]:
        raise ExportError(
            f"The model wants {listing(lacking)}, and the batch has {listing(features)}. "
            "Name the features as the model does."
        )
    return {name: features[name] for name in names}

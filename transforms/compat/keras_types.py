"""Keras 3's and Keras 2's objects and private attributes, without importing either."""

import sys
from typing import Any


def is_keras(value: Any, class_name: str) -> bool:
    """`isinstance`, for the class of this name in either library."""
    return any(
        cls.__name__ == class_name and cls.__module__.partition(".")[0] in ("keras", "tf_keras")
        for cls in type(value).__mro__
    )


def library_of(model: Any) -> Any:
    """The Keras that a model is from."""
    roots = (cls.__module__.partition(".")[0] for cls in type(model).__mro__)
    return sys.modules[next(root for root in roots if root in ("keras", "tf_keras"))]


def all_layers(model: Any) -> list[Any]:
    """The model itself, and its layers at any depth."""
    return list(model._flatten_layers())


def input_structure(model: Any) -> Any:
    """A functional or sequential model's inputs, nested as it takes them."""
    graph = getattr(model, "_functional", None) or model
    nest = getattr(graph, "_inputs_struct", None)
    return getattr(graph, "_nested_inputs", model.inputs) if nest is None else nest


def layer_of(tensor: Any) -> Any:
    """The layer that made a symbolic tensor."""
    return tensor._keras_history[0]


def build_shapes(model: Any) -> dict[str, Any] | None:
    """The shapes that a Keras 3 model was built for."""
    return getattr(model, "_build_shapes_dict", None)


def backend_variable(variable: Any) -> Any:
    """The tf.Variable inside a Keras 3 variable."""
    return variable._value

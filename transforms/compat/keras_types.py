"""Tells Keras's objects from others, in Keras 3 and Keras 2, without importing either."""

from typing import Any


def is_keras(value: Any, class_name: str) -> bool:
    """`isinstance`, for the class of this name in either library."""
    return any(
        cls.__name__ == class_name and cls.__module__.partition(".")[0] in ("keras", "tf_keras")
        for cls in type(value).__mro__
    )

"""A tensor's shape as plain sizes, and as text."""

from collections.abc import Iterable
from typing import Any


def sizes_of(shape: Any) -> tuple[int | None, ...] | None:
    """Of a `tf.TensorShape`; None if its rank is unknown."""
    return None if shape.rank is None else tuple(shape.as_list())


def shape_text(sizes: Iterable[int | None] | None) -> str:
    """Such as `[?, 4]`. None stands for an unknown size, or an unknown rank."""
    if sizes is None:
        return "any shape"
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"

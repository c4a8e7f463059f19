"""How messages and pages write a tensor's shape."""

from collections.abc import Iterable


def shape_text(sizes: Iterable[int | None] | None) -> str:
    """Such as `[?, 4]`. None stands for an unknown size, or an unknown rank."""
    if sizes is None:
        return "any shape"
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"

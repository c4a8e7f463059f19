"""What a signature wants of samples, and what it gets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.redaction import may_quote_rows

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class InputSpec:
    """An input of a signature. Strings have the dtype `object`; an unknown rank has no shape."""

    dtype: np.dtype[Any]
    shape: Shape | None


@dataclass(frozen=True)
class Feature:
    """A feature that a signature parses out of a tf.Example. Without a shape, any length fits."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None
    required: bool = True


@dataclass(frozen=True)
class Batch:
    """The inputs of one call.

    `lines` and `labels` have an entry for each real row: a fixed batch size is filled up by
    repeating the last one. Arrays that cannot be cut into rows have no lines.
    """

    inputs: dict[str, NDArray[Any]]
    labels: NDArray[Any] | None
    lines: tuple[int, ...]
    padding: int = 0
    """How many more rows only fill a fixed batch."""


class NamesMismatch(ExportError):
    """A file's columns are not the inputs of this signature."""


class BadValue(ValueError):
    """A value or a row does not fit. Whoever knows the file and the line adds them."""

    def __init__(self, message: str) -> None:
        super().__init__(may_quote_rows(message))


def dtype_text(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind == "O" else dtype.name

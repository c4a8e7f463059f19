"""The columns that describe a row, and need not be inputs of the model."""

from collections.abc import Sequence
from typing import Self


class Label(str):
    """The label's column. It brings the columns of `slices` to wherever rows meet inputs."""

    slices: tuple[str, ...]

    def __new__(cls, column: str, slices: Sequence[str] = ()) -> Self:
        self = super().__new__(cls, column)
        self.slices = tuple(slices)
        return self

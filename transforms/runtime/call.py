"""A request to a model."""

from dataclasses import dataclass, replace
from typing import Any, Self

from numpy.typing import NDArray

from export_pipeline.transforms.savedmodel.endpoints import Arrays


@dataclass(frozen=True, eq=False)
class Call:
    """One request to one signature."""

    signature: str
    inputs: Arrays
    labels: NDArray[Any] | None = None
    rows: int = 1
    padding: int = 0
    """How many more rows only fill a fixed batch."""
    origin: str | None = None
    """The sample file and rows, for messages; None unless the inputs are samples."""
    repeated: bool = False
    shift: str = ""
    """For made-up inputs of an unusual size or offset, how they were moved."""

    @property
    def generated(self) -> bool:
        return bool(self.inputs) and self.origin is None

    @property
    def form(self) -> object:
        """Equal for calls that are the same amount of work."""
        return self.signature, tuple(array.shape for array in self.inputs.values())

    def some_rows(self, rows: slice) -> Self:
        """For a call whose every input has the rows as its first axis."""
        return replace(
            self,
            inputs={name: array[rows] for name, array in self.inputs.items()},
            labels=None if self.labels is None else self.labels[rows],
            rows=len(range(self.rows)[rows]),
        )

    def without_padding(self, output: NDArray[Any]) -> NDArray[Any]:
        is_padded = self.padding and output.shape[:1] == (self.rows + self.padding,)
        return output[: self.rows] if is_padded else output

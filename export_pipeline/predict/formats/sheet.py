"""All the answers, as the writer of a format sees them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from export_pipeline.predict.answers import Answers


@dataclass(frozen=True)
class Sheet:
    read: Callable[[], Iterator[Answers]]
    """Streams the answers from the start. A format with a header looks at them all beforehand."""
    kept: Mapping[str, Any]
    """The kept columns, each with its Arrow type if the input states one."""
    outputs: list[str]

    def rejection_columns(self, *, beside_outputs: bool = True) -> tuple[str, str]:
        """`error` and `line`, with underscores in front if other columns have those names."""
        names, taken = ("error", "line"), {*self.kept, *self.outputs * beside_outputs}
        while taken.intersection(names):
            names = (f"_{names[0]}", f"_{names[1]}")
        return names

    def rows(self, *, beside_outputs: bool = True) -> Iterator[dict[str, Any]]:
        """The kept values of each row, and then its outputs or the reason why it has none."""
        error, line = self.rejection_columns(beside_outputs=beside_outputs)
        for answers in self.read():
            columns: dict[str, Any] = {n: self._as_stored(n, answers) for n in self.kept}
            if answers.error is not None:
                columns |= {error: [answers.error], line: answers.lines}
            columns |= answers.outputs
            for index in range(len(answers.lines)):
                yield {name: column[index] for name, column in columns.items()}

    def _as_stored(self, name: str, answers: Answers) -> list[Any]:
        """Reading widened a float32, which would now be spelled with digits that it never had."""
        values = answers.kept[name]
        if str(self.kept[name]) != "float":
            return values
        return [np.float32(value) if isinstance(value, float) else value for value in values]

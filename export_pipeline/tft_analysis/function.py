"""The user's preprocessing_fn: the columns that it wants."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tensorflow_transform as tft

from export_pipeline.tft_analysis import schemas
from export_pipeline.tft_analysis.columns import Column
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.table import find_column
from export_pipeline.transforms.text import suggestion
from export_pipeline.transforms.user_code.functions import load_function, users_code


class PreprocessingFunction:
    def __init__(self, name: str) -> None:
        self._title = f"The function {name}"
        self._lacking: str | None = None
        self.function = load_function(name)

    def fit(self, columns: Mapping[str, Column], data: str) -> tuple[dict[str, Column], set[str]]:
        """Returns the columns under the names that the function uses, and those that it needs."""
        columns = dict(columns)
        renamed: set[str] = set()
        while True:
            try:
                used = self._trace(columns)
                break
            except ExportError as error:
                if (name := self._lacking) is None or name in columns:
                    doubts = [column.doubt for column in columns.values() if column.doubt]
                    raise ExportError("\n".join([str(error), *doubts[:5]])) from error
                if (found := find_column(name, columns.keys() - renamed)) is None:
                    lack = f"There is no feature {name!r} in {data}. {suggestion(name, columns)}"
                    raise ExportError(f"{error}\n{lack}") from error
                columns[name] = columns.pop(found)
                renamed.add(name)
        for name in sorted(used):
            if columns[name].mostly_numbers:
                raise ExportError(columns[name].doubt)
        return columns, used

    def _trace(self, columns: Mapping[str, Column]) -> set[str]:
        specs, self._lacking = schemas.type_specs(columns), None
        with users_code(self._title):
            transformed = tft.get_transform_input_columns(self._watched, specs)
            return {*transformed, *tft.get_analyze_input_columns(self.function, specs)}

    def _watched(self, inputs: Mapping[str, Any]) -> Any:
        try:
            outputs = self.function(inputs)
        except KeyError as error:
            self._lacking = str(error.args[0]) if error.args else None
            raise
        self._inspect(outputs)
        return outputs

    @tf.autograph.experimental.do_not_convert
    def _inspect(self, outputs: Any) -> None:
        if not isinstance(outputs, dict) or not outputs:
            raise TypeError(f"it must return a dict of features by name, not {str(outputs)[:80]}")

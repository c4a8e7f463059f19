"""The user's preprocessing_fn: the columns that it wants, and the files that it depends on."""

import gc
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_transform as tft

from export_pipeline.tft_analysis import schemas
from export_pipeline.tft_analysis.columns import Column
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.table import find_column
from export_pipeline.transforms.text import suggestion
from export_pipeline.transforms.user_code.functions import (
    is_users,
    load_function,
    local_modules,
    users_code,
)


class PreprocessingFunction:
    """Make one for each process: it watches the files that the process opens."""

    def __init__(self, name: str) -> None:
        self._title = f"The function {name}"
        self._read: set[str] = set()
        self._lacking: str | None = None
        self._watching = True
        sys.addaudithook(self._note_opened)
        self.function = load_function(name)
        self._watching = False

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

    def files(self) -> list[str]:
        """Its module, the local modules that came with it, and the files that it read."""
        home = getattr(sys.modules.get(getattr(self.function, "__module__", "")), "__file__", None)
        read = {str(Path(file).absolute()) for file in self._read if os.path.isfile(file)}  # noqa: PTH113
        own = {file for file in read if is_users(file) and not file.startswith(("/proc/", "/sys/"))}
        return sorted({*local_modules(), *own, *filter(None, [home])})

    def _trace(self, columns: Mapping[str, Column]) -> set[str]:
        specs, self._lacking, self._watching = schemas.type_specs(columns), None, True
        try:
            with users_code(self._title):
                transformed = tft.get_transform_input_columns(self._watched, specs)
                return {*transformed, *tft.get_analyze_input_columns(self.function, specs)}
        finally:
            self._watching = False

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
        # TensorFlow reads a file, such as a vocabulary, without Python's `open`.
        operations = tf.compat.v1.get_default_graph().get_operations()
        texts = [op.outputs[0] for op in operations if op.type == "Const"]
        texts += [it.asset_path for it in gc.get_objects() if type(it) is tf.saved_model.Asset]
        for text in texts:
            if text.dtype == tf.string and text.shape.rank == 0:
                self._read.add(os.fsdecode(np.asarray(tf.get_static_value(text)).item() or b""))

    def _note_opened(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._watching and isinstance(arguments[0], str | os.PathLike):
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_RDWR) and not os.fspath(path).endswith(".pyc"):
                self._read.add(os.fspath(path))

"""TFRecord: one tf.Example for each row. A missing value is a missing feature."""

import contextlib
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from export_pipeline.predict.formats.sheet import Sheet
from export_pipeline.transforms.samples.records import framed, serialized_example
from export_pipeline.transforms.samples.writing import as_text


def write(sheet: Sheet, stream: BinaryIO) -> None:
    for row in sheet.rows():
        features = {name: _feature(value) for name, value in row.items() if value is not None}
        stream.write(framed(serialized_example(features)))


def _feature(value: Any) -> NDArray[Any]:
    """A feature holds int64, float32 or bytes. Whatever else was kept becomes text."""
    with contextlib.suppress(ValueError):  # Lists of several lengths.
        array = np.asarray(value)
        if array.dtype.kind == "f":
            return array
        if array.dtype.kind in "iub" and not (array > np.iinfo(np.int64).max).any():
            return array.astype(np.int64)
    items = np.asarray(value, object).flat
    return np.array([v if isinstance(v, bytes) else as_text(v).encode() for v in items], object)

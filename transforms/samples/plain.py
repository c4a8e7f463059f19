"""Requests that repeat one value. Anyone may see them, and they are short to write down."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from export_pipeline.transforms.samples.generated.examples import example_features
from export_pipeline.transforms.samples.records import serialized_example
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.savedmodel.interface import TensorInfo
from export_pipeline.transforms.savedmodel.model import SavedModel

_TEXT = b"text"
_MOST_VALUES_IN_A_FEATURE = 4096


def plain_request(
    inputs: Mapping[str, TensorInfo],
    example: bytes | None = None,
    number: int = 1,
    like: Arrays | None = None,
) -> Arrays:
    """In the shapes of `like`, or else with 1 for each open size. It takes no memory."""
    request = {}
    for name, info in inputs.items():
        shape = [1] if info["shape"] is None else [1 if n is None else n for n in info["shape"]]
        value: Any = np.array(example or _TEXT, object)
        if info["dtype"] != "string":
            value = np.array(number, info["dtype"] or "float32")
        request[name] = np.broadcast_to(value, like[name].shape if like else shape)
    return request


def plain_example(model: SavedModel, signature: str, number: int = 1) -> bytes | None:
    """A serialized `tf.Example` with every feature, if that is what the signature parses."""
    values: dict[str, NDArray[Any]] = {}
    for name, feature in (example_features(model, signature) or {}).items():
        count = min(math.prod(feature.shape or ()), _MOST_VALUES_IN_A_FEATURE)
        values[name] = np.full(count, _TEXT if feature.dtype == object else number, feature.dtype)
    return serialized_example(values) if values else None

"""Puts right, in an old Keras config, the names and defaults that have changed since."""

import copy
import re
from typing import Any

from export_pipeline.transforms.sources.keras_config import (
    Config,
    layers_in,
    objects_in,
    settings_of,
)
from export_pipeline.transforms.traversal import reachable

_RENAMED_CLASSES = {
    "CuDNNLSTM": "LSTM",
    "CuDNNGRU": "GRU",
    "UnifiedLSTM": "LSTM",
    "UnifiedGRU": "GRU",
    "BatchNormalizationV1": "BatchNormalization",
    "BatchNormalizationV2": "BatchNormalization",
    "OrthogonalInitializer": "Orthogonal",
    "IdentityInitializer": "Identity",
    "STFTInitializer": "STFT",
    "CtcLoss": "CTCLoss",
}
_BEFORE_SRC = re.compile(r"^keras\.(?=engine\.|layers\.(?!experimental))")
"""Keras 2.12 had its own modules at the top of the package."""


def upgraded(config: Config, library: Any, is_hdf5: bool) -> Config:
    """A copy of `config` that `library` reads as the version that wrote it did."""
    config = copy.deepcopy(config)
    is_keras_2 = library.__name__ == "tf_keras"
    for item in objects_in(config):
        if is_keras_2:
            _upgrade_keras_2(item)
        elif isinstance(module := item.get("module"), str):
            item["module"] = re.sub(r"^keras_core\b", "keras", module)
        item["class_name"] = _RENAMED_CLASSES.get(item["class_name"], item["class_name"])
    if not is_keras_2:
        _name_modules(config, library, is_hdf5)
    return config


def _upgrade_keras_2(item: Config) -> None:
    name = item["class_name"]
    if name == "Sequential" and isinstance(item.get("config"), list):
        item["config"] = {"name": "sequential", "layers": item["config"]}
    if isinstance(module := item.get("module"), str):
        item["module"] = _BEFORE_SRC.sub("keras.src.", module)
    settings = settings_of(item)
    if name.startswith("CuDNN"):
        settings["recurrent_activation"] = "sigmoid"
    if name in ("GRU", "GRUCell", "CuDNNGRU"):
        settings.setdefault("reset_after", name == "CuDNNGRU")
    for key, value in settings.items():
        if isinstance(value, dict) and value.get("type") == "ndarray":
            settings[key] = value.get("value")


def _name_modules(config: Config, keras: Any, is_hdf5: bool) -> None:
    """Keras 3 reads an item without a module as Keras 2's.

    It then finds no op, takes the op `Add` for the layer, and drops an `axis` that is a list.
    """
    operations = {
        kind.__name__: kind.__module__
        for kind in reachable([keras.Operation], type.__subclasses__)
        if kind.__module__.startswith("keras.src.ops.")
    }
    for layer in layers_in(config):
        name, settings = layer["class_name"], settings_of(layer)
        if name in operations and "trainable" not in settings:
            layer["module"] = operations[name]
        elif is_hdf5 and "axis" in settings and hasattr(keras.layers, name):
            layer.setdefault("module", "keras.layers")

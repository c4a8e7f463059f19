"""The optimizer state in an `.h5` file.

Keras 3 builds the optimizer of such a file for no variables at all, fails to fill it, and leaves
a model that cannot be trained. Keras 2 may load a legacy optimizer, which a `.keras` file cannot
hold.
"""

from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.slots import slot_name
from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.live import optimizers


def mend_optimizer(model: Any, file: Path) -> None:
    """Gives a loaded model an optimizer that works and saves, with the file's state if it fits."""
    loaded = getattr(model, "optimizer", None)
    if loaded is None or not (file.is_file() and h5py.is_hdf5(file)):
        return
    inner = optimizers.unwrapped(loaded)
    if isinstance(inner, keras.Optimizer):
        model.optimizer = type(inner).from_config(inner.get_config())
        model.optimizer.build(model.trainable_variables)
    elif is_keras(inner, "OptimizerV2"):
        _replace_legacy(model, inner)
    else:
        return
    pairs = _pairs(model, _read(file))
    if all(tuple(variable.shape) == value.shape for variable, value in pairs):
        for variable, value in pairs:
            variable.assign(value)


def _replace_legacy(model: Any, legacy: Any) -> None:
    import tf_keras

    settings = legacy.get_config()
    decay = settings.pop("decay", 0)
    optimizer = getattr(tf_keras.optimizers, type(legacy).__name__).from_config(settings)
    if decay:
        rate = tf_keras.optimizers.schedules.InverseTimeDecay(settings["learning_rate"], 1, decay)
        optimizer = type(optimizer)(**settings | {"learning_rate": rate})
    saved = tf_keras.saving.serialize_keras_object(optimizer)
    model.compile_from_config(model.get_compile_config() | {"optimizer": saved})


def _read(file: Path) -> list[tuple[str, np.ndarray]]:
    with h5py.File(file) as archive:
        group = archive.get("optimizer_weights")
        names = map(tf.compat.as_text, group.attrs.get("weight_names", ()) if group else ())
        return [(name, np.asarray(group[name])) for name in names]


def _pairs(model: Any, stored: list[tuple[str, np.ndarray]]) -> list[tuple[Any, np.ndarray]]:
    """Every layout starts with the step count."""
    if not stored:
        return []
    optimizer, weights = model.optimizer, model.trainable_variables
    held = [optimizers.slots_of(optimizer, weight) for weight in weights]
    count = sum(map(len, held))
    slots = stored[len(stored) - count :] if count < len(stored) else []
    spellings = [name.rpartition("/")[2].removesuffix(":0") for name, _ in slots]
    names = [slot_name(spelling, spellings) for spelling in spellings]
    if all(name in held[n % len(held)] for n, name in enumerate(names)):
        # Legacy optimizers store one slot for all weights, then the next.
        variables = [held[n % len(held)][name] for n, name in enumerate(names)]
    else:
        variables = optimizer.variables[-count:]
    if len(set(map(id, variables))) != count:
        return []
    values = [value for _, value in slots]
    return [(optimizer.iterations, stored[0][1]), *zip(variables, values, strict=True)]

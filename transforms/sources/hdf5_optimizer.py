"""The optimizer state in an `.h5` file.

Keras 3 builds the optimizer of such a file for no variables at all, fails to fill it, and leaves
a model that cannot be trained.
"""

from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.slots import slot_name
from export_pipeline.transforms.live import optimizers


def mend_optimizer(model: Any, file: Path) -> None:
    """Gives a model that Keras 3 loaded a working optimizer, with the file's state if that fits."""
    broken = getattr(model, "optimizer", None)
    if not isinstance(broken, keras.Optimizer) or not (file.is_file() and h5py.is_hdf5(file)):
        return
    inner = optimizers.unwrapped(broken)
    optimizer = type(inner).from_config(inner.get_config())
    optimizer.build(model.trainable_variables)
    model.optimizer = optimizer
    pairs = _pairs(model, _read(file))
    if all(tuple(variable.shape) == value.shape for variable, value in pairs):
        for variable, value in pairs:
            variable.assign(value)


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
    names = [slot_name(name.rpartition("/")[2].removesuffix(":0")) for name, _ in slots]
    if all(name in held[n % len(held)] for n, name in enumerate(names)):
        # Legacy optimizers store one slot for all weights, then the next.
        variables = [held[n % len(held)][name] for n, name in enumerate(names)]
    else:
        variables = optimizer.variables[-count:]
    if len(set(map(id, variables))) != count:
        return []
    values = [value for _, value in slots]
    return [(optimizer.iterations, stored[0][1]), *zip(variables, values, strict=True)]

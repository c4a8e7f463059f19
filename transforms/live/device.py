"""Rebuilding a live model on another device."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.live.transfer import transfer_weights
from export_pipeline.transforms.passes.devices import parse_device


def switch_device(model: Any, build: Callable[[], Any], device: str) -> Any:
    """Returns the model that `build()` makes on `device`, holding the weights of `model`.

    Raises:
        ExportError: the device is malformed or absent, or `build` makes another kind of model.
    """
    wanted, present = parse_device(device), [d.name for d in tf.config.list_logical_devices()]
    matches = [name for name in present if _matches(wanted, tf.DeviceSpec.from_string(name))]
    if not matches:
        raise ExportError(f"There is no device {device} here. Choose from {', '.join(present)}.")
    with tf.device(matches[0]):
        new_model = build()
        if new_model is model:
            raise ExportError("`build` returned the model itself. It has to make a new one.")
        if getattr(model, "built", False) and not getattr(new_model, "built", True):
            new_model.build_from_config(model.get_build_config() or {})
        transfer_weights(model, new_model)
    return new_model


def _matches(wanted: tf.DeviceSpec, present: tf.DeviceSpec) -> bool:
    present = tf.DeviceSpec(job="localhost", replica=0, task=0).make_merged_spec(present)
    return present.make_merged_spec(wanted) == present

"""Clears or retargets the placements that were baked into a graph."""

import re

import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.passes.kernels import has_kernel
from export_pipeline.transforms.savedmodel.model import SavedModel

KEEP = "keep"


def place(model: SavedModel, device: str | None) -> None:
    """Clears every placement, or moves those of the signatures' ops to `device`.

    Left alone: everything, if `device` is "keep"; and ops that were never pinned, which the server
    places. Restoring, and ops with no kernel on `device`, are cleared and not moved.
    """
    if device == KEEP:
        return
    target = parse_device(device) if device else None
    program, serving = model.program, model.reach()
    for body, node in program.nodes():
        if node.device:
            fits = target and serving.holds(body, node) and has_kernel(node, target.device_type)
            node.device = target.to_string() if target and fits else ""
    for saved in program.meta_graph.object_graph_def.nodes:
        if saved.HasField("variable"):
            saved.variable.device = ""
        elif saved.HasField("resource") and saved.resource.device != "CPU":
            saved.resource.device = ""


def parse_device(device: str) -> tf.DeviceSpec:
    """Reads `/GPU:0`, `cpu:1` or `/job:worker/task:0/device:CPU:0`."""
    pattern = r"/?((job:[a-z]\w*|replica:\d+|task:\d+)/)*(device:[a-z]\w*|cpu|gpu|tpu)(:\d+)?"
    if not re.fullmatch(pattern, str(device).strip(), re.IGNORECASE | re.ASCII):
        raise ExportError(f"{device!r} is not a device. Write it as /CPU:0 or /GPU:1.")
    spec = tf.DeviceSpec.from_string(re.sub("(?i)(?<!device:)tpu", "device:TPU", device.strip()))
    return spec.replace(device_type=spec.device_type.upper())

"""Merges a `Pad` into the convolution that reads it, which saves a copy of the image.

Left alone: padding with anything but zeros, of the batch or the channels, or wider than the
kernel, and convolutions that pad by `SAME` too. So are depthwise ones: with oneDNN on, Grappler
aborts the process when it has fused a bias into one whose padding is explicit.
"""

import numpy as np

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.passes.optimize.editor import Editor, is_channels_last, is_float32


def merge_padding(editor: Editor) -> int:
    body, count = editor.body, 0
    for node in editor.nodes(["Conv2D"]):
        pad = editor.producer(body.input(node, 0), ["Pad", "PadV2"])
        kernel = editor.shape(body.input(node, 1))
        is_valid = ops.attr(node, "padding").s == b"VALID"
        if not (pad and kernel and all(kernel) and is_valid and is_channels_last(node)):
            continue
        image, *rest = body.inputs(pad)
        amounts, *filler = map(editor.value, rest)
        if amounts is None or any(value is None or value != 0 for value in filler):
            continue
        limits = np.array([1, *kernel[:2], 1])
        if is_float32(node) and amounts.any() and np.all(amounts.max(axis=1) < limits):
            node.attr["padding"].s = b"EXPLICIT"
            node.attr["explicit_paddings"].list.i[:] = amounts.reshape(-1).tolist()
            editor.set_input(node, 0, image)
            count += 1
    return count

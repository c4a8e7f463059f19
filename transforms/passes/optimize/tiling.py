"""Repeats a constant along an image's width, where it has one value for each of a few channels.

Elementwise kernels broadcast a run of three values some ten times slower than a long one, and
that is how most networks scale their pixels.

Left alone: images whose width is not known.
"""

import numpy as np

from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.passes.optimize.editor import Editor, is_float32, is_per_channel

_FEW_CHANNELS, _WIDTHS = range(2, 5), range(32, 4097)


def tile_constants(editor: Editor) -> int:
    count = 0
    for node in editor.nodes(["Add", "AddV2", "Sub", "Mul", "RealDiv"]):
        shape, inputs = editor.shape(Ref(node.name)) or (), editor.body.inputs(node)
        if len(shape) != 4 or shape[2] not in _WIDTHS or shape[3] not in _FEW_CHANNELS:
            continue
        _, _, width, channels = (size or 0 for size in shape)
        for position, value in enumerate(map(editor.value, inputs)):
            if is_float32(node) and value is not None and is_per_channel(value, channels, 4):
                tiled = np.broadcast_to(value, (1, 1, width, channels))
                editor.set_input(node, position, editor.constant(node, tiled))
                count += 1
    return count

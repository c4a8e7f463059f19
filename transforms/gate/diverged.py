"""Finds the weights that training has turned to NaN or infinity, which samples may never reach."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from export_pipeline.transforms.checkpoint.names import object_path
from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.gate.measures import Array, count, is_float
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.state import read_state

_FROZEN_WEIGHT_BYTES = 256


def diverged_weights(folder: Path, allowed: Iterable[str] = ()) -> Iterator[tuple[str, int]]:
    """The name of each that serving reads, and how many of its values are lost.

    -inf is a mask, and +inf in a vector is a bound. `allowed` are patterns of names.
    """
    patterns = Patterns(allowed)
    for name, rank, chunks in _weights(SavedModel(folder)):
        if not patterns.match(name):
            odd = (chunk[~np.isfinite(chunk)] for chunk in chunks)
            if lost := sum(count(np.isnan(some) | ((some > 0) & (rank > 1))) for some in odd):
                yield name, lost


def _weights(model: SavedModel) -> Iterator[tuple[str, int, Iterable[Array]]]:
    for body, node in model.program.nodes(model.reach()):
        # A constant that is small, or all NaN, stands for "missing".
        if node.op == "Const" and node.attr["value"].tensor.ByteSize() >= _FROZEN_WEIGHT_BYTES:
            values = body.constant(Ref(node.name))
            if values is not None and is_float(values) and not np.isnan(values).all():
                yield node.name, values.ndim, [values]
    if checkpoint := model.checkpoint:
        for key in read_state(model).variables:
            tensor = checkpoint.tensors[key]
            if tensor.dtype.is_floating and key not in checkpoint.encodings:  # Those are finite.
                yield object_path(key), len(tensor.shape), checkpoint.chunks(key)

"""The shapes of made-up inputs, and the index arrays of flattened sparse and ragged ones."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.samples.generated.draws import Shape
from export_pipeline.transforms.savedmodel.endpoints import Arrays, Endpoint


class Sparse(NamedTuple):
    indices: str
    values: str
    dense_shape: str
    rank: int


class Ragged(NamedTuple):
    values: str
    row_splits: list[str]


@dataclass(frozen=True)
class Layout:
    """A signature's inputs, with those that belong together known as such."""

    inputs: Mapping[str, Endpoint]
    sparse: list[Sparse] = field(default_factory=list)
    ragged: list[Ragged] = field(default_factory=list)

    def arrange(self, batch: int, length: int, rank: int) -> tuple[dict[str, Shape], Arrays]:
        """The shape of each input that holds values, and the whole of each that holds indices.

        The arguments are what to put where a signature leaves the shape open.
        """
        shapes = {name: _shape(one, batch, length, rank) for name, one in self.inputs.items()}
        indices: Arrays = {}
        for sparse in self.sparse:
            dense = (batch, *[length] * (sparse.rank - 1))
            indices[sparse.indices] = np.argwhere(np.ones(dense, bool))
            indices[sparse.dense_shape] = np.array(dense)
            shapes[sparse.values] = (len(indices[sparse.indices]),)
        for ragged in self.ragged:
            rows = batch
            for name in ragged.row_splits:
                if (shape := self.inputs[name].shape) and shape[0]:
                    rows = shape[0] - 1
                indices[name] = np.arange(rows + 1) * length
                rows *= length
            shapes[ragged.values] = (rows, *shapes[ragged.values][1:])
        return {name: shape for name, shape in shapes.items() if name not in indices}, indices


def layouts(inputs: Mapping[str, Endpoint]) -> list[Layout]:
    """The ways to read these inputs, the likeliest first."""
    sparse = list(_sparse(inputs))
    taken = {name for group in sparse for name in group[:3]}
    rest = {name: endpoint for name, endpoint in inputs.items() if name not in taken}
    named = list(_ragged(rest, r"[._/](flat_)?values$", r"[._/](nested_)?row_splits[._]?\d*"))
    # TensorFlow itself calls the parts `x` and `x_1`, as it does any two inputs in a list.
    numbered = list(_ragged(rest, r"(_component_0)?$", r"(_component)?_[1-9]"))
    plain = Layout(inputs, sparse, named)
    return [Layout(inputs, sparse, numbered), plain] if numbered and not named else [plain]


def _shape(endpoint: Endpoint, batch: int, length: int, rank: int) -> Shape:
    shape = (None,) * rank if endpoint.shape is None else endpoint.shape
    return tuple(
        size if size is not None else length if axis else batch for axis, size in enumerate(shape)
    )


def _sparse(inputs: Mapping[str, Endpoint]) -> Iterator[Sparse]:
    """`x.indices`, `x.values`, `x.dense_shape`, or three such inputs numbered in a row."""
    for name, endpoint in inputs.items():
        stem, number = re.fullmatch(r"(.*?)(?:_(\d+))?", name, re.DOTALL).groups()  # type: ignore[union-attr]
        if name.endswith("indices"):
            values, shape = (name.removesuffix("indices") + s for s in ("values", "dense_shape"))
        else:
            values, shape = (f"{stem}_{int(number or 0) + step}" for step in (1, 2))
        if values not in inputs or shape not in inputs or len(endpoint.shape or ()) != 2:
            continue
        rank = (endpoint.shape or ())[1]
        if (
            endpoint.dtype == inputs[shape].dtype == tf.int64
            and inputs[values].shape in (None, (None,))
            and inputs[shape].shape in (None, (None,), (rank,))
        ):
            yield Sparse(name, values, shape, rank or 2)


def _ragged(inputs: Mapping[str, Endpoint], values: str, splits: str) -> Iterator[Ragged]:
    """`values` and `splits` are patterns for how the names of the parts end."""
    for name in inputs:
        if not (ending := re.search(values, name)):
            continue
        pattern = re.escape(name[: ending.start()]) + splits
        parts = [
            other
            for other, endpoint in inputs.items()
            if re.fullmatch(pattern, other)
            and endpoint.dtype in (tf.int32, tf.int64)
            and len(endpoint.shape or ()) == 1
        ]
        if parts:
            yield Ragged(name, sorted(parts))

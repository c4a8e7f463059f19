"""How the weight of an int8 product is stored. Its fields are written into checkpoints."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.builder import NodeBuilder

LEVELS_AN_OCTAVE = 8


@dataclass(frozen=True)
class Int8Kernel:
    """Whole numbers that a kernel multiplies as they are, and a scale for each output channel.

    The tensor is `folded` to [window, inputs, outputs]; a `transposed` one lies the other way
    round. Before rounding, each input channel is multiplied by the factor of its level, by which
    the activations that it meets were divided. No `levels` means that all are zero.
    """

    shape: tuple[int, ...]
    folded: tuple[int, int, int]
    transposed: bool
    levels: tuple[int, ...]
    storage: Literal["int8"] = "int8"

    range_of = "bfloat16"

    def stored(self, key: str) -> dict[str, tuple[tf.DType, tuple[int, ...]]]:
        return {key: (tf.int8, self.shape), f"{key}_SCALES": (tf.float32, self.folded[2:])}

    def fold(self, values: np.ndarray) -> np.ndarray:
        return (
            values.reshape(self.folded[::-1]).T if self.transposed else values.reshape(self.folded)
        )

    @property
    def factors(self) -> np.ndarray:
        """As they broadcast to the folded tensor."""
        return factors_of(np.array(self.levels or (0,)))[:, None]

    def encode(self, chunks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
        values = self.fold(np.concatenate(list(chunks))) * self.factors
        scales = safe_scales(values)
        yield self._unfold(np.rint(values / scales).astype(np.int8)), scales

    def decode(
        self, values: Iterable[np.ndarray], scales: Iterable[np.ndarray] = ()
    ) -> Iterator[np.ndarray]:
        wide = self.fold(np.concatenate(list(values))) * np.concatenate(list(scales))
        yield self._unfold(wide / self.factors)

    def decode_ops(self, nodes: NodeBuilder, stored: Sequence[Ref]) -> Ref:
        raise TypeError("A kernel's weight stays int8 in memory.")

    def _unfold(self, values: np.ndarray) -> np.ndarray:
        return (values.T if self.transposed else values).reshape(-1)


def factors_of(levels: np.ndarray) -> np.ndarray:
    return np.exp2(levels / LEVELS_AN_OCTAVE).astype(np.float32)


def safe_scales(folded: np.ndarray) -> np.ndarray:
    """The finest scales with which processors with and without VNNI give the same sums.

    Without it, two neighbouring products are added in 16 bits, which saturates. That cannot
    happen while no two neighbours add up to more than 128, as 255 * 128 < 2**15.
    """
    rows = folded.reshape(-1, folded.shape[-1])
    pairs = np.abs(rows[1:] + rows[:-1]).max(axis=0, initial=0)
    peaks = np.maximum(pairs, np.abs(rows).max(axis=0))
    return np.maximum(peaks, np.float32(1e-20)) / np.float32(127)

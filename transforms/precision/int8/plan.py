"""What `mixed_int8` does to each layer. Plain data."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from export_pipeline.transforms.checkpoint.int8_kernel import factors_of
from export_pipeline.transforms.graph.body import Ref

TOP = 255
"""Activations are bytes from 0 to this. Signed ones would be rounded again without VNNI."""

GELUS = ("GeluExact", "GeluApproximate")
GEOMETRY = ("strides", "dilations", "padding", "explicit_paddings")

# These attributes are in published graphs, where they say how to go back to float32.
ADDED = "_int8"
BIAS, ACTIVATION = "_float32_bias", "_float32_activation"


Extent = tuple[Ref, tuple[tuple[int, int], ...]]
"""An image's size in terms of an earlier one's: each side n becomes (n + a) // b."""


class Site(NamedTuple):
    """A tensor, in any draft of one port."""

    function: str
    ref: Ref


@dataclass(frozen=True, eq=False)
class Grid:
    """A value is `(byte - zero) * steps`, with a step for each channel."""

    unit: float
    levels: np.ndarray
    zero: int

    @property
    def steps(self) -> np.ndarray:
        return np.float32(self.unit) * factors_of(self.levels)

    @property
    def span(self) -> tuple[float, float]:
        """What the least and the greatest byte stand for, at level zero."""
        return -self.zero * self.unit, (TOP - self.zero) * self.unit


@dataclass(frozen=True, eq=False)
class Layer:
    """A product with a weight, and what follows it that a kernel can do too."""

    op: str
    product: Site
    key: str
    view: tuple[int, ...]
    """The weight's shape as the op takes it."""
    transposed: bool
    x: Site
    origin: Site
    """The result of another layer, if `x` is that but for padding and pooling. Else `x`."""
    bias: np.ndarray
    biased: Site
    summand: Site | None
    """What is added after the bias."""
    summand_origin: Site | None
    activation: str | None
    result: Site
    extent: Extent | None
    """Of a convolution's result."""
    can_pad: bool
    """Whether the padding is known, so that it can be filled with another byte than zero."""

    @property
    def is_depthwise(self) -> bool:
        return self.op == "DepthwiseConv2dNative"

    @property
    def channels(self) -> int:
        """Of its input."""
        return self.view[1 if self.transposed else -2]

    @property
    def folded(self) -> tuple[int, int, int]:
        """The weight as [window, inputs, outputs], where each output sums over the rest."""
        window = int(np.prod(self.view[:-2]))
        return window, 1 if self.is_depthwise else self.channels, len(self.bias)


@dataclass(frozen=True, eq=False)
class LayerPlan:
    layer: Layer
    takes: Grid
    by_row: bool
    """Whether each row is first divided by its largest magnitude."""
    gains: np.ndarray
    """What one unit of the kernel's sum is worth, for each output channel."""
    offsets: np.ndarray
    """What makes up for the zero of `takes`, and for the mean error of rounding the weight."""
    gives: Grid | None = None
    """None for float32. Only a layer that gives bytes adds its summand itself."""
    adds: Grid | None = None

"""Image files as a model's input. The same ops serve the samples and `serving_images`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from export_pipeline.transforms.errors import brief
from export_pipeline.transforms.samples.specs import BadValue, InputSpec


class Scale(NamedTuple):
    """A value from 0 to 255 becomes (value - mean) / spread, for each channel."""

    mean: Sequence[float]
    spread: Sequence[float]
    is_bgr: bool = False

    def holds(self, low: float, high: float) -> bool:
        ends = (np.array([[-1], [256]]) - self.mean) / self.spread
        return bool(ends.min() <= low and high <= ends.max())


PLAIN = "0..255"
SCALES = {
    "0..1": Scale([0], [255]),
    "-1..1": Scale([127.5], [127.5]),
    "torch": Scale([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
    PLAIN: Scale([0], [1]),
    "caffe": Scale([103.939, 116.779, 123.68], [1], is_bgr=True),
}
"""The narrowest first. `torch` and `caffe` are Keras's names for ImageNet's statistics."""


class Layout(NamedTuple):
    """How an input holds a batch of images."""

    size: tuple[int | None, ...]
    channels: int
    channel_axis: int | None
    """In one image. None for grey images that have no such axis."""


def layout_of(spec: InputSpec) -> Layout | None:
    match spec.shape if spec.dtype.kind in "fiuV" else ():
        case None:
            return Layout((None, None), 3, 2)
        case (_, height, width, 1 | 3 | None as channels):
            return Layout((height, width), channels or 3, 2)
        case (_, 1 | 3 as channels, height, width):
            return Layout((height, width), channels, 0)
        case (_, height, width) if width not in (1, 3):
            return Layout((height, width), 1, None)
    return None


def decoded(file: Any) -> tf.Tensor:
    """Always as RGB: TensorFlow makes that of grey, CMYK and alpha, but no grey of CMYK."""
    return tf.ensure_shape(tf.io.decode_image(file, 3, expand_animations=False), [None, None, 3])


@dataclass(frozen=True)
class Recipe:
    """The key `images`."""

    scale: str = PLAIN
    resize: str = "stretch"
    size: Sequence[int] | None = None
    """For the sides that the input leaves open. Without it, an image keeps its own."""

    @classmethod
    def of(cls, keys: Mapping[str, Any]) -> Self:
        return cls(**{field.name: keys[field.name] for field in fields(cls) if field.name in keys})

    def pixels(self, image: tf.Tensor, layout: Layout, dtype: tf.DType) -> tf.Tensor:
        """One row of the input, from a decoded image."""
        image, scale = tf.cast(image, tf.float32), SCALES[self.scale]
        sides = zip(layout.size, self.size or image.shape[:2], strict=True)
        image = self._resized(image, [fixed or free for fixed, free in sides])
        if layout.channels == 1:
            image = tf.reduce_sum(image * [0.299, 0.587, 0.114], -1, keepdims=True)
        image = tf.reverse(image, [-1]) if scale.is_bgr else image
        if self.scale != PLAIN:
            image = (image - scale.mean) / scale.spread
        if layout.channel_axis != 2:
            image = tf.transpose(image, [2, 0, 1]) if layout.channel_axis == 0 else image[..., 0]
        return tf.cast(image if dtype.is_floating else tf.round(image), dtype)

    def row(self, file: bytes, spec: InputSpec) -> Any:
        """An input of strings gets the file as it is, once that is known to decode."""
        try:
            image = decoded(file)
        except tf.errors.OpError as error:
            raise BadValue(f"the image is damaged ({brief(error)}). Copy it again") from None
        if spec.dtype.kind == "O":
            return file
        if not (layout := layout_of(spec)):
            raise BadValue("that is no batch of images with 1 or 3 channels")
        return self.pixels(image, layout, tf.as_dtype(spec.dtype)).numpy()

    def files(self, batch: NDArray[Any], layout: Layout) -> NDArray[Any]:
        """The other way: PNG files that come as near to these rows as an image can."""
        scale, axis = SCALES[self.scale], layout.channel_axis
        batch = batch[..., None] if axis is None else np.moveaxis(batch, axis + 1, -1)
        batch = (batch.astype(np.float32) * scale.spread + scale.mean).clip(0, 255).round()
        batch = (batch[..., ::-1] if scale.is_bgr else batch).astype(np.uint8)
        return np.array([tf.io.encode_png(image).numpy() for image in batch], object)

    def _resized(self, image: tf.Tensor, size: list[int]) -> tf.Tensor:
        if self.resize == "pad":
            return tf.image.resize_with_pad(image, *size)
        if self.resize == "crop":
            own, wanted = tf.cast(tf.shape(image)[:2], tf.float64), tf.constant(size, tf.float64)
            kept = tf.cast(tf.round(wanted * tf.reduce_min(own / wanted)), tf.int32)
            image = tf.image.resize_with_crop_or_pad(image, *tf.unstack(tf.maximum(kept, 1)))
        return tf.image.resize(image, size)

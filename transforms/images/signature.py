"""The function to save as `serving_images`, and what it has to answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.gate.class_names import top_classes
from export_pipeline.transforms.samples.files import CLASS_NAME, IMAGE_BYTES
from export_pipeline.transforms.samples.pixels import Layout, Recipe, decoded
from export_pipeline.transforms.samples.specs import InputSpec


@dataclass(frozen=True)
class ImageInput:
    """The one input of the model's own signature."""

    name: str
    spec: InputSpec
    layout: Layout

    @property
    def batch(self) -> int | None:
        return self.spec.shape[0] if self.spec.shape else None

    def request(self, recipe: Recipe, files: Sequence[bytes]) -> dict[str, Any]:
        return {self.name: np.stack([recipe.row(file, self.spec) for file in files])}


@dataclass(frozen=True)
class Head:
    """The output that decides the class."""

    output: str
    is_binary: bool
    """Whether it has one score for two classes."""
    threshold: float


@dataclass(frozen=True)
class ImageSignature:
    own: Any
    """The loaded signature that takes pixels."""
    takes: ImageInput
    recipe: Recipe
    head: Head | None
    names: Sequence[str]

    def function(self) -> Any:
        layout, dtype = self.takes.layout, tf.as_dtype(self.takes.spec.dtype)

        def row(file: tf.Tensor) -> tf.Tensor:
            return self.recipe.pixels(decoded(file), layout, dtype)

        spec = tf.TensorSpec([self.takes.batch], tf.string, IMAGE_BYTES)

        @tf.function(input_signature=[spec], autograph=False)
        def serve(image_bytes: tf.Tensor) -> Mapping[str, tf.Tensor]:
            batch = tf.map_fn(row, image_bytes, fn_output_signature=dtype)
            answer = self._ask(batch)
            return answer | self._class_name(answer)

        return serve

    def reference(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        """The model's own signature, on images that were decoded one by one, outside any graph."""
        (batch,) = self.takes.request(self.recipe, request[IMAGE_BYTES]).values()
        answer = self._ask(tf.constant(batch))
        if self.head and self.names:
            classes = top_classes(answer[self.head.output].numpy(), self.head.threshold)
            answer[CLASS_NAME] = tf.constant([self.names[number] for number in classes])
        return answer

    def _ask(self, batch: tf.Tensor) -> dict[str, tf.Tensor]:
        (keyword,) = self.own.structured_input_signature[1]
        return dict(self.own(**{keyword: batch}))

    def _class_name(self, answer: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        if not (self.head and self.names):
            return {}
        scores = answer[self.head.output]
        if self.head.is_binary:
            classes = tf.cast(tf.reshape(scores, [-1]) > self.head.threshold, tf.int64)
        else:
            classes = tf.argmax(tf.reshape(scores, [-1, len(self.names)]), axis=1)
        return {CLASS_NAME: tf.gather(tf.constant(self.names), classes)}

"""A loss, with the labels shaped to fit the outputs."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.measures import is_probabilities

_NO_CLASSES = np.empty((0, 2), np.int64)


class Objective:
    """`loss` is a function of labels and outputs, or the name of a Keras loss."""

    def __init__(
        self, loss: str | Callable[..., Any], from_logits: bool | None, outputs: Any
    ) -> None:
        try:
            self._loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        except ValueError as error:
            raise ExportError(
                f"There is no loss {loss!r}. Name one of Keras: mse, mae, binary_crossentropy, "
                "sparse_categorical_crossentropy and so on."
            ) from error
        # A function of the user's own gets the outputs as they come.
        module = getattr(self._loss, "__module__", "")
        self._takes_one = not callable(self._loss) or module.startswith(("keras.", "tf_keras."))
        outputs = self._sole(outputs)
        kind = getattr(self._loss, "__name__", type(self._loss).__name__).lower()
        self._is_sparse, self._is_binary = "sparse" in kind, "binary" in kind
        self._classifies = "crossentropy" in kind
        self._options = {}
        self._logits = getattr(self._loss, "from_logits", from_logits)
        if self._classifies and self._logits is None:
            scores = np.asarray(outputs, np.float64)
            in_range = bool(((scores >= 0) & (scores <= 1)).all())
            self._logits = not (in_range if self._is_binary else is_probabilities(scores))
        if self._classifies and isinstance(loss, str):
            if isinstance(self._loss, keras.losses.Loss):
                self._loss = self._loss.fn
            self._options = {"from_logits": self._logits}

    def __call__(self, labels: Any, outputs: Any) -> tf.Tensor:
        labels, outputs = self._sole(labels), self._sole(outputs)
        if tf.is_tensor(outputs) and tf.is_tensor(labels):
            labels = self._fitted(labels, outputs)
        return tf.reduce_mean(self._loss(labels, outputs, **self._options))

    def classes(self, labels: Any, outputs: Any) -> np.ndarray:
        """A row of (true class, predicted class) for each prediction; none in a regression."""
        if not self._classifies:
            return _NO_CLASSES
        truth, scores = np.asarray(self._sole(labels)), np.asarray(self._sole(outputs), np.float32)
        if self._is_binary:
            truth, predicted = truth > 0.5, scores > (0 if self._logits else 0.5)
        else:
            truth = truth.argmax(-1) if truth.shape == scores.shape else truth
            predicted = scores.argmax(-1)
        return np.stack([truth.reshape(-1), predicted.reshape(-1)], 1).astype(np.int64)

    def _sole(self, nest: Any) -> Any:
        """What one of Keras's losses is taken of."""
        leaves = tf.nest.flatten(nest)
        if not self._takes_one or not all(map(tf.is_tensor, leaves)):
            return nest
        if len(leaves) > 1:
            raise ExportError(
                f"There are {len(leaves)} outputs or labels, and this loss takes one. Pass a "
                "function of all of them: loss=lambda labels, outputs: ..."
            )
        return leaves[0]

    def _fitted(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Labels of [n] against outputs of [n, 1] would broadcast to [n, n] without a word."""
        if self._is_sparse or labels.shape.rank is None or outputs.shape.rank is None:
            return labels
        if labels.shape.rank == outputs.shape.rank - 1 and outputs.shape[-1] == 1:
            return labels[..., None]
        if labels.shape.rank == outputs.shape.rank + 1 and labels.shape[-1] == 1:
            return labels[..., 0]
        return labels

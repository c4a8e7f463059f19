"""How TensorFlow's tables, and its other resources, are initialised."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat import tf_private


class FunctionInitializer(tf_private.Trackable):
    """Fills a table by calling `fill`, once that is set."""

    _shared_name = ""

    def __init__(self, types: tuple[tf.DType, tf.DType]) -> None:
        self.key_dtype, self.value_dtype = types
        self.fill: Callable[[], Any] = lambda: None

    def initialize(self, table: Any) -> None:
        self.fill()


class Refilled(tf.saved_model.experimental.TrackableResource):
    """The same resource as `original`, with another initialiser."""

    def __init__(self, original: Any, fill: Callable[[], Any]) -> None:
        super().__init__(original._resource_device)
        self._original, self._fill = original, fill
        self._resource_handle_value = original.resource_handle

    def _create_resource(self) -> tf.Tensor:
        return self._original._create_resource()

    def _initialize(self) -> None:
        self._fill()


def initializer_of(table: Any) -> Any:
    return getattr(table, "_initializer", None)


def initialize(resource: Any) -> None:
    resource._initialize()


def was_filled_while_tracing(table: Any) -> bool:
    return isinstance(getattr(table, "_init_op", None), tf.Operation)

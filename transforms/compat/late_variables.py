"""Gives a first value to each variable that a tf.function makes while it is traced.

TensorFlow does so only where the value needs no other variable, table or captured tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.compat.owners import owner_of

Initializers = Sequence[tuple[tf.Variable, tf.Tensor]]


def with_captures(initialize: Callable[[Any, Initializers], None]) -> Callable[..., None]:
    """Wraps TensorFlow's method. A value that needs the request still raises UnliftableError."""

    def initialize_all(function: Any, initializers: Initializers) -> None:
        try:
            initialize(function, initializers)
        except tf_private.UnliftableError:
            with tf.init_scope():
                for variable, value in initializers:
                    if not is_initialized(variable):
                        variable.assign(_computed(value))

    return initialize_all


def is_initialized(variable: tf.Variable) -> bool:
    return bool(tf.raw_ops.VarIsInitializedOp(resource=variable.handle))


def _computed(value: tf.Tensor) -> tf.Tensor:
    """Runs what leads up to `value`, and undoes the writes among that: they belong to a call."""
    known = [inner for outer, inner in value.graph.captures if not tf.is_symbolic_tensor(outer)]

    @tf.function(autograph=False)
    def compute() -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        return tf_private.lift_to_graph([value], graph, known, handle_captures=True)[value]

    concrete = compute.get_concrete_function()
    owners = [owner_of(held) for held in concrete.captured_inputs if held.dtype == tf.resource]
    variables = [v for v in owners if isinstance(v, tf.Variable) and is_initialized(v)]
    before = [variable.read_value() for variable in variables]
    result = concrete()
    for variable, old in zip(variables, before, strict=True):
        variable.assign(old)
    return result

"""TensorFlow's private modules and attributes. `tests/compat/` fails when upstream moves one."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe as pywrap_tfe
from tensorflow.python.eager import context as context
from tensorflow.python.eager.lift_to_graph import UnliftableError as UnliftableError
from tensorflow.python.eager.lift_to_graph import lift_to_graph as lift_to_graph
from tensorflow.python.framework import constant_op as constant_op
from tensorflow.python.framework import kernels
from tensorflow.python.framework import op_def_registry as op_def_registry
from tensorflow.python.framework import tensor_util as tensor_util
from tensorflow.python.lib.io import _pywrap_file_io
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable as BaseResourceVariable
from tensorflow.python.saved_model import fingerprinting_utils as fingerprinting_utils
from tensorflow.python.saved_model import function_deserialization as function_deserialization
from tensorflow.python.trackable import resource as resource

file_io = _pywrap_file_io
AutoTrackable: Any = tf.__internal__.tracking.AutoTrackable
CompositeTensor: Any = tf.__internal__.CompositeTensor
Trackable: Any = tf.__internal__.tracking.Trackable
encode_structure = tf.__internal__.saved_model.encode_structure


@functools.cache
def kernels_for(op: str) -> list[Any]:
    return list(kernels.get_registered_kernels_for_op(op).kernel)


def leaves_with_paths(nest: Any) -> list[tuple[tuple[Any, ...], Any]]:
    paths = tf.__internal__.nest.yield_flat_paths(nest)
    return list(zip(paths, tf.nest.flatten(nest), strict=True))


def call_flat(concrete: Any, inputs: Sequence[Any], captures: Sequence[Any]) -> list[tf.Tensor]:
    """Calls a concrete function with other captures than its own."""
    outputs = concrete._call_flat(list(inputs), list(captures))
    flat = tf.nest.flatten(outputs, expand_composites=True)
    return [output for output in flat if isinstance(output, tf.Tensor)]


def argument_keywords(concrete: Any) -> list[str]:
    return concrete._arg_keywords or []


def created_variables(function: Any) -> list[Any]:
    """The variables that a tf.function made when it was first traced."""
    return [reference() for reference in getattr(function, "_created_variables", None) or ()]


def dataset_function(dataset: tf.data.Dataset) -> Any:
    """A concrete function that makes the dataset anew."""
    return dataset._trace_variant_creation()

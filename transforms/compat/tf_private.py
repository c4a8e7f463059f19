"""Every private TensorFlow import. `tests/test_tf_private.py` fails when upstream moves one."""

from tensorflow.python.eager import context as context
from tensorflow.python.framework import kernels as kernels
from tensorflow.python.framework import op_def_registry as op_def_registry
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable as BaseResourceVariable
from tensorflow.python.saved_model import fingerprinting_utils as fingerprinting_utils
from tensorflow.python.saved_model import function_deserialization as function_deserialization
from tensorflow.python.saved_model import nested_structure_coder as nested_structure_coder
from tensorflow.python.trackable import resource as resource

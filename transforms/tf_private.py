"""Every private TensorFlow import. `tests/test_tf_private.py` fails when upstream moves one."""

from tensorflow.python.framework import kernels as kernels
from tensorflow.python.framework import op_def_registry as op_def_registry
from tensorflow.python.saved_model import fingerprinting_utils as fingerprinting_utils

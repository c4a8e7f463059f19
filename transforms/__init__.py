"""The model library: tracing, graph passes, checkpoints, precision and weights.

The names below are public. They work on live objects, and TensorFlow is imported on first use.
"""

import lazy_loader

# The stub beside this file lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

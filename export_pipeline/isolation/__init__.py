"""Runs TensorFlow and users' code in child processes, so that a crash costs one call.

Children are forked from a server that has imported TensorFlow and has never run an op. On macOS
each then starts a new Python, and imports TensorFlow itself.
"""

import lazy_loader

# The stub beside this file lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

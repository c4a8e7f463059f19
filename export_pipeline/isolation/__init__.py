"""Runs TensorFlow and users' code in child processes, so that a crash costs one call.

Children are forked from a server that has imported TensorFlow and has never run an op.
"""

from typing import TYPE_CHECKING

from export_pipeline.transforms.lazy import lazy_attributes

if TYPE_CHECKING:
    from export_pipeline.isolation.call import ChildDied as ChildDied
    from export_pipeline.isolation.call import ChildTimedOut as ChildTimedOut
    from export_pipeline.isolation.call import run_in_child as run_in_child
    from export_pipeline.isolation.launch import prepare_children as prepare_children
    from export_pipeline.isolation.launch import stop_children as stop_children

_HOMES = {
    "ChildDied": "call",
    "ChildTimedOut": "call",
    "prepare_children": "launch",
    "run_in_child": "call",
    "stop_children": "launch",
}
__all__ = ["ChildDied", "ChildTimedOut", "prepare_children", "run_in_child", "stop_children"]
__getattr__ = lazy_attributes(__name__, _HOMES)

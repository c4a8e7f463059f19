"""Gives each piece of state the object path that people know it by.

First come the paths of `tf.train.Checkpoint(built)`, except through an optimizer. What those do not
reach is looked for through closures, globals, plain attributes and containers.
"""

import collections
import contextlib
import dis
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import tensorflow as tf

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.compat.keras_types import backend_variable
from export_pipeline.transforms.compat.owners import held_tensor
from export_pipeline.transforms.user_code.functions import is_users

_Path = tuple[str, ...]
_Children = Iterator[tuple[str | None, Any]]
"""A child without a name shares its parent's path."""

_OPTIMIZERS = {"BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "Optimizer"}
_PLAIN = (str, bytes, int, float, type(None), tf.Tensor, tf.Graph)
_MAX_OBJECTS = 500_000


class ObjectLocation(NamedTuple):
    path: _Path
    name: str | None = None
    """A Keras 3 variable's own path; the tf.Variable inside it has only the last part."""


def locate(built: Any, handles: Collection[int]) -> dict[int, ObjectLocation]:
    """Where the objects with these handles (by id) lie, for those that can be found."""
    found: dict[int, ObjectLocation] = {}
    seen: dict[int, Any] = {}
    tracked: collections.deque[tuple[_Path, Any]] = collections.deque([((), built)])
    loose: collections.deque[tuple[_Path, Any]] = collections.deque()
    while (tracked or loose) and len(found) < len(handles) and len(seen) < _MAX_OBJECTS:
        if not tracked:
            path, value = loose.popleft()
            tracked.extend(_below(path, _loose_children(value)))
            continue
        path, value = tracked.popleft()
        if isinstance(value, _PLAIN) or id(value) in seen or _is_optimizer(value):
            continue
        seen[id(value)] = value
        for handle, location in _state_in(value, path):
            if id(handle) in handles:
                found.setdefault(id(handle), location)
        if not _is_variable(value):
            tracked.extend(_below(path, _tracked_children(value)))
            loose.append((path, value))
    return found


def _below(path: _Path, children: _Children) -> Iterator[tuple[_Path, Any]]:
    return ((path if name is None else (*path, name), child) for name, child in children)


def _state_in(value: Any, path: _Path) -> Iterator[tuple[Any, ObjectLocation]]:
    if isinstance(value, tf.distribute.DistributedValues) and isinstance(value, tf.Variable):
        for replica, copy in enumerate(value.values):
            own = (*path[:-1], f"{path[-1]}_replica_{replica}") if replica else path
            yield copy.handle, ObjectLocation(own)
    elif isinstance(value, tf.Variable):
        yield getattr(value, "handle", None), ObjectLocation(path)
    elif _is_variable(value):
        yield getattr(backend_variable(value), "handle", None), ObjectLocation(path, value.path)
    elif isinstance(value, tf_private.resource.CapturableResource):
        yield held_tensor(value), ObjectLocation(path)


def _tracked_children(value: Any) -> _Children:
    if isinstance(value, tf_private.Trackable) and not _is_function(value):
        with contextlib.suppress(ValueError):  # Such as a dict with keys that are not text.
            yield from tf.train.TrackableView.children(value).items()


def _loose_children(value: Any) -> _Children:
    if _is_function(value) or inspect.ismethod(value) or inspect.isfunction(value):
        yield from _used_by(value)
    elif isinstance(value, functools.partial):
        yield from [(None, value.func), *_numbered(value.args), *value.keywords.items()]
    elif isinstance(value, Mapping):
        with contextlib.suppress(NotImplementedError):  # urllib3's pools refuse to be listed.
            for key, item in value.items():
                is_step = isinstance(key, str | int) and not _is_function(item)
                yield str(key) if is_step else None, item
    elif isinstance(value, list | tuple | collections.deque):
        yield from _numbered(value)
    elif is_sharded(value):
        yield from _numbered(value.variables)
    elif inspect.ismodule(value) or inspect.isclass(value):
        if _is_users_code(value):
            yield from ((k, v) for k, v in vars(value).items() if not k.startswith("__"))
    else:
        yield from _attributes(value)


def _attributes(value: Any) -> _Children:
    """With them come the user's methods, whose closures may hold state too."""
    classes = [cls for cls in type(value).__mro__ if _is_users_code(cls)]
    slots = [name for cls in classes for name in vars(cls).get("__slots__", ())]
    held = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    for name, item in held.items():
        if not name.startswith(("_self_", "__")):
            yield None if _is_function(item) else name, item
    for cls in classes:
        for name, item in vars(cls).items():
            if _is_function(item) or inspect.isfunction(item):
                yield None, item
            elif not name.startswith("_"):
                yield name, item


def _used_by(function: Any) -> _Children:
    if inspect.ismethod(function):
        instance: Any = function.__self__
        is_weak = type(instance).__name__ == "TfMethodTarget"
        yield from [(None, instance.target if is_weak else instance), (None, function.__func__)]
        return
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        yield None, inner
    if not inspect.isfunction(function) or not is_users(function.__code__.co_filename):
        return
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            is_step = name != "self" and not _is_function(cell.cell_contents)
            yield name if is_step else None, cell.cell_contents
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    yield from ((p.name, p.default) for p in parameters if p.default is not p.empty)
    names = dict.fromkeys(global_names(code))
    yield from (
        (name, function.__globals__[name]) for name in names if name in function.__globals__
    )


def global_names(code: CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)


def _numbered(items: Any) -> _Children:
    return ((str(position), item) for position, item in enumerate(items))


def _is_function(value: Any) -> bool:
    kinds = tf.types.experimental.PolymorphicFunction, tf.types.experimental.ConcreteFunction
    return isinstance(value, kinds)


def _is_variable(value: Any) -> bool:
    is_keras = type(value).__name__ == "Variable" and type(value).__module__.startswith("keras.")
    return is_keras or isinstance(value, tf.Variable)


def is_sharded(value: Any) -> bool:
    return type(value).__name__ in ("ShardedVariable", "ShardedVariableMixin")


def _is_optimizer(value: Any) -> bool:
    return any(cls.__name__ in _OPTIMIZERS for cls in type(value).__mro__)


def _is_users_code(value: Any) -> bool:
    file = inspect.getattr_static(inspect.getmodule(value), "__file__", None)
    return isinstance(file, str) and is_users(file)

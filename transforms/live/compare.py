"""Walks two live modules side by side."""

import heapq
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.tracing.paths import is_sharded
from export_pipeline.transforms.traversal import reachable

_Types = tuple[type, ...]
_LIBRARIES = {"builtins", "keras", "numpy", "tensorflow", "tf_keras"}
# Equal constants are often one object, so for these, identity does not mean sharing.
_VALUES = (bool, int, float, complex, str, bytes, tuple, type(None))
_TRAINING_AIDS = (
    *("BaseOptimizer", "_BaseOptimizer", "OptimizerV2"),
    *("Callback", "Metric", "RandomGenerator", "SeedGenerator"),
)
_ABSENT = object()


class _Route(IntEnum):
    """Of several paths to one variable, the result names that of the best route."""

    PUBLIC = 0
    LAYERS = 1
    PRIVATE = 2
    WEIGHTS = 3


class _Pair(NamedTuple):
    route: _Route
    depth: int
    position: tuple[int, ...]
    path: str
    source: Any
    target: Any


def compare_modules(
    source: Any,
    target: Any,
    condition: Callable[[Any, Any], Any],
    target_types: type | tuple[type, ...] = (tf.Variable,),
) -> list[str]:
    """Returns the paths, such as "Net.layers[0].kernel", where `condition(old, new)` holds.

    The walk goes through attributes, lists, tuples and dicts (by key) to the values of
    `target_types`; `tf.Variable` stands for Keras's variables too. A shared variable is named once,
    by its shortest public path. A Keras model's optimizer, metrics and random state are left out.

    Raises:
        ExportError: the two differ in a type, a length or a key on the way to such a value.
    """
    pairs = paired_leaves(source, target, target_types)
    return [path for path, old, new in pairs if condition(old, new)]


def paired_leaves(
    source: Any, target: Any, target_types: type | tuple[type, ...] = (tf.Variable,)
) -> list[tuple[str, Any, Any]]:
    """The walk of `compare_modules`: each path, with the source's and the target's value there."""
    leaves = (target_types,) if isinstance(target_types, type) else tuple(target_types)
    leaves += (keras.Variable,) if tf.Variable in leaves else ()
    waiting = [_Pair(_Route.PUBLIC, 0, (), type(source).__name__, source, target)]
    # The pairs themselves are kept, so that no id is freed and used again.
    seen: dict[tuple[int, int], _Pair] = {}
    found = []
    while waiting:
        pair = heapq.heappop(waiting)
        shared = seen.setdefault((id(pair.source), id(pair.target)), pair) is not pair
        if shared and not isinstance(pair.source, _VALUES):
            continue
        if isinstance(pair.source, leaves) and isinstance(pair.target, leaves):
            found.append(pair)
        else:
            for child in _matched_children(pair, leaves):
                heapq.heappush(waiting, child)
    found.sort(key=lambda pair: pair.position)
    return [(pair.path, pair.source, pair.target) for pair in found]


def _matched_children(pair: _Pair, leaves: _Types) -> Iterator[_Pair]:
    if difference := _difference(pair.source, pair.target):
        if _matters(pair.source, leaves) or _matters(pair.target, leaves):
            raise ExportError(f"{pair.path}: {difference}")
        return
    ours, theirs = _children(pair.source, leaves), _children(pair.target, leaves)
    for index, (step, (route, _)) in enumerate((ours | theirs).items()):
        source, target = (side.get(step, (route, _ABSENT))[1] for side in (ours, theirs))
        place = (max(route, pair.route), pair.depth + 1, (*pair.position, index))
        yield _Pair(*place, pair.path + _step_text(step), source, target)


def _difference(source: Any, target: Any) -> str | None:
    if source is _ABSENT or target is _ABSENT:
        return f"only the {'target' if source is _ABSENT else 'source'} has it"
    if _kind(source) != _kind(target):
        return f"types differ: {_kind(source)} in the source, {_kind(target)} in the target"
    if _is_sequence(source) and len(source) != len(target):
        return f"lengths differ: {len(source)} in the source, {len(target)} in the target"
    return None


def _kind(value: Any) -> str:
    """A name for the type that sees through tracking wrappers, and classes defined twice."""
    for container in (Mapping, list, tuple):
        if isinstance(value, container):
            return "dict" if container is Mapping else container.__name__
    return "Variable" if isinstance(value, tf.Variable) else type(value).__name__


def _matters(value: Any, leaves: _Types) -> bool:
    """Whether `value` is or holds a module or a leaf. Other state is free to differ."""
    held = reachable([value], lambda one: (x for _, x in _children(one, leaves).values()), id)
    return any(isinstance(one, (*leaves, tf.Module, keras.Layer)) for one in held)


def _children(value: Any, leaves: _Types) -> dict[tuple[str, Any], tuple[_Route, Any]]:
    """What `value` holds, by step: (".", attribute) or ("[", index or key)."""
    if isinstance(value, Mapping):
        return {("[", key): (_Route.PUBLIC, value[key]) for key in value}
    if is_sharded(value):
        return {(".", "variables"): (_Route.PUBLIC, list(value.variables))}
    if _is_sequence(value):
        fields = getattr(value, "_fields", None)
        return {
            (".", fields[index]) if fields else ("[", index): (_Route.PUBLIC, item)
            for index, item in enumerate(value)
        }
    if is_keras(value, "Layer"):
        attributes = _layer_attributes(value, leaves)
    else:
        attributes = _attributes(value) if _has_own_state(value) else iter(())
    return {(".", name): (route, item) for name, route, item in attributes}


def _attributes(value: Any) -> Iterator[tuple[str, _Route, Any]]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    held = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    for name, item in (held | getattr(value, "__dict__", {})).items():
        if not name.startswith("_self_"):  # TensorFlow's record of what it tracks.
            yield name, _Route.PRIVATE if name.startswith("_") else _Route.PUBLIC, item


def _layer_attributes(layer: Any, leaves: _Types) -> Iterator[tuple[str, _Route, Any]]:
    """Leaves out Keras's bookkeeping, which depends on generated names and on past calls."""
    own_names = _names_in_own_code(type(layer))
    for name, route, item in _attributes(layer):
        if _is_training_aid(item) and not isinstance(item, leaves):
            continue
        if route is _Route.PUBLIC or name in own_names:
            yield name, route, item
        elif isinstance(item, keras.Variable) and hasattr(type(layer), name[1:]):
            yield name[1:], _Route.PUBLIC, item  # Keras 3 keeps `kernel` in `_kernel`.
    if is_keras(layer, "Model"):
        yield "layers", _Route.LAYERS, [x for x in layer.layers if not is_keras(x, "Metric")]
    if layer.built:
        yield "weights", _Route.WEIGHTS, list(layer.weights)


def _names_in_own_code(cls: type) -> set[str]:
    """The attribute names that the user's methods mention, as opposed to those of Keras."""
    members = (m for base in cls.__mro__ if not from_library(base) for m in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return {name for method in methods for name in method.__code__.co_names}


def _has_own_state(value: Any) -> bool:
    """True of modules and of users' objects; false of functions, graphs, tensors and the like."""
    if isinstance(value, tf.Variable | keras.Variable) or inspect.isclass(value):
        return False
    is_module = isinstance(value, tf_private.AutoTrackable)
    return is_module or not from_library(type(value))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | deque)


def _is_training_aid(value: Any) -> bool:
    return any(is_keras(value, name) for name in _TRAINING_AIDS)


def from_library(code: Any) -> bool:
    """Whether a class or a function is not the user's own."""
    return (code.__module__ or "").partition(".")[0] in _LIBRARIES


def _step_text(step: tuple[str, Any]) -> str:
    return f".{step[1]}" if step[0] == "." else f"[{step[1]!r}]"

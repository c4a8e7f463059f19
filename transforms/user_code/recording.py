"""Holds on to what users' code makes and then lets go of, although its functions still use it.

Meanwhile, what TensorFlow or Keras cannot trace as it is gets mended.
The hooks are process-wide, so the first thread in sets them and the last one out removes them.
Each thread has a recording of its own.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import tensorflow as tf

from export_pipeline.transforms.compat import keras_hooks, late_variables, tf_private


@dataclass
class Recording:
    variables: list[tf.Variable] = field(default_factory=list)
    resources: list[Any] = field(default_factory=list)
    annotated: list[Any] = field(default_factory=list)
    """What tf.Transform's `make_and_track_object` made."""
    instances: dict[int, Any] = field(default_factory=dict)
    """The objects whose methods were looked up: a tf.function holds its `self` only weakly."""


@contextlib.contextmanager
def recording(module: tf.Module | None = None) -> Iterator[Recording]:
    """Records what this thread makes within the block. Blocks may nest.

    With a `module`, `make_and_track_object` works too, and puts named objects on it.
    """
    record = Recording()

    def note_variable(create: Any, **settings: Any) -> tf.Variable:
        record.variables.append(variable := create(**settings))
        return variable

    with contextlib.ExitStack() as stack:
        _thread.recordings.append(record)
        stack.callback(_thread.recordings.pop)
        stack.enter_context(_tensorflow_hooks.held())
        stack.enter_context(tf.variable_creator_scope(note_variable))
        if "keras" in sys.modules:
            stack.enter_context(_keras_hook.held())
        if module is not None and _transform("annotators"):
            stack.enter_context(_transform_hook.held())
            stack.enter_context(_exporting(module))
        yield record


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recordings: list[Recording] = []


class _Shared:
    """A context that is entered once, however many threads hold it."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._context, self._entered = context, contextlib.ExitStack()
        self._lock, self._holders = threading.Lock(), 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._entered.enter_context(self._context())
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._entered.close()


class _Tracker:
    """Serves as TensorFlow's resource tracker, and as tf.Transform's object tracker."""

    def __init__(self, theirs: Any = None) -> None:
        self._theirs = theirs

    def add_resource(self, resource: Any) -> None:
        for record in _thread.recordings:
            record.resources.append(resource)

    def add_trackable_object(self, trackable: Any, name: str | None) -> None:
        tracker = self._theirs or _transform("annotators").ObjectTracker()
        tracker.add_trackable_object(trackable, name)
        for record in _thread.recordings:
            record.annotated.append(trackable)


@contextlib.contextmanager
def _hook_tensorflow() -> Iterator[None]:
    resource, function = tf_private.resource, tf.__internal__.function.Function
    bind, tracker = function.__get__, _Tracker()

    def bind_and_hold(method: Any, instance: Any, owner: Any = None) -> Any:
        for record in _thread.recordings:
            record.instances[id(instance)] = instance
        return bind(method, instance, owner)

    initialize = late_variables.with_captures(function._initialize_uninitialized_variables)
    resource._RESOURCE_TRACKER_STACK.append(tracker)
    try:
        with mock.patch.multiple(
            function, __get__=bind_and_hold, _initialize_uninitialized_variables=initialize
        ):
            yield
    finally:
        stack = resource._RESOURCE_TRACKER_STACK  # Another tracker's scope may have swapped it.
        stack[:] = [other for other in stack if other is not tracker]


def _hook_transform() -> contextlib.AbstractContextManager[Any]:
    annotators = _transform("annotators")
    return mock.patch.object(annotators, "_OBJECT_TRACKER", _Tracker(annotators._OBJECT_TRACKER))


def _exporting(module: tf.Module) -> contextlib.AbstractContextManager[Any]:
    """Tells tf.Transform which module this thread exports. Its own context does not nest."""
    context = _transform("graph_context").TFGraphContext
    local = vars(context._thread_local)
    state = local.get("current_state") or context._State.make_empty()
    return mock.patch.dict(local, current_state=state._replace(module_to_export=module))


def _transform(name: str) -> Any:
    """A module of tf.Transform if the user imported it. Importing it would switch to Keras 2."""
    return sys.modules.get(f"tensorflow_transform.{name}")


_thread = _Thread()
_tensorflow_hooks, _transform_hook = _Shared(_hook_tensorflow), _Shared(_hook_transform)
_keras_hook = _Shared(keras_hooks.open_time_axes)

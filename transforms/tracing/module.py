"""Traces a function onto a user's own module, so that `tf.saved_model.save` loses nothing."""

import inspect
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat.owners import held_tensor
from export_pipeline.transforms.compat.resources import initializer_of
from export_pipeline.transforms.compat.tf_private import created_variables
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph.flow import Place
from export_pipeline.transforms.passes.strip import strip
from export_pipeline.transforms.tracing.editable import Editable, shaped_as
from export_pipeline.transforms.tracing.endpoints import concrete_of
from export_pipeline.transforms.tracing.state import Bound, CapturedState
from export_pipeline.transforms.tracing.summaries import without_summaries
from export_pipeline.transforms.user_code.recording import Recording, recording

_LISTS = (
    *("created_variables", "pruned_variables", "resources"),
    *("initializers", "trackable_objects", "assets"),
)
_updating = threading.RLock()
_states: dict[int, CapturedState] = {}
"""By the id of a living module: what its functions share."""


def trace_and_update_module(
    module: tf.Module, tf_function: Any, name: str, strip_control_dependencies: bool = False
) -> tf.types.experimental.ConcreteFunction:
    """Traces `tf_function`, stores it on `module` as `name`, and returns it.

    The state that it makes or captures is added to these lists on the module, which keep what
    earlier calls put there: `created_variables` (made while tracing), `pruned_variables` (all that
    the stored function uses), `resources`, `initializers`, `assets` and `trackable_objects`.

    With `strip_control_dependencies`, asserts, prints and writes that feed no output are dropped,
    and each is logged. The function is not run. Threads may call this at once, on one module too.

    Raises:
        ExportError: the function has no input signature, fails to trace, or reads a missing file.
    """
    what = f"The function {name!r}"
    if name in _LISTS:
        raise ExportError(f"{name!r} is where the module lists its state. Choose another name.")
    with recording(module) as made:
        concrete = concrete_of(tf_function, what)
    editable = _stripped(concrete, what) if strip_control_dependencies else Editable.of(concrete)
    with _updating, tf.init_scope():
        state = _state_of(module)
        bound = state.bind({what: editable})[what]
        if not bound.is_original:
            concrete = _with_signature_of(concrete, bound)
        _update_lists(module, state, made, tf_function)
        setattr(module, name, concrete)
    return concrete


def _stripped(concrete: Any, what: str) -> Editable:
    concrete, summaries = without_summaries(concrete)
    editable = Editable.of(concrete)
    outputs = [Place(editable.root, ref) for ref in editable.root.returns]
    for dropped in [*summaries, *strip(editable.program, editable.reach, outputs)]:
        tf.get_logger().info("%s: dropped the %s %s", what, dropped["kind"], dropped["node"])
        editable.edited = True
    return editable


def _state_of(module: tf.Module) -> CapturedState:
    if id(module) not in _states:
        _states[id(module)] = CapturedState()
        weakref.finalize(module, _states.pop, id(module))
    return _states[id(module)]


def _with_signature_of(original: Any, bound: Bound) -> Any:
    """A concrete function that is called as `original` is, and runs `bound`."""
    args, kwargs = original.structured_input_signature
    parameters = original.function_type.parameters.values()
    signature = inspect.Signature([inspect.Parameter(p.name, p.kind) for p in parameters])

    def run(*args: Any, **kwargs: Any) -> Any:
        for variable in original.graph.variables:  # So that gradients still reach them.
            tf.compat.v1.get_default_graph().watch_variable(variable)
        values = signature.bind(*args, **kwargs).arguments.values()
        inputs = tf.nest.flatten(list(values), expand_composites=True)
        outputs = bound([value for value in inputs if isinstance(value, tf.Tensor)])
        return original.function_type.pack_output(shaped_as(original, outputs))

    run.__signature__ = signature  # type: ignore[attr-defined]
    return tf.function(run, autograph=False).get_concrete_function(*args, **kwargs)


def _update_lists(module: tf.Module, state: CapturedState, made: Recording, function: Any) -> None:
    resources = state.resources.values()
    named = {id(value) for value in vars(module).values()}
    annotated = [value for value in made.annotated if id(value) not in named]
    _extend(module, "created_variables", [*made.variables, *created_variables(function)])
    _extend(module, "pruned_variables", [*state.variables.values(), *state.constants])
    _extend(module, "resources", resources)
    _extend(module, "initializers", map(initializer_of, resources))
    _extend(module, "assets", state.assets.all)
    _extend(module, "trackable_objects", [*annotated, *_own_datasets(module)])


def _own_datasets(module: tf.Module) -> list[Any]:
    """A table that the module itself tracks is saved too, and it does not track its dataset."""
    try:
        tracked = tf.train.TrackableView(module).descendants()
    except ValueError:  # It cannot be saved as it is, and saving will say why.
        return []
    kind = tf.data.experimental.DatasetInitializer
    found = [item.dataset for item in tracked if isinstance(item, kind)]
    return [dataset for dataset in found if not tf.is_symbolic_tensor(held_tensor(dataset))]


def _extend(module: tf.Module, name: str, items: Iterable[Any]) -> None:
    held = getattr(module, name, None) or []
    if not isinstance(held, list | tuple):
        raise ExportError(f"The module's attribute {name!r} is needed for a list. Rename it.")
    merged = {id(item): item for item in [*held, *items] if item is not None}
    setattr(module, name, list(merged.values()))

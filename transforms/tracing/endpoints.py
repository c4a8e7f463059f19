"""Finds the signatures in whatever a builder returned, and traces them."""

import inspect
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.compat.tf_private import (
    UnliftableError,
    argument_keywords,
    call_flat,
)
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.output_names import needs_layers, new_names
from export_pipeline.transforms.savedmodel.signatures import check_selection
from export_pipeline.transforms.tracing import keras_models, naming
from export_pipeline.transforms.user_code.functions import users_code
from export_pipeline.transforms.user_code.recording import recording

DEFAULT = "serving_default"
CALL_IT_ONCE = "Call the function once, on a real input, before you hand it over."

_Function = tf.types.experimental.PolymorphicFunction
_Concrete = tf.types.experimental.ConcreteFunction
_KERAS_OWN = ("train_function", "test_function", "predict_function", "train_tf_function")
_GIVE_A_SIGNATURE = (
    "Give it one: @tf.function(input_signature=[tf.TensorSpec([None], tf.float32, name='x')])."
)


@dataclass(frozen=True)
class TracedSignature:
    """A traced function, with names for its dense inputs and outputs in their flat order."""

    concrete: Any
    inputs: dict[str, tf.TensorSpec]
    outputs: list[str]
    warnings: tuple[str, ...] = ()
    keras: keras_models.KerasCall | None = None

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        """Runs the user's own function, on the user's own state."""
        flat = [tf.convert_to_tensor(inputs[name], s.dtype) for name, s in self.inputs.items()]
        outputs = call_flat(self.concrete, flat, self.concrete.captured_inputs)
        return dict(zip(self.outputs, outputs, strict=True))


def trace_endpoints(built: Any, signatures: Mapping[str, str] | None) -> dict[str, TracedSignature]:
    """Traces the signatures of `built`, or those that `signatures` selects, by their new names."""
    offered = _offered(built, choosing=signatures is not None)
    if signatures is None:
        signatures = {name: name for name in offered}
    check_selection(signatures, offered, "The source")
    traced: dict[str, TracedSignature] = {}
    with recording():
        for new, old in signatures.items():
            traced[old] = traced.get(old) or _trace(offered[old], f"Signature {new!r}")
    return {new: traced[old] for new, old in signatures.items()}


def with_output_names(
    traced: dict[str, TracedSignature], wanted: str | Mapping[str, str]
) -> dict[str, TracedSignature]:
    """`wanted` is the key `output_names`."""
    if isinstance(wanted, Mapping):
        renamed = new_names(wanted, {name: each.outputs for name, each in traced.items()})
        return {name: replace(traced[name], outputs=[*renamed[name].values()]) for name in traced}
    changed = {}
    for name, each in traced.items():
        outputs = each.concrete.structured_outputs
        if each.keras and (names := keras_models.layer_names(each.keras.model, outputs, name)):
            changed[name] = replace(each, outputs=names)
    if not changed:
        raise needs_layers()
    return traced | changed


def concrete_of(function: Any, what: str) -> Any:
    """Traces a tf.function by its input signature."""
    if isinstance(function, _Concrete):
        return function
    if not isinstance(function, _Function):
        raise ExportError(
            f"{what} is a {type(function).__name__}, not a tf.function with an input signature. "
            + _GIVE_A_SIGNATURE
        )
    if not _has_signature(function):
        name = getattr(function, "__name__", "the function")
        raise ExportError(f"{what}: {name} has no input signature. {_GIVE_A_SIGNATURE}")
    with users_code(f"{what} could not be traced. It"):
        if function.input_signature is None and len(loaded := _loaded_traces(function)) == 1:
            return loaded[0]
        try:
            return function.get_concrete_function()
        except UnliftableError:
            raise ExportError(
                f"{what} makes a variable from its first input, so that has no value yet. "
                + CALL_IT_ONCE
            ) from None


def _offered(built: Any, choosing: bool) -> dict[str, Any]:
    if isinstance(built, Mapping):
        if odd := [name for name in built if not isinstance(name, str)]:
            raise ExportError(f"The builder's dict has the key {odd[0]!r}. Names must be text.")
        return dict(built)
    if isinstance(built, _Function | _Concrete) or inspect.isroutine(built):
        return {DEFAULT: built}
    if is_keras(built, "Model"):
        return {DEFAULT: built} | (_methods(built) if choosing else {})
    if isinstance(loaded := getattr(built, "signatures", None), Mapping) and loaded:
        return {name: loaded[name] for name in loaded if not name.startswith("__saved_model")}
    methods = _methods(built)
    ready = {n: f for n, f in methods.items() if isinstance(f, _Concrete) or _is_declared(f)}
    if len(ready or methods) == 1:
        return {DEFAULT: next(iter((ready or methods).values()))} | (methods if choosing else {})
    if ready and choosing:
        return methods
    raise _no_single_function(built, methods, ready)


def _no_single_function(
    built: Any, methods: Collection[str], ready: Collection[str]
) -> ExportError:
    kind = type(built).__name__
    if ready:
        return ExportError(
            f"{kind} has several functions with an input signature: {', '.join(ready)}. Return a "
            f"dict of them, or choose with `signatures: {{{DEFAULT}: {next(iter(ready))}}}`."
        )
    if methods or isinstance(built, tf.Module):
        return ExportError(
            f"{kind} has no tf.function with an input signature to serve. {_GIVE_A_SIGNATURE}"
        )
    return ExportError(
        f"The builder returned {'None' if built is None else f'a {kind}'}. It has to return a "
        "tf.function with an input signature, a dict of them, a tf.Module or a Keras model."
    )


def _methods(holder: Any) -> dict[str, Any]:
    """Its tf.functions by attribute, each once. Properties are not evaluated."""
    found: dict[int, tuple[str, Any]] = {}
    for name in dir(holder):
        value = inspect.getattr_static(holder, name, None)
        if isinstance(value, _Function | _Concrete) and not name.endswith(_KERAS_OWN):
            found.setdefault(id(value), (name, getattr(holder, name)))
    return dict(found.values())


def _trace(source: Any, what: str) -> TracedSignature:
    if is_keras(source, "Model"):
        concrete, inputs, warnings, call = keras_models.trace(source, what)
        outputs = naming.output_names(concrete.structured_outputs, what)
        return TracedSignature(concrete, inputs, outputs, warnings, call)
    if isinstance(source, tf.Module) and not isinstance(source, _Function):
        (source, *_) = _offered(source, choosing=False).values()
    concrete = concrete_of(source, what)
    arguments = _arguments(source, concrete)
    if declared := _declared_specs(source):
        arguments = dict(list(arguments.items())[: len(declared)])
    inputs = naming.input_specs(arguments, what)
    if declared and len(concrete.inputs) - len(concrete.captured_inputs) > len(inputs):
        # The variables among its default arguments are state, and not inputs.
        with_defaults = tf.function(lambda *args: source(*args), declared, autograph=False)
        concrete = concrete_of(with_defaults, what)
    return TracedSignature(concrete, inputs, naming.output_names(concrete.structured_outputs, what))


def _arguments(function: Any, concrete: Any) -> dict[str, Any]:
    """The specs by argument, in the flat order, and with only the names that the user gave."""
    if concrete.structured_input_signature is None:  # A pruned TF1 graph.
        inputs = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
        return {tensor.op.name: tf.TensorSpec.from_tensor(tensor, name="") for tensor in inputs}
    positional, by_keyword = concrete.structured_input_signature
    declared = getattr(function, "input_signature", None) or ()
    names = [*concrete.function_type.parameters][: len(positional)]
    arguments = dict(zip(names, [*declared, *positional[len(declared) :]], strict=False))
    keywords = argument_keywords(concrete)
    order = keywords if set(keywords) == set(by_keyword) else sorted(by_keyword)
    if not positional and order is keywords:  # A loaded signature: its keys are its names.
        return {key: naming.with_name(by_keyword[key], key) for key in order}
    return arguments | {key: by_keyword[key] for key in order}


def _declared_specs(function: Any) -> list[Any]:
    """TensorFlow extends an input signature with the types of the default arguments."""
    specs = getattr(function, "input_signature", None) or ()
    parameters = function.function_type.parameters.values()
    declared = itertools.takewhile(
        lambda pair: not pair[1].optional or all(map(_is_data, tf.nest.flatten(pair[0]))),
        zip(specs, parameters, strict=False),
    )
    return [spec for spec, _ in declared]


def _is_data(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec)


def _is_declared(function: Any) -> bool:
    return function.input_signature is not None


def _has_signature(function: Any) -> bool:
    parameters = function.function_type.parameters.values()
    takes_nothing = not [parameter for parameter in parameters if parameter.name != "self"]
    return _is_declared(function) or takes_nothing or len(_loaded_traces(function)) == 1


def _loaded_traces(function: Any) -> list[Any]:
    return list(getattr(function, "concrete_functions", ()))

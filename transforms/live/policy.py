"""Rebuilding a Keras model under another dtype policy."""

import contextlib
import inspect
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from export_pipeline.transforms.compat.keras_types import is_keras, library_of
from export_pipeline.transforms.errors import ExportError, brief
from export_pipeline.transforms.live import optimizers
from export_pipeline.transforms.live.compare import from_library
from export_pipeline.transforms.live.transfer import copy_pairs, optimizer_pairs
from export_pipeline.transforms.precisions import PRECISIONS, precision_named, precisions_for

POLICIES = precisions_for("keras")
# Keras names its half policies as we do.
_NARROW = [name for name, p in PRECISIONS.items() if p.storage in ("float16", "bfloat16")]
_PINNED = "_pinned_to_float32"


def switch_precision(keras_model: Any, policy: Any) -> Any:
    """Returns a copy of a Keras 3 or Keras 2 model that computes under `policy`.

    Weights are float32 and so are outputs: the layers that give them are not switched. Nor are
    layers that a mixed model had in float32, which its float32 copy remembers. A compiled model's
    copy is compiled alike, with the optimizer's state, and with loss scaling for mixed_float16.

    Raises:
        ExportError: the policy is unknown, or the model cannot be rebuilt from its config.
    """
    name = getattr(policy, "name", policy)
    if name not in POLICIES:
        raise ExportError(f"The policy must be one of {', '.join(POLICIES)}, and not {name!r}.")
    if not is_keras(keras_model, "Model"):
        raise ExportError(f"Expected a Keras model, and got a {type(keras_model).__name__}.")
    layers, pinned = all_layers(keras_model), pinned_layers(keras_model)
    wanted = _policies(keras_model, name, pinned)
    with _global_policy(library_of(keras_model), name):
        copy = _rebuilt(keras_model, wanted)
        for layer, new, new_policy in zip(layers, all_layers(copy), wanted, strict=True):
            # Layers that are made in code, not from a config, took the global policy.
            if _policy(new) in _NARROW:
                _set_policy(new, new_policy)
            if hasattr(layer, "seed_generator") and layer.seed_generator is not None:
                new.seed_generator.state.assign(layer.seed_generator.state)
    pin_layers(copy, pinned)
    if name != "float32" and not _graph_outputs(copy):
        _widen_outputs(keras_model, copy)
    if getattr(keras_model, "optimizer", None) is not None:
        _compile_like(keras_model, copy, name)
    return copy


def all_layers(model: Any) -> list[Any]:
    """The model and every layer within it, in an order that rebuilding keeps."""
    found = {}
    for layer in model._flatten_layers():
        # Keras 2's Bidirectional keeps the layer of its config out of sight.
        hides = type(layer).__name__ == "Bidirectional" and "layer" in vars(layer)
        for item in [layer, *(layer.layer._flatten_layers() if hides else ())]:
            if not is_keras(item, "InputLayer") and not is_keras(item, "Metric"):
                found[id(item)] = item
    return list(found.values())


def pinned_layers(model: Any) -> list[int]:
    """Which of `all_layers` their author wants in float32."""
    layers = all_layers(model)
    is_mixed = any(_policy(x) in _NARROW for x in layers if not is_keras(x, "Model"))
    return [
        index
        for index, layer in enumerate(layers)
        if _policy(layer) == "float32" and not is_keras(layer, "Model")
        if is_mixed or getattr(layer, _PINNED, False)
    ]


def pin_layers(model: Any, indices: list[int]) -> None:
    """Marks the layers that `pinned_layers` gave for a model of the same structure."""
    for index, layer in enumerate(all_layers(model)):
        setattr(layer, _PINNED, index in indices)


def policy_of(model: Any) -> str:
    """The narrow policy that some of the model's layers have, else float32."""
    return next((name for name in map(_policy, all_layers(model)) if name in _NARROW), "float32")


def load_like(model: Any, path: Path, with_optimizer: bool) -> Any:
    """Loads a `.keras` file that this process wrote from `model` or from a copy of it."""
    return library_of(model).models.load_model(
        str(path), custom_objects=_custom_objects(model), compile=with_optimizer, safe_mode=False
    )


def _policy(layer: Any) -> str:
    return layer.dtype_policy.name


def _set_policy(layer: Any, policy: Any) -> None:
    if isinstance(layer, keras.Layer):
        layer.dtype_policy = policy
    else:
        layer._set_dtype_policy(policy)


@contextlib.contextmanager
def _global_policy(library: ModuleType, name: str) -> Iterator[None]:
    before = library.mixed_precision.global_policy()
    library.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        library.mixed_precision.set_global_policy(before)


def _policies(model: Any, name: str, pinned: list[int]) -> list[str]:
    """The new policy of each of `all_layers`. Integer and quantised layers keep theirs."""
    layers = all_layers(model)
    wide = {id(layers[index]) for index in pinned}
    sensitive = list(_output_layers(model))
    for layer in layers:
        if _policy(layer) == "float32" and ".preprocessing." in type(layer).__module__:
            sensitive.append(layer)  # Raw features need not fit a half type.
        if type(layer).__name__ == "TFOpLambda":
            # It neither casts nor promotes.
            sensitive += _casting_layers([_arguments(node) for node in layer._inbound_nodes])
    wide |= {id(inner) for layer in sensitive for inner in all_layers(layer)}
    return [
        _policy(layer)
        if _policy(layer) not in ("float32", *_NARROW)
        else ("float32" if id(layer) in wide else name)
        for layer in layers
    ]


def _graph_outputs(model: Any) -> Any:
    """The symbolic outputs of a functional or sequential model; else None."""
    return getattr(model, "outputs", None) if is_keras(model, "Model") else None


def _output_layers(layer: Any) -> Iterator[Any]:
    if outputs := _graph_outputs(layer):
        yield from _casting_layers(outputs)
    elif is_keras(layer, "Sequential") and layer.layers:
        yield from list(_output_layers(layer.layers[-1])) or layer.layers[-1:]


def _casting_layers(tensors: Any) -> Iterator[Any]:
    """The layers whose policy decides the dtype of these symbolic tensors."""
    waiting, seen = tf.nest.flatten(tensors), set()
    while waiting:
        history = getattr(waiting.pop(), "_keras_history", None)
        if history is None or (id(history[0]), history[1]) in seen:
            continue
        maker, node = history[0], history[0]._inbound_nodes[history[1]]
        seen.add((id(maker), history[1]))
        if inner := list(_output_layers(maker)):
            yield from inner
        elif is_keras(maker, "Layer") and not is_keras(maker, "InputLayer"):
            yield maker
        if not inner and not getattr(maker, "autocast", getattr(maker, "_autocast", False)):
            waiting += _arguments(node)


def _arguments(node: Any) -> list[Any]:
    """The symbolic tensors of one call. Keras 2's `input_tensors` has only the first argument."""
    return tf.nest.flatten(getattr(node, "keras_inputs", None) or node.input_tensors)


def _rebuilt(model: Any, policies: list[str]) -> Any:
    """Goes through a file, which carries shared layers and adapted vocabularies too."""
    layers = all_layers(model)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        for layer, policy in zip(layers, policies, strict=True):
            if policy != _policy(layer):
                undo.callback(_set_policy, layer, layer.dtype_policy)
                _set_policy(layer, policy)
        try:
            model.save(str(Path(folder, "model.keras")))
            undo.close()
            copy = load_like(model, Path(folder, "model.keras"), with_optimizer=False)
        except (TypeError, ValueError, NotImplementedError, AttributeError) as error:
            raise ExportError(
                f"{model.name} cannot be rebuilt from its config. Custom layers need a get_config "
                f"that returns their arguments, and must accept dtype. Keras says: {brief(error)}"
            ) from error
    if len(all_layers(copy)) != len(layers) or len(copy.weights) != len(model.weights):
        raise ExportError(
            f"{model.name} comes back from its config with other layers or weights. "
            "Give its custom layers a get_config, and a build that makes their weights."
        )
    return copy


def _custom_objects(model: Any) -> dict[str, Any]:
    """The user's classes and functions that the model's config may name."""
    layers = all_layers(model)
    held = [*layers, *(value for layer in layers for value in vars(layer).values())]
    optimizer = optimizers.unwrapped(getattr(model, "optimizer", None))
    held += [optimizer, getattr(optimizer, "_learning_rate", None)]
    held += tf.nest.flatten(_compile_arguments(model))
    named = [x if inspect.isfunction(x) else type(x) for x in held if callable(x) or x is optimizer]
    return {x.__name__: x for x in named if not from_library(x)}


def _widen_outputs(model: Any, copy: Any) -> None:
    """A subclassed model shows its outputs only when called: widens layers from the last on."""
    shapes = (model.get_build_config() or {}).get("input_shape") if model.built else None
    if shapes is None or not all(size is None or isinstance(size, int) for size in shapes):
        for layer in all_layers(copy.layers[-1]) if copy.layers else [copy]:
            _widen(layer)
        return
    example = tf.zeros([size or 1 for size in shapes])
    for layer in [*reversed(all_layers(copy)[1:]), copy]:
        traced = tf.function(copy, autograph=False).get_concrete_function(example)
        if not {tf.float16, tf.bfloat16} & {output.dtype for output in traced.outputs}:
            return
        _widen(layer)


def _widen(layer: Any) -> None:
    if _policy(layer) in _NARROW:
        _set_policy(layer, "float32")


def _compile_arguments(model: Any) -> dict[str, Any]:
    return dict(getattr(getattr(model, "_compile_config", None), "config", {}))


def _compile_like(model: Any, copy: Any, policy: str) -> None:
    library, inner = library_of(model), optimizers.unwrapped(model.optimizer)
    with library.utils.custom_object_scope(_custom_objects(model)):
        optimizer = type(inner).from_config(inner.get_config())
        arguments = tf.nest.map_structure(
            lambda x: type(x).from_config(x.get_config()) if is_keras(x, "Metric") else x,
            _compile_arguments(model),
        )
    if precision_named(policy).compute == "float16":
        optimizer = library.mixed_precision.LossScaleOptimizer(optimizer)
    copy.compile(**arguments | {"optimizer": optimizer})
    if optimizers.is_built(model.optimizer):
        optimizers.build(copy.optimizer, copy.trainable_variables)
        names = map(optimizers.name_of, model.weights)
        weights = list(zip(names, model.weights, copy.weights, strict=True))
        copy_pairs(optimizer_pairs(weights, model.optimizer, copy.optimizer))

"""One view of an optimizer's state: Keras 3, Keras 2, legacy or TF1, loss-scaled or not."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint import slots
from export_pipeline.transforms.errors import ExportError

VARIABLES = (tf.Variable, keras.Variable)

_KINDS_WITH_MOMENTS = ("adam", "adagrad", "lamb", "yogi")
_KINDS_WITHOUT_STATE = ("sgd", "gradientdescentoptimizer", "momentumoptimizer")
_NOT_SLOTS = ("_variables", "_trainable_variables")
_NOT_PROGRESS = ("_learning_rate", "_current_learning_rate")


def optimizer_preconditioner(
    optimizer: Any, variables: Iterable[Any], *, raw: bool = False
) -> list[np.ndarray]:
    """Returns 1 / (sqrt(second moment) + epsilon) for each variable, or ones for SGD.

    Adagrad, Adam and its relatives have second moments; with `raw`, those are returned as they
    are, without bias correction. AMSGrad's are its running maxima, Adamax's its squared norms.

    Raises:
        ExportError: the optimizer is of another kind, or has no state for one of the variables.
    """
    optimizer = unwrapped(optimizer)
    kinds = [cls.__name__.lower() for cls in type(optimizer).__mro__]
    if any(kind in _KINDS_WITHOUT_STATE for kind in kinds) and not raw:
        return [np.ones(variable.shape, _wide(variable)) for variable in variables]
    if not any(word in kind for kind in kinds for word in _KINDS_WITH_MOMENTS):
        raise ExportError(
            f"{type(optimizer).__name__} is not supported: second moments are read from Adagrad, "
            "Adam and its relatives (AdamW, Adamax, Nadam, Lamb, Yogi), and SGD gives ones."
        )
    power = 2 if "adamax" in kinds else 1
    moments = [_second_moment(optimizer, variable) ** power for variable in variables]
    if raw:
        return moments
    epsilon = float(getattr(optimizer, "epsilon", getattr(optimizer, "_epsilon", 0.0)))
    return [1 / (np.sqrt(moment) + epsilon) for moment in moments]


def _second_moment(optimizer: Any, variable: Any) -> np.ndarray:
    held = slots_of(optimizer, variable)
    for name in (slots.LARGEST_SECOND_MOMENT, slots.SECOND_MOMENT, slots.ACCUMULATOR):
        if name in held:
            return np.array(held[name].numpy(), _wide(variable))
    raise ExportError(
        f"{type(optimizer).__name__} holds no second moment for {name_of(variable)} (its slots: "
        f"{', '.join(held) or 'none'}). Build it for this variable, or train a step first."
    )


def _wide(variable: Any) -> type:
    return np.float64 if tf.as_dtype(variable.dtype) == tf.float64 else np.float32


def name_of(variable: Any) -> str:
    return getattr(variable, "path", None) or (variable.name or "").removesuffix(":0")


def identity(variable: Any) -> int:
    """Equal for a Keras variable and the `tf.Variable` inside it."""
    return id(variable.value if isinstance(variable, keras.Variable) else variable)


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_built(optimizer: Any) -> bool:
    optimizer = unwrapped(optimizer)
    if _is_legacy(optimizer):
        return bool(optimizer.variables())
    return bool(getattr(optimizer, "built", False) or getattr(optimizer, "_built", False))


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Makes the state that the first training step would. A built optimizer stays as it is."""
    inner = unwrapped(optimizer)
    if _is_legacy(inner):
        getattr(inner, "_create_all_weights", inner._create_slots)(list(variables))
    elif not is_built(optimizer):
        optimizer.build(list(variables))


def can_build_for_one(optimizer: Any, like: Any) -> bool:
    """Only legacy optimizers add slots later; any other has to train one variable, as `like`."""
    return _is_legacy(unwrapped(optimizer)) or len(_indices(unwrapped(like))) == 1


def slots_of(optimizer: Any, variable: Any) -> dict[str, Any]:
    """The optimizer's slots for one variable, under the names of `checkpoint.slots`."""
    optimizer = unwrapped(optimizer)
    if _is_legacy(optimizer):
        found = _legacy_slots(optimizer, variable)
    else:
        found = _listed_slots(optimizer, variable)
    others = {*found, *vars(optimizer)}
    return {slots.slot_name(n, others): x for n, x in found.items() if isinstance(x, VARIABLES)}


def progress_of(optimizer: Any) -> dict[str, Any]:
    """The variables that say how far training is: the step count, the loss scale and the like."""
    inner = unwrapped(optimizer)
    found = {name: x for name, x in vars(inner).items() if name not in _NOT_PROGRESS}
    found |= {name: x for (name, _), x in getattr(inner, "_non_slot_dict", {}).items()}
    if inner is not optimizer:
        scaling: Any = getattr(optimizer, "_loss_scale", None)
        found["loss_scale"] = getattr(optimizer, "dynamic_scale", None)
        found["good_steps"] = getattr(optimizer, "step_counter", None)
        if hasattr(scaling, "counter"):
            found |= {"loss_scale": scaling.current_loss_scale, "good_steps": scaling.counter}
    return {name: x for name, x in found.items() if isinstance(x, VARIABLES)}


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "_create_slots")


def _legacy_slots(optimizer: Any, variable: Any) -> dict[str, Any]:
    found = {}
    for name in optimizer.get_slot_names():
        with contextlib.suppress(KeyError):
            found[name] = optimizer.get_slot(variable, name)
    return found


def _listed_slots(optimizer: Any, variable: Any) -> dict[str, Any]:
    """Newer optimizers keep one list for each slot, in the order of their variables."""
    if not hasattr(optimizer, "_var_key"):
        raise ExportError(f"Expected a Keras optimizer, and got a {type(optimizer).__name__}.")
    held, indices = vars(optimizer), _indices(optimizer)
    index = indices.get(optimizer._var_key(variable))
    if index is None:
        return {}
    return {
        name: values[index]
        for name, values in held.items()
        if isinstance(values, list | tuple) and len(values) == len(indices)
        if name not in _NOT_SLOTS and not name.startswith("_self_")
    }


def _indices(optimizer: Any) -> dict[Any, int]:
    held = vars(optimizer)
    return held.get("_trainable_variables_indices") or held.get("_index_dict") or {}

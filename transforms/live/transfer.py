"""Moving weights, and the state of training, from one live model to another."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from export_pipeline.transforms.checkpoint.patterns import names_any
from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.live import optimizers
from export_pipeline.transforms.live.blend import Pair, check_fit, value_for
from export_pipeline.transforms.live.compare import paired_leaves
from export_pipeline.transforms.live.snapshot import MUTABLE_TABLES

_STATE = (*optimizers.VARIABLES, *MUTABLE_TABLES)


def transfer_weights(
    model: Any,
    new_model: Any,
    optimizer: Any = None,
    new_optimizer: Any = None,
    ignore_weights: Iterable[Any] = (),
) -> None:
    """Copies weights, mutable tables and random state, and with optimizers, slots and step count.

    A slot that only one optimizer has is skipped, and an unbuilt `new_optimizer` is built. It keeps
    its own learning rate. `ignore_weights` holds variables or layers of either model, or patterns
    of paths and names; those weights and their slots stay as they are.

    Raises:
        ExportError: the models differ in type, structure or a shape. Nothing has changed.
    """
    if type(model) is not type(new_model):
        raise ExportError(
            f"Weights move only between models of one type, and these are a "
            f"{_type_name(model)} and a {_type_name(new_model)}."
        )
    check_optimizers(optimizer, new_optimizer)
    if getattr(model, "built", False) and not getattr(new_model, "built", True):
        raise ExportError("new_model has no weights yet. Build or call it first.")
    leaves = paired_leaves(model, new_model, (*_STATE, keras.random.SeedGenerator))
    pairs = [(path, _state(old), _state(new)) for path, old, new in leaves]
    kept = _without(pairs, ignore_weights)
    tables = [pair for pair in kept if isinstance(pair[1], MUTABLE_TABLES)]
    wanted = [pair for pair in kept if not isinstance(pair[1], MUTABLE_TABLES)]
    check_fit(wanted)
    _check_tables(tables)
    if optimizer is not None:
        # A tf.Module's own list misses the Keras 3 layers within it.
        trainable = [new for *_, new in pairs if getattr(new, "trainable", False)]
        is_layer = is_keras(new_model, "Layer")
        optimizers.build(new_optimizer, new_model.trainable_variables if is_layer else trainable)
        wanted += optimizer_pairs(wanted, optimizer, new_optimizer)
    copy_pairs(wanted)
    for _, old, new in tables:
        new._restore_from_tensors(old._serialize_to_tensors())
    if optimizer is not None:
        _copy_python_counters(*map(optimizers.unwrapped, (optimizer, new_optimizer)))


def check_optimizers(optimizer: Any, new_optimizer: Any) -> None:
    if (optimizer is None) != (new_optimizer is None):
        raise ExportError("Give both optimizer and new_optimizer, or neither.")


def optimizer_pairs(weights: Sequence[Pair], optimizer: Any, new_optimizer: Any) -> list[Pair]:
    """The state that both optimizers have, for these weights."""
    groups = [
        ("optimizer", optimizers.progress_of(optimizer), optimizers.progress_of(new_optimizer))
    ]
    groups += [
        (path, optimizers.slots_of(optimizer, old), optimizers.slots_of(new_optimizer, new))
        for path, old, new in weights
    ]
    return [
        (f"{path} ({name})", old[name], new[name])
        for path, old, new in groups
        for name in old
        if name in new
    ]


def copy_pairs(pairs: Sequence[Pair]) -> None:
    """Copies all of them, or none."""
    values = [(path, value_for(new, old), new) for path, old, new in pairs]
    check_fit(values)
    for _, value, variable in values:
        variable.assign(value)


def _check_tables(tables: Sequence[Pair]) -> None:
    for path, *sides in tables:
        old, new = ((type(t), t.key_dtype, t.value_dtype, t._value_shape) for t in sides)
        if old != new:
            raise ExportError(f"The tables at {path} differ in type or shape. Nothing was changed.")


def _copy_python_counters(optimizer: Any, new_optimizer: Any) -> None:
    # Keras 2's Nadam counts its steps a second time, outside any variable.
    if hasattr(optimizer, "_u_product_counter") and hasattr(new_optimizer, "_u_product_counter"):
        new_optimizer._u_product_counter = optimizer._u_product_counter


def _state(leaf: Any) -> Any:
    return leaf.state if isinstance(leaf, keras.random.SeedGenerator) else leaf


def _type_name(model: Any) -> str:
    return f"{type(model).__module__.partition('.')[0]}.{type(model).__qualname__}"


def _without(pairs: list[Pair], ignored: Any) -> list[Pair]:
    alone = isinstance(ignored, (str, *_STATE))
    left_out: set[str] = set()
    for item in [ignored] if alone else () if ignored is None else ignored:
        found = {pair[0] for pair in pairs if _names(item, pair)}
        if not found:
            shown = item if isinstance(item, str) else getattr(item, "name", item)
            raise ExportError(f"ignore_weights holds {shown!r}, which is in neither model.")
        left_out |= found
    return [pair for pair in pairs if pair[0] not in left_out]


def _names(item: Any, pair: Pair) -> bool:
    path, *variables = pair
    if isinstance(item, str):
        return names_any(_slashed(item), map(_slashed, [path, *map(optimizers.name_of, variables)]))
    held = [item] if isinstance(item, _STATE) else getattr(item, "variables", ())
    return bool(set(map(optimizers.identity, held)) & set(map(optimizers.identity, variables)))


def _slashed(path: str) -> str:
    """`Net.layers[0].kernel` as `Net/layers/0/kernel`."""
    return re.sub(r"[.\[\]']+", "/", path).strip("/")

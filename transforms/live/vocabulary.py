"""Moving the rows of a live variable to where a new vocabulary has their tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.slots import slot_axis
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.live import optimizers
from export_pipeline.transforms.live.blend import value_for
from export_pipeline.transforms.live.transfer import check_optimizers, copy_pairs


def remap_vocabulary(
    variable: Any,
    new_variable: Any,
    mapping: Sequence[int] | np.ndarray,
    axis: int = 0,
    optimizer: Any = None,
    new_optimizer: Any = None,
) -> None:
    """Copies row `mapping[i]` of `variable` to row i of `new_variable`; -1 leaves that row alone.

    Rows lie along `axis`. With both optimizers, the slots that both have move the same way.

    Raises:
        ExportError: the mapping or a shape does not fit. Nothing has changed.
    """
    check_optimizers(optimizer, new_optimizer)
    name = optimizers.name_of(new_variable)
    axis = _checked_axis(variable, new_variable, axis)
    rows = _checked_rows(mapping, variable.shape[axis], new_variable.shape[axis], name)
    moves = [(name, _moved(variable, new_variable, rows, axis), new_variable)]
    if optimizer is not None:
        _require_slots(new_optimizer, new_variable, optimizer)
        new_slots = optimizers.slots_of(new_optimizer, new_variable)
        for slot, old in optimizers.slots_of(optimizer, variable).items():
            if (new := new_slots.get(slot)) is not None:
                along = slot_axis(slot, old.shape, variable.shape, axis)
                value = old if along is None else _moved(old, new, rows, along)
                moves.append((f"{name} ({slot})", value, new))
    copy_pairs(moves)


def _require_slots(optimizer: Any, variable: Any, old_optimizer: Any) -> None:
    if optimizers.can_build_for_one(optimizer, old_optimizer):
        optimizers.build(optimizer, [variable])
    elif not optimizers.is_built(optimizer):
        raise ExportError(
            f"new_optimizer has no slots for {optimizers.name_of(variable)} yet. Call "
            "new_optimizer.build(new_model.trainable_variables), or transfer_weights, first."
        )


def _checked_axis(variable: Any, new_variable: Any, axis: int) -> int:
    old, new = list(variable.shape), list(new_variable.shape)
    names = f"{optimizers.name_of(variable)} {old} and {optimizers.name_of(new_variable)} {new}"
    if not -len(old) <= axis < len(old):
        raise ExportError(f"{names} have no axis {axis}.")
    axis %= len(old)
    if len(old) != len(new) or old[:axis] + old[axis + 1 :] != new[:axis] + new[axis + 1 :]:
        raise ExportError(f"The shapes of {names} differ, and not only along axis {axis}.")
    return axis


def _checked_rows(mapping: Any, old_count: int, new_count: int, name: str) -> np.ndarray:
    rows = np.asarray(mapping)
    if rows.shape != (new_count,) or (rows.size and rows.dtype.kind not in "iu"):
        raise ExportError(
            f"{name} has {new_count} rows, so the mapping must be {new_count} whole numbers. "
            f"It is {rows.dtype} {list(rows.shape)}."
        )
    if (outside := rows[(rows < -1) | (rows >= old_count)]).size:
        raise ExportError(
            f"The mapping for {name} names row {outside[0]}; it can hold -1 to {old_count - 1}."
        )
    return rows.astype(np.int64)


def _moved(old: Any, new: Any, rows: np.ndarray, axis: int) -> tf.Tensor:
    both = tf.concat([value_for(new, old), tf.convert_to_tensor(new)], axis)
    own_rows = old.shape[axis] + np.arange(len(rows))
    return tf.gather(both, np.where(rows < 0, own_rows, rows), axis=axis)

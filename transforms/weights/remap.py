"""Giving a stored model another vocabulary: rows follow their tokens, and slots their rows."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from export_pipeline.transforms.checkpoint.slots import ACCUMULATOR, slot_axis
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.text import listing
from export_pipeline.transforms.weights import resize
from export_pipeline.transforms.weights.combine import Record, describe_file
from export_pipeline.transforms.weights.editable import EditableWeights
from export_pipeline.transforms.weights.kept_tokens import RemapCheck
from export_pipeline.transforms.weights.matching import find
from export_pipeline.transforms.weights.tables import Copies, find_copies
from export_pipeline.transforms.weights.tokens import Change, specials_of
from export_pipeline.transforms.weights.values import moved_rows

_MOST_SPECIALS = 8
_WITH_CODE = (
    "Name every variable that has a row for each token, and check `axis`, `offset` and `old`. If "
    "the graph cannot take the new vocabulary, give a builder that makes the model with it, and "
    "`restore` the old weights in the step before."
)


@dataclass(frozen=True)
class Remap:
    axes: Mapping[str, int]
    """The vocabulary's axis, by the path or name of each variable."""
    old: Path
    new: Path
    initial: Literal["mean", "zeros"] | float = "mean"
    offset: int | None = None


def remap(
    editable: EditableWeights, step: Remap, folder: Path, check: bool
) -> tuple[EditableWeights, Record]:
    """Returns the remapped model, which it may have written under `folder`."""
    axes = {find(editable.weights, name).key: axis for name, axis in step.axes.items()}
    labels = ", ".join(editable.weights[key].label for key in axes)
    try:
        change = Change.between(step.old, step.new)
    except ExportError as error:
        raise ExportError(f"Cannot remap {labels}: {error}") from error
    model = editable.model
    change, specials, old, new = _locate(model, change)
    if lone := change.lone_specials:
        holder, other = (step.old, step.new) if lone[0] in change.old else (step.new, step.old)
        raise ExportError(
            f"Cannot remap {labels}: {holder} starts with {listing(dict.fromkeys(lone))}, as "
            f"Keras's get_vocabulary() does, and {other} does not, so their rows would not line "
            "up. Write both files with the special tokens, or both without."
        )
    # A builder may have made the model for the new vocabulary, and be holding old rows for now.
    is_built_for_new = bool(editable.reshaped or (new and not old))
    if is_built_for_new and not editable.is_changed:
        raise ExportError(
            f"The model already has the vocabulary {step.new}, and no earlier step gave {labels} "
            "rows for the old one. Put a `restore` first, or swap `old` and `new`."
        )
    check = check and bool(model) and not is_built_for_new
    if check and editable.is_changed:
        editable = editable.write(folder / "before")
    offset = copies.offset if (copies := old or new) else 0
    offset = offset if step.offset is None else step.offset + specials
    rows, places = {}, {}
    for key, axis in axes.items():
        count, places[key] = _move(editable, key, axis, change, offset, step)
        rows[count] = change.rows(count, places[key][1])
    kept = int((change.mapping >= 0).sum())
    record = {
        "variables": [editable.weights[key].label for key in axes],
        "tokens": {"kept": kept, "new": len(change.new) - kept, "dropped": len(change.old) - kept},
        "offset": offset - specials,
        "assets": old.assets if old else [],
        "kept_tokens_checked": check,
        "inputs": [describe_file(step.old), describe_file(step.new)],
    }
    if is_built_for_new:
        _require_built_shapes(editable, list(axes), step)
        editable.assets |= old.replace(change.new) if old else {}
    elif model:
        checker = RemapCheck(editable.path, change, rows, places) if check else None
        editable = _with_new_graph(editable, change, rows, offset, folder / "after", checker)
    else:
        editable = editable.write(folder / "after")
    return editable, record


def _locate(
    model: SavedModel | None, change: Change
) -> tuple[Change, int, Copies | None, Copies | None]:
    """Finds both vocabularies in the model.

    Keras lists its mask and unknown token first, and keeps them out of its table. The change is
    returned without such special tokens, and with their count in the old file.
    """
    shared = range(min(_MOST_SPECIALS + 1, len(change.old)))
    starts = [(count, count) for count in shared if change.old[:count] == change.new[:count]]
    if change.lone_specials:
        starts = [(len(specials_of(change.old)), len(specials_of(change.new)))]
    for in_old, in_new in starts:
        if model:
            rest = Change(change.old[in_old:], change.new[in_new:])
            old, new = find_copies(model, rest.old), find_copies(model, rest.new)
            if (old or new) and (old or new).offset >= max(in_old, in_new):
                return rest, in_old, old, new
    return change, 0, None, None


def _move(
    editable: EditableWeights, key: str, axis: int, change: Change, offset: int, step: Remap
) -> tuple[int, tuple[int, int]]:
    """Moves a variable and its slots. Returns how many rows it had, its axis and its offset."""
    value, label = editable.values[key], editable.weights[key].label
    if not -len(value.shape) <= axis < len(value.shape):
        raise ExportError(f"{label} has the shape {list(value.shape)}, and so no axis {axis}.")
    axis %= len(value.shape)
    count, tokens = value.shape[axis], len(change.old)
    offset = 0 if count == tokens else offset
    # Rows beyond the tokens are out-of-vocabulary buckets, unless another axis fits exactly.
    since = f" from row {offset} on" if offset else ""
    if count < offset + tokens or (count > 2 * (offset + tokens) and tokens in value.shape):
        raise ExportError(
            f"{label} {list(value.shape)} has {count:,} rows along axis {axis}, and {step.old} has "
            f"{tokens:,} tokens{since}. Check `axis` and `old`."
        )
    rows, old_tokens = change.rows(count, offset), range(offset, offset + tokens)
    fills: dict[str | float, float | range] = {"mean": old_tokens, "zeros": 0.0}
    fill = fills[step.initial] if isinstance(step.initial, str) else step.initial
    editable.values[key] = moved_rows(value, rows, axis, fill)
    for slot in (weight for weight in editable.weights.values() if weight.role == "slot"):
        held = editable.values[slot.key]
        if slot.owner is None and held.shape == value.shape:
            raise ExportError(
                f"{slot.label} may be an optimizer slot of {label}, but several variables share "
                "one name and shape, so it cannot be told whose it is. Name the model's variables."
            )
        along = slot_axis(slot.slot or "", held.shape, value.shape, axis)
        if slot.owner == key and along is not None:
            # Adagrad divides by its accumulator, which therefore never starts at zero.
            start = {ACCUMULATOR: old_tokens, "ExponentialMovingAverage": fill}.get(
                slot.slot or "", 0.0
            )
            editable.values[slot.key] = moved_rows(held, rows, along, start)
    return count, (axis, offset)


def _require_built_shapes(editable: EditableWeights, keys: list[str], step: Remap) -> None:
    for key in keys:
        built, made = editable.checkpoint.tensors[key].shape, editable.values[key].shape
        if made != built:
            raise ExportError(
                f"With {step.new}, {editable.weights[key].label} has the shape {list(made)}, and "
                f"the model was built with {list(built)}. Build it with the new vocabulary, and "
                "`restore` the old weights in the step before."
            )


def _with_new_graph(
    editable: EditableWeights,
    change: Change,
    rows: dict[int, np.ndarray],
    offset: int,
    folder: Path,
    checker: RemapCheck | None,
) -> EditableWeights:
    """Tries the least change to the graph first, and then every constant that holds an old size."""
    sizes = {len(change.old), offset + len(change.old), *rows}
    beyond_tokens = range(offset + len(change.old), max(rows))
    problems = []
    for all_constants in (False, True) if change.growth and checker else (False,):
        editable.model = model = SavedModel(editable.path)
        if change.growth:
            resize.resize_variables(model, {k: editable.values[k].shape for k in editable.reshaped})
            defaults = resize.table_defaults(model, beyond_tokens)
            others = resize.constants_holding(model, sizes) if all_constants else []
            resize.shift([node for node in others if node not in defaults], sizes, change.growth)
            resize.shift(defaults, beyond_tokens, change.growth)
            resize.forget_sizes(model, sizes)
        editable.assets = find_copies(model, change.old).replace(change.new)
        written = editable.write(folder)
        if not checker:
            return written
        problems.append(checker.problem(folder, editable.signatures))
        if not problems[-1]:
            return _with_output_sizes(written, checker)
        shutil.rmtree(folder)
    raise Refused(f"After the remap, {problems[0]}. {_WITH_CODE}")


def _with_output_sizes(written: EditableWeights, checker: RemapCheck) -> EditableWeights:
    """Signatures state again each size that they stated before."""
    assert written.model
    old, new = SavedModel(checker.before).signatures, written.model.signatures
    for (signature, output), shape in checker.output_shapes.items():
        if output in old[signature].outputs:
            was, now = (side[signature].outputs[output].tensor_shape.dim for side in (old, new))
            for old_axis, axis, size in zip(was, now, shape, strict=False):
                if old_axis.size >= 0:
                    axis.size = size
    written.model.file.write_bytes(written.model.proto.SerializeToString())
    return written

"""Restoring, blending and averaging: three ways to take values from other checkpoints."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.hashing import file_digest
from export_pipeline.transforms.text import bulleted
from export_pipeline.transforms.weights.editable import EditableWeights
from export_pipeline.transforms.weights.matching import Rules, holds_scope, match, refuse_unmatched
from export_pipeline.transforms.weights.shards import match_shards
from export_pipeline.transforms.weights.values import Value, weighted_sum

Record = dict[str, Any]
"""What a step did, for the manifest."""


@dataclass(frozen=True)
class Target:
    """The model that a step changes."""

    editable: EditableWeights
    rules: Rules
    to_remap: Collection[str] = ()
    """Keys that may take another shape, since a later step remaps their vocabulary."""
    whole: EditableWeights | None = None
    """The object that the model was traced from. What only it has needs no place in the model."""


def restore(target: Target, other: EditableWeights) -> Record:
    """Takes the other's weights, and its counters and optimizer state where both have them."""
    values, record = _matched(_narrowed(target), other)
    _assign(target.editable, values)
    return record | {"inputs": [describe(other)]}


def blend(target: Target, other: EditableWeights, rate: float) -> Record:
    """Sets weights to (1 - rate) * current + rate * other. Integers change only at rate 1."""
    editable = target.editable
    values, record = _matched(replace(target, to_remap=()), other)
    changes = {}
    for key, value in values.items():
        weight, current = editable.weights[key], editable.values[key]
        if weight.role in ("slot", "optimizer") and key not in editable.needed:
            continue
        if rate == 1:
            changes[key] = value
        elif rate and value.is_fractional and weight.is_variable and weight.role != "counter":
            changes[key] = weighted_sum([(1 - rate, current), (rate, value)])
    _assign(editable, changes)
    return record | {"changed": len(changes), "inputs": [describe(other)]}


def average(target: Target, others: Sequence[EditableWeights]) -> Record:
    """Means of weights and slots. Counters, integers and tables take the last one's value."""
    editable, matched = target.editable, [_matched(_narrowed(target), other) for other in others]
    newest, record = matched[-1]
    changes = dict(newest)
    for key, value in newest.items():
        weight = editable.weights[key]
        terms = [values[key] for values, _ in matched if key in values]
        is_averaged = weight.role in ("weight", "slot") or key in editable.needed
        if len(terms) > 1 and is_averaged and value.is_fractional and weight.is_variable:
            if len(shapes := {term.shape for term in terms}) > 1:
                listed = " and ".join(str(list(shape)) for shape in sorted(shapes))
                raise ExportError(f"{weight.label} cannot be averaged: its shapes are {listed}.")
            changes[key] = weighted_sum([(1.0, term) for term in terms], len(terms))
    _assign(editable, changes)
    return record | {"inputs": [describe(other) for other in others]}


def mirror(whole: EditableWeights, traced: EditableWeights, keys: Collection[str]) -> None:
    """Gives these weights of a traced model to the object that it was traced from."""
    pairs = match(traced.weights, traced.needed, whole.weights, Rules()).pairs
    refuse_unmatched([traced.weights[key] for key in keys if key not in pairs], [], "The source")
    _assign(whole, {pairs[key]: traced.values[key] for key in keys})


def describe(editable: EditableWeights) -> Record:
    """The index holds a checksum of every tensor, so its hash stands for the whole."""
    return describe_file(Path(f"{editable.checkpoint.prefix}.index")) | {"path": str(editable.path)}


def describe_file(file: Path) -> Record:
    return {"path": str(file), "sha256": file_digest(file)}


def _narrowed(target: Target) -> Target:
    """In a bare checkpoint that has the scope too, the rest is not asked for."""
    rules, editable = target.rules, target.editable
    if rules.into or not rules.scope or editable.model or target.whole:
        return target
    has_it = holds_scope(editable.weights, rules.scope)
    return replace(target, rules=replace(rules, into=rules.scope)) if has_it else target


def _matched(target: Target, other: EditableWeights) -> tuple[dict[str, Value], Record]:
    """The other's value for each key of the target that it has one for."""
    editable, rules = target.editable, target.rules
    matching, stored = match_shards(editable, other, rules)
    unused = matching.unused
    if unused and target.whole and not matching.missing:
        unused = match(target.whole.weights, target.whole.needed, other.weights, rules).unused
    refuse_unmatched(matching.missing, unused, other.path)
    values = {key: stored.values[theirs] for key, theirs in matching.pairs.items()}
    misfits = [key for key, value in values.items() if not _fits(target, key, value)]
    if refused := [
        k for k in misfits if editable.weights[k].role == "weight" or k in editable.needed
    ]:
        lines = (
            f"{editable.weights[key].label} is {_described(editable.values[key])}, and "
            f"{stored.weights[matching.pairs[key]].label} is {_described(values[key])}"
            for key in refused
        )
        raise ExportError(
            f"Shapes or types differ between the model and {other.path}:{bulleted(lines)}\n"
            "List them under `ignore`. For another vocabulary, add a remap_vocabulary step next."
        )
    values = {key: value for key, value in values.items() if key not in misfits}
    if not any(editable.weights[key].role == "weight" for key in values):
        raise ExportError(f"Nothing is left to take from {other.path}. Check `scope` and `ignore`.")
    taken = {matching.pairs[key] for key in values}
    return values, {
        "changed": len(values),
        "ignored": [weight.label for weight in matching.ignored],
        "slots": sum(stored.weights[key].role == "slot" for key in taken),
        "slots_left_behind": sum(
            weight.role == "slot" and key not in taken and weight.owner in taken
            for key, weight in other.weights.items()
        ),
    }


def _fits(target: Target, key: str, value: Value) -> bool:
    weight, current = target.editable.weights[key], target.editable.values[key]
    any_shape = not weight.is_variable or key in target.to_remap or weight.owner in target.to_remap
    return _kind(value) == _kind(current) and (any_shape or value.shape == current.shape)


def _kind(value: Value) -> str:
    if value.dtype.is_floating:
        return "float"
    return "int" if value.dtype.is_integer else value.dtype.name


def _described(value: Value) -> str:
    return f"{value.dtype.name} {list(value.shape)}"


def _assign(editable: EditableWeights, values: dict[str, Value]) -> None:
    for key, value in values.items():
        editable.values[key] = value.cast(editable.values[key].dtype, editable.weights[key].label)

"""The document that `diff` prints."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from export_pipeline.inspection.architecture import architecture_changes
from export_pipeline.inspection.contents import Contents, Stored
from export_pipeline.inspection.graphs import graph_changes
from export_pipeline.inspection.opening import opened
from export_pipeline.inspection.pairing import pair_tensors
from export_pipeline.transforms.checkpoint.statistics import measure_change
from export_pipeline.transforms.hashing import file_digest
from export_pipeline.transforms.progress import Progress
from export_pipeline.transforms.savedmodel.interface import signature_changes

_TABLE_PARTS = ("-keys", "-values")
_UNMEASURED = {"changed_values": None, "max_change": None, "relative_change": None}


def diff_models(
    location_a: str,
    location_b: str,
    samples: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """What differs from A to B. What only one kind of file can hold is listed as `not_compared`."""
    with opened(location_a) as whole_a, opened(location_b) as whole_b:
        a, b = _comparable(whole_a), _comparable(whole_b)
        outputs = None
        if samples:  # Tracing a Keras file needs far more imports than reading one does.
            from export_pipeline.inspection.answers import compare_answers

            outputs = compare_answers(a, b, samples, label, encoding)
        pairs = pair_tensors(a, b)
        weights = list(_weight_changes(a, b, pairs))
        structure, not_compared = _structure_changes(a, b, pairs)
    rest_same = not any(structure.values()) and (not outputs or outputs["same"])
    return {
        "a": a.location,
        "b": b.location,
        "same": rest_same and not weights,
        "only_dead_weight": rest_same
        and bool(weights)
        and all(w["role"] != "weight" for w in weights),
        "breaking": any(change["breaking"] for change in structure["signatures"]),
        "changed": _paths(weights, "values", "shape", "dtype"),
        "added": _paths(weights, "added"),
        "removed": _paths(weights, "removed"),
        "compared": len(pairs),
        "weights": weights,
        **structure,
        "outputs": outputs,
        "not_compared": not_compared,
    }


def _comparable(contents: Contents) -> Contents:
    """Without missing assets, and without the save counter, which saving itself changes."""
    kept = [t for t in contents.tensors if t.path.rpartition("/")[2] != "save_counter"]
    assets = {name: file for name, file in contents.assets.items() if file.is_file()}
    return replace(contents, tensors=kept, assets=assets)


def _paths(weights: list[dict[str, Any]], *changes: str) -> list[str]:
    return [w["path"] for w in weights if w["change"] in changes and w["role"] != "optimizer"]


def _weight_changes(a: Contents, b: Contents, pairs: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    progress = Progress(
        "comparing weights", sum(t.stored_bytes for t in a.tensors if t.key in pairs)
    )
    unpaired = {tensor.key: tensor for tensor in b.tensors}
    for old in a.tensors:
        if old.key not in pairs:
            yield _entry("removed", old, None)
            continue
        new = unpaired.pop(pairs[old.key])
        if old.key.endswith(_TABLE_PARTS):
            old, new = _in_one_order(old, a, new, b)
        counted = replace(old, chunks=functools.partial(old.counted_chunks, progress))
        if entry := _compared(counted, new):
            yield entry
    yield from (_entry("added", None, new) for new in unpaired.values())


def _in_one_order(old: Stored, a: Contents, new: Stored, b: Contents) -> tuple[Stored, Stored]:
    """A mutable table is saved in an order that differs from one process to the next."""
    old_keys, new_keys = _keys_beside(old, a), _keys_beside(new, b)
    if old_keys and new_keys and old.shape == new.shape and _compared(old_keys, new_keys):
        return _sorted_by(old_keys, old), _sorted_by(new_keys, new)
    return old, new


def _keys_beside(part: Stored, contents: Contents) -> Stored | None:
    wanted = (part.key.rpartition("-")[0] + _TABLE_PARTS[0], part.shape[:1])
    return next((t for t in contents.tensors if (t.key, t.shape) == wanted and part.count), None)


def _sorted_by(keys: Stored, part: Stored) -> Stored:
    order = np.argsort(np.concatenate(list(keys.chunks())), kind="stable")
    rows = np.concatenate(list(part.chunks())).reshape(part.shape)[order]
    return replace(part, chunks=lambda: [rows.reshape(-1)])


def _compared(old: Stored, new: Stored) -> dict[str, Any] | None:
    if old.shape != new.shape:
        return _entry("shape", old, new)
    if (old.is_numeric and new.is_numeric) or old.dtype == new.dtype == "string":
        figures = measure_change(old.chunks(), new.chunks())
    elif old.dtype != new.dtype:
        return _entry("dtype", old, new)
    else:  # Of a variant we know only the bytes.
        same = old.stored_bytes == new.stored_bytes
        same = same and not measure_change(old.chunks(), new.chunks())["changed_values"]
        return None if same else _entry("values", old, new)
    if old.dtype != new.dtype:
        return _entry("dtype", old, new) | figures
    if figures["changed_values"]:
        return _entry("values", old, new) | figures
    return _entry("storage", old, new) | figures if old.stored_dtype != new.stored_dtype else None


def _entry(change: str, old: Stored | None, new: Stored | None) -> dict[str, Any]:
    known = old or new
    assert known
    return {
        "path": known.path,
        "name": known.name,
        "role": "weight" if new and new.role == "weight" else known.role,
        "change": change,
        "a": old and old.to_json(),
        "b": new and new.to_json(),
        **_UNMEASURED,
    }


def _structure_changes(
    a: Contents, b: Contents, pairs: Mapping[str, str]
) -> tuple[dict[str, list[Any]], list[str]]:
    """The changes in all but weights, and the parts that these two files cannot be compared in."""
    found: dict[str, list[Any]] = {}
    if (a.saved_model and b.saved_model) or (a.signatures and b.signatures):
        found["signatures"] = signature_changes(a.signatures, b.signatures)
    if a.keras_config and b.keras_config:
        found["graph"] = list(architecture_changes(a, b))
    elif a.program and b.program and bool(a.saved_model) == bool(b.saved_model):
        found["graph"] = list(graph_changes(a, b, pairs))
    if "graph" in found:
        found["assets"] = list(_asset_changes(a, b))
        counts = ((op, a.ops[op], b.ops[op]) for op in sorted(a.ops | b.ops))
        found["ops"] = [{"op": op, "a": old, "b": new} for op, old, new in counts if old != new]
    parts = ("signatures", "graph", "ops", "assets")
    missing = [part for part in parts if part not in found]
    return {part: found.get(part, []) for part in parts}, missing


def _asset_changes(a: Contents, b: Contents) -> Iterator[dict[str, Any]]:
    for name in sorted(a.assets | b.assets):
        old, new = a.assets.get(name), b.assets.get(name)
        if not (old and new and file_digest(old) == file_digest(new)):
            yield {
                "name": name,
                "change": "changed" if old and new else "added" if new else "removed",
                "a_bytes": old and old.stat().st_size,
                "b_bytes": new and new.stat().st_size,
            }

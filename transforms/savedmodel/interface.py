"""What clients rely on: the names, dtypes and shapes in each signature, and how they change."""

from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import tensorflow as tf

from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.shapes import shape_text
from export_pipeline.transforms.text import listing

_Change = tuple[str, bool]
"""What changed, and whether that can break a client of the old signature."""


class TensorInfo(TypedDict):
    """An input or output of a signature. What a file does not record is None."""

    dtype: str | None
    shape: list[int | None] | None


class Signature(TypedDict):
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    method: str


def interface_of(model: SavedModel) -> dict[str, Signature]:
    return interface_in(model.signatures)


def interface_in(signatures: Mapping[str, Any], *, dense: bool = False) -> dict[str, Signature]:
    """With `dense`, a sparse or ragged tensor stands as the parts that a loader exchanges."""

    def described(tensors: Mapping[str, Any]) -> dict[str, TensorInfo]:
        if dense:
            parts = endpoints(tensors).items()
            return {name: _info(part.dtype.name, part.shape) for name, part in parts}
        return {name: _declared(tensors[name]) for name in sorted(tensors)}

    return {
        name: Signature(
            inputs=described(signature.inputs),
            outputs=described(signature.outputs),
            method=signature.method_name.removeprefix("tensorflow/serving/"),
        )
        for name, signature in signatures.items()
    }


def signature_changes(
    old: Mapping[str, Signature], new: Mapping[str, Signature]
) -> list[dict[str, Any]]:
    """Each difference: its `signature`, the `change` in words, and whether it is `breaking`."""
    return [
        {"signature": name, "change": change, "breaking": breaking}
        for name in sorted({*old, *new})
        for change, breaking in _changes(old.get(name), new.get(name))
    ]


def client_changes(served: SavedModel, model: SavedModel) -> tuple[list[str], list[str]]:
    """What in `model` would break the clients of `served`, and what some of them may notice."""
    old, new = interface_of(served), interface_of(model)
    additions, cautions = [], []
    for name in sorted(old.keys() & new.keys()):
        before, after = old[name], new[name]
        for optional in model.signatures[name].defaults.keys() - before["inputs"].keys():
            after["inputs"].pop(optional, None)
        if added := [output for output in after["outputs"] if output not in before["outputs"]]:
            additions.append(f"Signature {name} now also gives {listing(added)}.")
        if added and len(before["outputs"]) == 1:
            cautions.append(f"{additions[-1]} REST gave its one output bare, and will give names.")
        after["outputs"] = {
            output: _as_served(tensor, before["outputs"][output])
            for output, tensor in after["outputs"].items()
            if output not in added
        }
    additions += [f"Signature {name} is new." for name in sorted(new.keys() - old.keys())]
    changes = (change for change in signature_changes(old, new) if change["breaking"])
    breaks = [f"Signature {change['signature']}: {change['change']}." for change in changes]
    return (breaks + additions, []) if breaks else ([], cautions)  # An addition may be a renaming.


def _as_served(output: TensorInfo, served: TensorInfo) -> TensorInfo:
    """An output's shape is only what was inferred, so one that leaves more open is the same."""
    is_same = tf.TensorShape(output["shape"]).is_compatible_with(served["shape"])
    return TensorInfo(dtype=output["dtype"], shape=served["shape"]) if is_same else output


def _declared(info: Any) -> TensorInfo:
    if info.HasField("composite_tensor"):
        parts = (str(_declared(part)["dtype"]) for part in info.composite_tensor.components)
        return _info(f"composite of {', '.join(parts)}", None)
    dtype = tf.as_dtype(info.dtype).base_dtype.name if info.dtype else None
    return _info(f"sparse {dtype}" if info.HasField("coo_sparse") else dtype, info.tensor_shape)


def _info(dtype: str | None, shape: Any) -> TensorInfo:
    shape = tf.TensorShape(shape)
    return TensorInfo(dtype=dtype, shape=None if shape.rank is None else shape.as_list())


def _changes(old: Signature | None, new: Signature | None) -> Iterator[_Change]:
    if old is None or new is None:
        yield ("added", False) if new else ("removed", True)
        return
    if old["method"] != new["method"]:
        # Predict works on any signature; Classify and Regress need their own.
        is_needed = old["method"] in ("classify", "regress")
        yield f"its method was {old['method']}, and is {new['method']}", is_needed
    yield from _tensor_changes("input", old["inputs"], new["inputs"])
    yield from _tensor_changes("output", old["outputs"], new["outputs"])


def _tensor_changes(
    side: str, old: Mapping[str, TensorInfo], new: Mapping[str, TensorInfo]
) -> Iterator[_Change]:
    for name in sorted({*old, *new}):
        if name not in new:
            yield f"{side} {name!r} was removed", True
        elif name not in old:
            # REST gives a lone output bare, and several by name.
            yield f"{side} {name!r} was added", side == "input" or len(old) == 1
        elif old[name] != new[name] and old[name]["dtype"] and new[name]["dtype"]:
            before, after = old[name], new[name]
            narrow, wide = (before, after) if side == "input" else (after, before)
            fits = before["dtype"] == after["dtype"] and _within(narrow["shape"], wide["shape"])
            yield f"{side} {name!r} was {_type(before)}, and is {_type(after)}", not fits


def _within(narrow: list[int | None] | None, wide: list[int | None] | None) -> bool:
    """Whether every tensor of the first shape is also of the second."""
    if wide is None or narrow is None:
        return wide is None
    sizes = zip(narrow, wide, strict=False)
    return len(narrow) == len(wide) and all(allowed in (None, size) for size, allowed in sizes)


def _type(tensor: TensorInfo) -> str:
    return f"{tensor['dtype']} {shape_text(tensor['shape'])}"

"""What differs between the signatures of two models, and whether clients would notice."""

from collections.abc import Iterator, Mapping
from typing import Any

from export_pipeline.inspection.contents import Signature, TensorInfo
from export_pipeline.report import figures

_Change = tuple[str, bool]
"""What changed, and whether that can break a client of A."""


def signature_changes(
    a: Mapping[str, Signature], b: Mapping[str, Signature]
) -> list[dict[str, Any]]:
    return [
        {"signature": name, "change": change, "breaking": breaking}
        for name in sorted({*a, *b})
        for change, breaking in _changes(a.get(name), b.get(name))
    ]


def _changes(old: Signature | None, new: Signature | None) -> Iterator[_Change]:
    if old is None or new is None:
        yield ("added", False) if new else ("removed", True)
        return
    if old["method"] != new["method"]:
        # Predict works on any signature; Classify and Regress need their own.
        yield f"its method was {old['method']}, and is {new['method']}", old["method"] != "predict"
    yield from _port_changes("input", old["inputs"], new["inputs"])
    yield from _port_changes("output", old["outputs"], new["outputs"])


def _port_changes(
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


def _type(port: TensorInfo) -> str:
    return f"{port['dtype']} {figures.shape(port['shape'])}"

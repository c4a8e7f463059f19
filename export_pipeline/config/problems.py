"""Turns pydantic's errors into sentences that give the line and the key."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from export_pipeline.config.fields import KeyProblem

_EXPECTED = {
    "string_type": "text",
    "dict_type": "a map of keys and values",
    "model_type": "a map of keys and values",
    "list_type": "a list",
    "float_type": "a number",
    "int_type": "a whole number",
    "bool_type": "true or false",
}
_UNREADABLE = {
    "float_parsing": "a number",
    "finite_number": "a finite number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "bool_parsing": "true or false",
}


@dataclass(frozen=True)
class Problem:
    """What is wrong, and the line where that is known."""

    line: int | None
    text: str

    def sentence(self, origin: str | None) -> str:
        place = ":".join(str(part) for part in (origin, self.line) if part) if origin else ""
        end = "" if self.text.endswith((".", "?")) else "."
        return f"{place}: {self.text}{end}" if place else self.text + end


def line_of(data: Any, key: Any) -> int | None:
    """The line of `key`, in any letter case, if `data` was read from a file."""
    return getattr(data, "lines", {}).get(_as_typed(data, key))


def problems_in(error: ValidationError, data: Any, line: int | None) -> list[Problem]:
    """One problem for each key of `data`, which starts at `line`, that `error` faults."""
    by_key: dict[Any, list[Any]] = {}
    for fault in error.errors(include_url=False):
        by_key.setdefault(fault["loc"][:1], []).append(fault)
    # A union fails once for each of its kinds. The kind that was meant got furthest.
    return [
        _problem(max(faults, key=lambda f: (len(f["loc"]), f["type"] not in _EXPECTED)), data, line)
        for faults in by_key.values()
    ]


def _as_typed(data: Any, key: Any) -> Any:
    if isinstance(data, Mapping) and key not in data:
        return next((typed for typed in data if str(typed).strip().lower() == key), None)
    if isinstance(data, list):
        return key if isinstance(key, int) and key < len(data) else None
    return key if isinstance(data, Mapping) else None


def _problem(fault: Any, data: Any, line: int | None) -> Problem:
    path = ""
    for part in fault["loc"]:
        if (key := _as_typed(data, part)) is not None:
            path += f"[{part}]" if isinstance(data, list) else f".{part}"
            line, data = line_of(data, key) or line, data[key]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        line = line_of(data, cause.key) or line
    text = str(cause) if cause else _describe(fault)
    return Problem(line, f"`{path.lstrip('.')}`: {text}" if path else text)


def _describe(fault: Any) -> str:
    kind, given = fault["type"], fault["input"]
    if kind == "missing":
        return f"the key `{fault['loc'][-1]}` is missing"
    if kind in ("too_short", "string_too_short"):
        return "it is empty. Fill it in, or leave it out"
    shown = "a map" if isinstance(given, Mapping) else repr(given)[:80]
    if expected := (_EXPECTED | _UNREADABLE).get(kind):
        braces = isinstance(given, Mapping) and "stem" in given
        return f"it must be {expected}, not {shown}" + braces * '. Put quotes around "{stem}"'
    return f"{fault['msg'].replace('Input should', 'it must')}, not {shown}"

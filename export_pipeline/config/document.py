"""YAML read into plain data that remembers its lines, within limits on size and depth.

A scalar stays the text that was typed, for the setting to interpret: `name: 1.10` and `label: no`
are words. Only free-form sections such as `args` take YAML's own numbers and booleans.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from export_pipeline.transforms.errors import UsageError

MAX_CHARACTERS = 8_000_000
MAX_VALUES = 1_000_000
MAX_DEPTH = 64

_TYPED_SECTIONS = ("args", "weights")
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*|0x[0-9a-fA-F]+|0o[0-7]+)")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")
_HINTS = {
    "cannot start any token": "Indent with spaces, not tabs, and quote text starting with @ or %",
    "nesting depth": f"It is nested deeper than the limit of {MAX_DEPTH} levels",
    "tab character": "Indent with spaces, not tabs",
    "mapping values are not allowed": "Check the indentation, and quote text that holds ': '",
    "escape": "Write paths with forward slashes, or between single quotes",
    "hexdecimal": "Write paths with forward slashes, or between single quotes",
    "expected alphabetic or numeric": "Quote text that starts with * or &",
}


class Map(dict[Any, Any]):
    """A mapping, with the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[Any, int] = {}


class Items(list[Any]):
    """A list, with the line of each item."""

    def __init__(self) -> None:
        self.lines: dict[Any, int] = {}


class _Bare(str):
    """A scalar without quotes, which may stand for a number or a boolean."""


def parse(text: str, origin: str, key: str = "") -> Any:
    """Reads a YAML or JSON document, or just the value of `key`. `origin` names it in errors."""
    try:
        events = yaml.parse(_mended(text), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return _resolved(_Reader(events, origin).document(), key)
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, error.problem or ""
        hint = next((hint for sign, hint in _HINTS.items() if sign in problem), None)
        since = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        place = f"{origin}:{mark.line + 1}" if mark else origin
        hint = hint or f"Check the indentation, quotes and brackets{since}"
        raise UsageError(f"{place}: this is not YAML: {problem}. {hint}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{origin} is not YAML: {str(error).splitlines()[0]}.") from error


def _mended(text: str) -> str:
    """Undoes what comes with text that was pasted from a web page or ended by an old editor."""
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:-])\xa0", lambda spaces: " " * len(spaces[0]), text)
    return re.sub(r"(?m)^\t[ \t]*$", "", text.rstrip("\x1a"))


def _resolved(value: Any, section: str) -> Any:
    """Interprets the scalars. `args` go to users' code, so they become plain dicts and lists."""
    with_types = section in _TYPED_SECTIONS
    if isinstance(value, Map):
        mapping = Map()
        for key, item in value.items():
            name = _scalar(key) if with_types and _INTEGER.fullmatch(key) else str(key)
            mapping[name] = _resolved(item, section if with_types else key.lower())
            mapping.lines[name] = value.lines[key]
        return dict(mapping) if section == "args" else mapping
    if isinstance(value, Items):
        items = Items()
        items.extend(_resolved(item, section) for item in value)
        items.lines = value.lines
        return list(items) if section == "args" else items
    if isinstance(value, _Bare):
        return None if value in _NULLS else _scalar(value) if with_types else str(value)
    return value


def _scalar(text: str) -> Any:
    if not isinstance(text, _Bare) or len(text) > 100:
        return str(text)
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if text.lower().lstrip("+-") in (".inf", ".nan"):
        return float(text.replace(".", ""))
    return _BOOLEANS.get(text.lower(), str(text))


class _Reader:
    """Builds values from the parser's events, and counts each alias at its full size."""

    def __init__(self, events: Iterable[Any], origin: str) -> None:
        self._events: Iterator[Any] = iter(events)
        self._origin = origin
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._values = self._characters = self._deepest = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if found and value:
                    raise self._error(event, "a second document starts here. Join the two")
                found = value or found
        return found

    def _error(self, event: Any, problem: str) -> UsageError:
        return UsageError(f"{self._origin}:{event.start_mark.line + 1}: {problem}.")

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        if self._values > MAX_VALUES or self._characters > 4 * MAX_CHARACTERS:
            raise self._error(
                event,
                f"with its aliases it expands past the limit of {MAX_VALUES:,} values or "
                f"{4 * MAX_CHARACTERS:,} characters. Use `defaults` and globs for what is shared",
            )

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"the alias *{event.anchor} has no finished anchor above")
            value, values, characters, height = self._anchors[event.anchor]
            self._count(event, values, characters, depth + height)
            return value
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            raise self._error(event, f"tags such as {event.tag} are not read. Write a plain value")
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = depth
        self._count(event, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.tag.endswith(":str") if event.tag else bool(event.style)
            value = event.value if quoted else _Bare(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._items(depth + 1)
        else:
            value = self._map(depth + 1)
        if event.anchor:
            size = self._values - values, self._characters - characters, self._deepest - depth
            self._anchors[event.anchor] = (value, *size)
        self._deepest = max(self._deepest, deepest)
        return value

    def _items(self, depth: int) -> Items:
        items = Items()
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.lines[len(items)] = event.start_mark.line + 1
            items.append(self._value(event, depth))
        return items

    def _map(self, depth: int) -> Map:
        mapping, merged = Map(), list[Any]()
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if not isinstance(key, str):
                raise self._error(event, "a key must be a word. Quote text that starts with {")
            if key in mapping:
                first = mapping.lines[key]
                raise self._error(event, f"the key {key!r} is repeated from line {first}. Keep one")
            if key == "<<":
                merged += value if isinstance(value, Items) else [value]
                if not all(isinstance(other, Map) for other in merged):
                    raise self._error(event, "<< takes a mapping, or a list of them")
            else:
                mapping[key], mapping.lines[key] = value, event.start_mark.line + 1
        for other in merged:
            for key in (key for key in other if key not in mapping):
                mapping[key], mapping.lines[key] = other[key], other.lines[key]
        return mapping

"""YAML read into plain data that remembers its lines, within limits on size and depth.

A scalar stays the text that was typed, for the setting to interpret: `name: 1.10` and `label: no`
are words. Only free-form sections such as `args` take YAML's own numbers and booleans.
"""

import collections
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.scanner import Scanner

from export_pipeline.transforms.errors import UsageError

MAX_CHARACTERS = 8_000_000
MAX_VALUES = 1_000_000
MAX_DEPTH = 64

_TYPED_SECTIONS = ("args", "weights", "metadata")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*|0x[0-9a-fA-F]+|0o[0-7]+)")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_HINTS = {
    "cannot start any token": "Indent with spaces, not tabs, and quote text starting with @ or %",
    "maximum depth": f"It is {_TOO_DEEP}",
    "undefined alias": "It has no finished anchor above",
    "mapping values are not allowed": "Check the indentation, and quote text that holds ': '",
    "escape": "Write paths with forward slashes, or between single quotes",
    "expected alphabetic or numeric": "Quote text that starts with * or &",
}
_SEPARATOR = re.compile(r""""(?:[^"\\]|\\.)*+"|'[^'\n]*'|#.*|(,|:\s|-\s)""")
_PASTED_SPACES = re.compile(r"(?m)^[ \xa0]+|(?<=[:-])\xa0|^\t[ \t]*$")
"""What comes with text from a web page, where YAML takes only plain spaces."""


class Map(dict[Any, Any]):
    """A mapping, with the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[Any, int] = {}


class Items(list[Any]):
    """A list, with the line of each item."""

    lines: dict[Any, int]


class _TabScanner(Scanner):
    """YAML allows a tab between the tokens of a line, and ruamel.yaml by itself does not."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.reader.peek() == "\t" and not self.allow_simple_key:
            self.reader.forward()
            super().scan_to_next_token()


def parse(text: str, origin: str, key: str = "") -> Any:
    """Reads a YAML or JSON document, or just the value of `key`. `origin` names it in errors."""
    # Parsing that many values would take minutes, and counting what separates them takes a second.
    marks = collections.Counter(mark[0] for mark in _SEPARATOR.findall(text) if mark)
    if max(marks.values(), default=0) > MAX_VALUES:
        raise UsageError(f"{origin} has more than the limit of {MAX_VALUES:,} values.")
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _TabScanner
    yaml.max_depth, yaml.composer.warn_double_anchors = MAX_DEPTH + 1, False
    text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text.rstrip("\x1a"))
    try:
        documents = [node for node in yaml.compose_all(text) if node.value != ""]
    except MarkedYAMLError as error:
        mark, problem = error.problem_mark, (error.problem or "").partition(" -- ")[0]
        hint = next((hint for sign, hint in _HINTS.items() if sign in problem), None)
        since = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        place = f"{origin}:{mark.line + 1}" if mark else origin
        hint = hint or f"Check the indentation, quotes and brackets{since}"
        raise UsageError(f"{place}: this is not YAML: {problem}. {hint}.") from error
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise UsageError(f"{origin} is not YAML: {str(error).splitlines()[0]}.") from error
    reader = _Reader(origin)
    if len(documents) > 1:
        raise reader.error(documents[1], "a second document starts here. Join the two")
    return reader.value(documents[0], key, ()) if documents else None


def _line(node: Node) -> int:
    return node.start_mark.line + 1


def _scalar(node: Any, typed: bool) -> Any:
    text = node.value
    if node.style or (node.ctag.handle and node.tag.endswith(":str")):
        # JSON escapes a character such as an emoji in two halves.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if node.tag.endswith(":null"):
        return None
    if not typed or len(text) > 100:
        return text
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if text.lower().lstrip("+-") in (".inf", ".nan"):
        return float(text.replace(".", ""))
    return _BOOLEANS.get(text.lower(), text)


class _Reader:
    """Builds values from nodes, and counts each alias at its full size."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._values = self._characters = 0
        self._anchored: dict[tuple[Node, str, int], tuple[Any, int, int]] = {}

    def error(self, node: Node, problem: str) -> UsageError:
        return UsageError(f"{self._origin}:{_line(node)}: {problem}.")

    def value(self, node: Any, section: str, parents: tuple[Node, ...]) -> Any:
        """An anchored node is built once for each place, so a heap of aliases is refused fast."""
        section = section if section in _TYPED_SECTIONS else ""
        place, values, characters = (node, section, len(parents)), self._values, self._characters
        if place in self._anchored:
            value, values, characters = self._anchored[place]
            self._count(node, values, characters)
            return value
        value = self._built(node, section, parents)
        if node.anchor:
            self._anchored[place] = (value, self._values - values, self._characters - characters)
        return value

    def _built(self, node: Any, section: str, parents: tuple[Node, ...]) -> Any:
        """`args` go to users' code, so they become plain dicts and lists."""
        self._check(node, parents)
        if isinstance(node, ScalarNode):
            value = _scalar(node, section in _TYPED_SECTIONS)
            # A commit such as 12e4567 is no number, and a release 1.10 is not 1.1.
            is_respelled = section == "metadata" and str(value).lower() != node.value
            return _scalar(node, False) if is_respelled else value
        if isinstance(node, MappingNode):
            mapping = self._map(node, section, (*parents, node))
            return dict(mapping) if section == "args" else mapping
        items = Items(self.value(item, section, (*parents, node)) for item in node.value)
        items.lines = dict(enumerate(map(_line, node.value)))
        return list(items) if section == "args" else items

    def _check(self, node: Any, parents: tuple[Node, ...]) -> None:
        self._count(node, 1, len(node.value))
        if node.ctag.handle and not _STANDARD_TAG.fullmatch(node.tag):
            raise self.error(node, f"tags such as {node.tag} are not read. Write a plain value")
        if node.anchor and node in parents:
            raise self.error(node, f"the alias *{node.anchor} has no finished anchor above")
        if len(parents) > MAX_DEPTH:
            raise self.error(node, f"it is {_TOO_DEEP}")

    def _count(self, node: Node, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > 4 * MAX_CHARACTERS:
            raise self.error(
                node,
                f"with its aliases it expands past the limit of {MAX_VALUES:,} values or "
                f"{4 * MAX_CHARACTERS:,} characters. Use `defaults` and globs for what is shared",
            )

    def _map(self, node: MappingNode, section: str, parents: tuple[Node, ...]) -> Map:
        mapping, merged, typed = Map(), list[Any](), section in _TYPED_SECTIONS
        for key, item in node.value:
            self._check(key, parents)
            if not isinstance(key, ScalarNode):
                raise self.error(key, "a key must be a word. Quote text that starts with {")
            name = (
                _scalar(key, typed and section != "metadata")
                if _INTEGER.fullmatch(key.value)
                else key.value
            )
            if name in mapping:
                first = mapping.lines[name]
                raise self.error(key, f"the key {name!r} is repeated from line {first}. Keep one")
            if name == "<<":
                value = self.value(item, section, parents)
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, dict) for other in merged):
                    raise self.error(key, "<< takes a mapping, or a list of them")
            else:
                mapping[name] = self.value(item, section if typed else name.lower(), parents)
                mapping.lines[name] = _line(key)
        for other in merged:
            for name in (name for name in other if name not in mapping):
                mapping[name] = other[name]
                mapping.lines[name] = getattr(other, "lines", {}).get(name, _line(node))
        return mapping

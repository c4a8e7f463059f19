"""What a manifest or a report may not show: sample values, values of `args`, and folders.

Stages note and word things freely, for the terminal. All of it passes through a `Redaction` on its
way into a file that goes to other people.
"""

import functools
import os
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

WITHHELD = "[withheld]"

_SHOWN_KEYS = ("slices", "metadata", "tensors", "ops", "curl")
"""What the user has asked to be shown, and what comes from the graph alone."""
_PATH_KEYS = ("modules", "assets", "inputs", "path", "from", "with", "old", "new", "data", "a", "b")
_NAME_KEYS = ("signature", "output", "path", "name", "metric", "column", "value")
_QUOTED = re.compile(r"""(?<!\w)b?(?:'((?:[^'\\\n]|\\.)*)'|"((?:[^"\\\n]|\\.)*)")(?!\w)""")
_UNEXPECTED = re.compile(r"(?<=Unexpected )(\w+): .*", re.S)
_PART = r"""[^\s/'"`<>()]+"""
_SHORTEST_SECRET = 4
_MOST_CLASSES = 100_000

NOTING_QUOTES = f"{__name__}:call_noting_quotes"

_listeners: dict[object, dict[str, None]] = {}


def may_quote_rows(text: str) -> str:
    """Marks a part of a message that could hold values of a row, such as TensorFlow's own words."""
    for quotes in list(_listeners.values()):
        quotes[text] = None
    return text


def call_noting_quotes(function: str, *arguments: Any) -> tuple[Any, list[str]]:
    """Calls `module:function`. Also gives what `may_quote_rows` marked: on an error as `quotes`."""
    quotes = _listeners[call := object()] = {}
    try:
        return pkgutil.resolve_name(function)(*arguments), list(quotes)
    except Exception as error:
        vars(error)["quotes"] = list(quotes)
        raise
    finally:
        del _listeners[call]


def texts_in(value: Any) -> Iterator[str]:
    """How the plain values inside `value` would be spelt in a message."""
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
        yield repr(str(value))[1:-1]


def last_name(location: str) -> str:
    """What stands for a location. A version's number says little without its folder's name."""
    path = PurePosixPath(location)
    return f"{path.parent.name}/{path.name}" if path.name.isdigit() else path.name


@dataclass(frozen=True)
class Redaction:
    """Takes the folders off every path in a document, and what is private out of its sentences."""

    secrets: Sequence[str] = ()
    locations: Sequence[str] = ()
    """Those in use. Other paths are found by their look, which fails where a name has a space."""
    has_rows: bool = False
    """Whether samples or data were read, so that anything in quotation marks may be a cell."""

    def __call__(self, document: Any) -> Any:
        names = set(_names_in(document))

        def unquoted(match: re.Match[str]) -> str:
            return match[0] if (match[1] or match[2]) in names else WITHHELD

        def sentence(text: str) -> str:
            text = self._private.sub(WITHHELD, text)
            if self.has_rows:
                text = _UNEXPECTED.sub(rf"\1: {WITHHELD}", _QUOTED.sub(unquoted, text))
            return self._folders.sub("", text)

        def visit(value: Any, key: object = None) -> Any:
            match value:
                case _ if key in _SHOWN_KEYS:
                    return value
                case str() if key == "answer":  # To a made-up request, so it quotes no row.
                    return self._folders.sub("", self._private.sub(WITHHELD, value))
                case str() if self._is_path(value) and (key in _PATH_KEYS or " " not in value):
                    return self.name_of(value)
                case str() if " " in value or key in ("error", "warnings"):
                    return sentence(value)
                case list() if key == "classes" and not all(map(_is_class_number, value)):
                    return list(range(len(value)))
                case Mapping():
                    return {visit(name): visit(item, name) for name, item in value.items()}
                case list() | tuple():
                    return [visit(item, key) for item in value]
            return value

        return visit(document)

    def with_quotes(self, quotes: Iterable[str]) -> "Redaction":
        """Also withholds what `may_quote_rows` has marked, if there were rows to quote."""
        return replace(self, secrets=[*self.secrets, *quotes]) if self.has_rows else self

    def name_of(self, location: str) -> str:
        return self._private.sub(WITHHELD, last_name(location))

    def _is_path(self, text: str) -> bool:
        """A tensor's name can start with a slash too."""
        if not text.startswith("/"):
            return bool(re.match(r"\w+://", text))
        top = f"/{text.split('/')[1]}/"
        return any(at.startswith(top) for at in self.locations) or os.path.isdir(top)  # noqa: PTH112

    @functools.cached_property
    def _private(self) -> re.Pattern[str]:
        secrets = [
            # A short one may well be a part of some word of ours.
            re.escape(text) if len(text) >= 8 else rf"(?<!\w){re.escape(text)}(?!\w)"
            for text in sorted(self.secrets, key=len, reverse=True)
            if len(text) >= _SHORTEST_SECRET
        ]
        return re.compile("|".join(secrets) or "(?!)")

    @functools.cached_property
    def _folders(self) -> re.Pattern[str]:
        """Matches an absolute path or a URL up to its last name. A device is neither."""
        known = {
            str(folder)
            for location in self.locations
            for folder in PurePosixPath(location).parents
            if location.startswith("/") and folder.name
        }
        starts = [*map(re.escape, sorted(known, key=len, reverse=True)), rf"\w+:///?{_PART}"]
        starts.append(rf"/(?!\w+:|\.ATTRIBUTES){_PART}")
        return re.compile(rf"(?<![\w./\])*-])(?:{'|'.join(starts)})(?:/+{_PART})*/+(?={_PART})")


def _is_class_number(label: Any) -> bool:
    """Any other label is a name or an id from the samples."""
    return isinstance(label, int) and label < _MOST_CLASSES


def _names_in(value: Any, key: object = None) -> Iterator[str]:
    """Those of the model's parts, which a sentence may quote."""
    if isinstance(value, str) and key in _NAME_KEYS:
        yield value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _names_in(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names_in(item, key)

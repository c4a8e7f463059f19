"""Edits the text of a `models.config` in place, since a parsed config has no comments."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format

_TOKEN = re.compile(r"""#[^\n]*|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.+-]+|\S""")

Edit = tuple[int, int, str]
"""A start, an end, and the text to put between them."""


@dataclass
class _Field:
    """Where a field lies in the text, and where the inside of its brackets does."""

    name: str
    start: int
    end: int
    body_start: int = 0
    body_end: int = 0


def rewritten(text: str, config: Any, output: str) -> str:
    """`text`, changed to say what `config` does.

    An entry that is gone becomes a comment, and so does an old base path outside `output`.
    """
    with contextlib.suppress(text_format.ParseError):
        result = text
        for start, end, new in sorted(_edits(text, config, output), reverse=True):
            result = result[:start] + new + result[end:]
        if text_format.Parse(result, type(config)()) == config:
            return result
    # Entries in a `[…]` list cannot be edited one by one.
    return f"{_commented(text)}\n{text_format.MessageToString(config, as_utf8=True)}"


def _edits(text: str, config: Any, output: str) -> Iterator[Edit]:
    old = text_format.Parse(text, type(config)()).model_config_list.config
    new = {entry.name: entry for entry in config.model_config_list.config}
    top = _fields(text, 0, len(text))
    fields = _fields(text, top[0].body_start, top[0].body_end) if top else []
    for field, entry in zip(fields, old, strict=False):
        if entry.name in new:
            yield from _entry_edits(text, field, new.pop(entry.name), output)
        else:
            yield field.start, field.end, _commented(text[field.start : field.end]) + "\n"
    added = "".join(
        "  config {\n" + "".join(f"    {line}\n" for line in _lines(entry).values()) + "  }\n"
        for entry in new.values()
    )
    if top:
        yield _insertion(text, top[0].body_end, added)
    else:
        yield _insertion(text, len(text), f"model_config_list {{\n{added}}}\n")


def _entry_edits(text: str, whole: _Field, entry: Any, output: str) -> Iterator[Edit]:
    lines = _lines(entry)
    for field in _fields(text, whole.body_start, whole.body_end):
        written = text[field.start : field.end]
        part = text_format.Parse(written, type(entry)())
        before = _lines(part)
        after = {key: lines.pop(key) for key in before if key in lines}
        if after != before:
            comments = [token for token in _TOKEN.findall(written) if token.startswith("#")]
            if part.base_path and not part.base_path.startswith(f"{output}/"):
                comments = [_commented(written)]
            yield field.start, field.end, "\n    ".join([*comments, " ".join(after.values())])
    yield _insertion(text, whole.body_end, "".join(f"    {line}\n" for line in lines.values()))


def _lines(entry: Any) -> dict[str, str]:
    """An entry's fields as text, by name. Each label is a field of its own."""
    parts: dict[str, dict[str, Any]] = {}
    for field, value in entry.ListFields():
        if field.name == "version_labels":
            parts |= {f"label {key}": {field.name: {key: value[key]}} for key in sorted(value)}
        else:
            parts[field.name] = {field.name: value}
    return {
        key: text_format.MessageToString(type(entry)(**part), as_utf8=True, as_one_line=True)
        for key, part in parts.items()
    }


def _fields(text: str, start: int, end: int) -> list[_Field]:
    """The outermost fields in a stretch of valid text."""
    fields: list[_Field] = []
    depth, has_value = 0, True
    for token in _TOKEN.finditer(text, start, end):
        word = token[0]
        if depth == 0 and has_value and word[0].isalpha():
            fields.append(_Field(word, token.start(), token.end()))
            has_value = False
        elif fields and not word.startswith("#"):
            field = fields[-1]
            field.end, has_value = token.end(), has_value or word != ":"
            if word in "{<[":
                field.body_start, depth = field.body_start or token.end(), depth + 1
            elif word in "}>]":
                field.body_end, depth = token.start(), depth - 1
    return fields


def _insertion(text: str, place: int, lines: str) -> Edit:
    """Puts whole lines ahead of a closing bracket, or at the end."""
    line_start = text.rfind("\n", 0, place) + 1
    if lines and text[line_start:place].strip():
        return place, place, f"\n{lines}"
    return line_start, line_start, lines


def _commented(text: str) -> str:
    return "# " + text.replace("\n", "\n# ")

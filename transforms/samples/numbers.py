"""Numbers as they are written in text, with decimal commas and grouped thousands."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from export_pipeline.transforms.samples.specs import BadValue

_MISSING_NUMBER = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"])

_WHOLE = re.compile(r"[-+]?\d{1,40}", re.ASCII)
_POINT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.ASCII | re.I)
_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?", re.ASCII | re.I)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<gap>[.,'’ \xa0\u202f])\d{3}((?P=gap)\d{3}){0,9}"
    r"((?!(?P=gap))[.,]\d+)?",
    re.ASCII,
)


def is_missing_number(text: str) -> bool:
    return text.strip().lower() in _MISSING_NUMBER


def looks_numeric(text: str) -> bool:
    text = text.strip().replace("−", "-")
    return any(form.fullmatch(text) for form in (_POINT, _COMMA, _GROUPED))


@dataclass(frozen=True)
class Notation:
    """What a column means by `1.234` and by `1,234`: decimals, thousands, or None if unclear."""

    point: str | None = "decimals"
    comma: str | None = None
    only_numbers: bool = False
    """Whether it holds numbers and no text, so that a word such as NA stands for a gap."""

    def number(self, text: str) -> int | float | None:
        """The number that `text` spells, or None if it is no number."""
        if _WHOLE.fullmatch(text):
            return int(text)
        if self.point == "decimals" and _POINT.fullmatch(text):
            return float(text)
        if "−" in text:
            return self.number(text.replace("−", "-"))
        if _EITHER.fullmatch(text):
            return self._either(text)
        if _POINT.fullmatch(text) or _COMMA.fullmatch(text):
            return float(text.replace(",", "."))
        if grouped := _GROUPED.fullmatch(text):
            digits = text.replace(grouped["gap"], "").replace(",", ".")
            return float(digits) if "." in digits else int(digits)
        return None

    def _either(self, text: str) -> int | float:
        decimals, thousands = text.replace(",", "."), text.replace(text[-4], "")
        meaning = self.point if text[-4] == "." else self.comma
        if meaning is None:
            raise BadValue(
                f"{text!r} is ambiguous: its {text[-4]!r} could mark decimals or thousands "
                f"({thousands}). Save the file with one decimal mark and no thousands separators"
            )
        return float(decimals) if meaning == "decimals" else int(thousands)


def notations(columns: Mapping[str, Sequence[str]], delimiter: str) -> dict[str, Notation]:
    """Judges each column by those of its own numbers that can be read in only one way.

    Without any, the mark that is usual with the delimiter has decimals. Other columns can put
    that in doubt, but never settle it: a day written 24.12 says nothing about a weight.
    """
    marks = {name: _marks(cells) for name, cells in columns.items()}
    usual = "," if delimiter == ";" else "."
    contested = any(decimal - {usual} for decimal, _ in marks.values())
    found = {}
    for name, (decimal, grouping) in marks.items():
        meanings: dict[str, str] = {}
        if len(decimal) == 1:
            meanings = dict.fromkeys(grouping | {","}, "thousands")
            meanings |= dict.fromkeys(decimal, "decimals")
        elif not decimal and not contested:
            meanings = {usual: "decimals"}
        numeric = {looks_numeric(cell) for cell in columns[name] if not is_missing_number(cell)}
        found[name] = Notation(meanings.get("."), meanings.get(","), numeric == {True})
    return found


def _marks(cells: Sequence[str]) -> tuple[set[str], set[str]]:
    """The decimal marks that these cells show or imply, and the marks that group their digits."""
    decimal, grouping = set[str](), set[str]()
    for cell in map(str.strip, cells):
        if _EITHER.fullmatch(cell):
            continue
        if grouped := _GROUPED.fullmatch(cell):
            grouping.add(gap := grouped["gap"])
            decimal |= set(".,") - {gap} if gap in ".," else set(".,") & set(cell)
        elif looks_numeric(cell):
            decimal |= set(".,") & set(cell)
    return decimal, grouping

"""Numbers as they are written in text, with decimal commas and grouped thousands."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from export_pipeline.transforms.samples.specs import BadValue

MISSING_TEXT = frozenset(["", "NA", "N/A", "#N/A"])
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
    return text.lower() in _MISSING_NUMBER


def looks_numeric(text: str) -> bool:
    text = text.replace("−", "-")
    return any(form.fullmatch(text) for form in (_POINT, _COMMA, _GROUPED))


@dataclass(frozen=True)
class Notation:
    """What a file means by `1.234` and by `1,234`: decimals, thousands, or None if unclear."""

    point: str | None = "decimals"
    comma: str | None = None

    @classmethod
    def seen_in(cls, cells: Iterable[str], delimiter: str) -> Self:
        """Goes by those numbers among `cells` that can be read in only one way."""
        decimal, grouping = set(), set()
        for cell in cells:
            if _EITHER.fullmatch(cell):
                continue
            if grouped := _GROUPED.fullmatch(cell):
                grouping.add(grouped["gap"])
                decimal.update(set(cell) & set(".,") - {grouped["gap"]})
            elif looks_numeric(cell):
                decimal.update(set(cell) & set(".,"))
        if decimal == {","} or (not decimal and "." in grouping):
            return cls("thousands" if "." in grouping else None, "decimals")
        if len(decimal) > 1:
            return cls(None, None)
        if delimiter == ";" and not decimal and "," not in grouping:
            return cls(None, "decimals")
        thousands = "," not in decimal and ("," in grouping or (decimal and delimiter != ";"))
        return cls("decimals", "thousands" if thousands else None)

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

"""Wording for messages: names, figures, and the name that a slip was meant to be."""

import difflib
from collections.abc import Iterable
from decimal import Context, Decimal

SHOWN = 12
"""How many items a message lists."""


def listing(names: Iterable[object], most: int = SHOWN) -> str:
    """`'a', 'b' and 'c'`, cut short where there are many."""
    shown = [repr(name) for name in names]
    if len(shown) > most:
        shown[most:] = [f"{len(shown) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]])) or "none"


def bulleted(lines: Iterable[str]) -> str:
    """One indented line each, and a count of those that do not fit."""
    lines = list(lines)
    more = [f"and {len(lines) - SHOWN:,} more"] if len(lines) > SHOWN else []
    return "".join(f"\n  {line}" for line in lines[:SHOWN] + more)


def output_name(signature: str, output: str) -> str:
    return f"Output {output!r} of {signature}" if signature else f"Output {output!r}"


def rounded(value: float, direction: str, digits: int) -> str:
    """`value` to a few digits, rounded so that it passes when pasted into a config."""
    return f"{float(Context(digits, direction).create_decimal(Decimal(repr(value)))):g}"


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` was probably meant to be, in any letter case."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower()[:200], by_lower, 1, cutoff)
    return by_lower[close[0]] if close else None


def suggestion(word: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that names the closest choice; failing that `otherwise`, or all the choices."""
    choices = list(choices)
    if close := closest(word, choices):
        return f"Did you mean {close!r}?"
    return f"The choices are {listing(choices, most=30)}." if otherwise is None else otherwise

"""How errors list weights."""

from collections.abc import Iterable

SHOWN = 12


def bulleted(lines: Iterable[str]) -> str:
    """One indented line each, and a count of those that do not fit."""
    lines = list(lines)
    more = [f"and {len(lines) - SHOWN:,} more"] if len(lines) > SHOWN else []
    return "".join(f"\n  {line}" for line in lines[:SHOWN] + more)

"""How users point at weights and ops: under `keep_float32`, `ignore` and the like."""

import fnmatch
import re
from collections.abc import Iterable


class Patterns:
    """A pattern is a glob that covers a name, or a run of its parts between `/` and `.`."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns = {pattern: _compile(pattern) for pattern in patterns}
        self._used: set[str] = set()

    def match(self, *names: str) -> str | None:
        """The first pattern that matches one of these names."""
        found = [p for p, regex in self._patterns.items() if any(map(regex.search, names))]
        self._used.update(found)
        return next(iter(found), None)

    def unused(self) -> list[str]:
        return [pattern for pattern in self._patterns if pattern not in self._used]


def names_any(pattern: str, names: Iterable[str]) -> bool:
    """Whether the pattern matches one of a weight's names: `head` finds `model/head/kernel`.

    Keras 3's private attributes also answer to their public names.
    """
    spellings = (text for name in names for text in (name, f"/{name}".replace("/_", "/")))
    return Patterns([pattern.removesuffix(":0")]).match(*spellings) is not None


def _compile(pattern: str) -> re.Pattern[str]:
    glob = re.sub(r"\\[Zz]$", "", fnmatch.translate(pattern.strip("/")))
    return re.compile(rf"(^|[/.]){glob}($|[/.:])")

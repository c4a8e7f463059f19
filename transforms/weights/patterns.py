"""How users point at weights."""

import fnmatch
from collections.abc import Iterable


def names_any(pattern: str, names: Iterable[str]) -> bool:
    """Whether `pattern` covers whole parts of a name: `head` finds `model/head/kernel`.

    `*` and `?` are wildcards. Keras 3's private attributes also answer to their public names.
    """
    pattern = pattern.strip("/").removesuffix(":0").replace("[", "[[]")
    return any(
        fnmatch.fnmatchcase(spelling, f"*/{pattern}/*")
        for name in names
        for spelling in (f"/{name}/", f"/{name}/".replace("/_", "/"))
    )

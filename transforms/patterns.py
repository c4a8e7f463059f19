"""How users point at weights."""

from collections.abc import Iterable

from export_pipeline.transforms.precision.patterns import Keep


def names_any(pattern: str, names: Iterable[str]) -> bool:
    """Reads `pattern` as `keep_float32` does: `head` finds `model/head/kernel`.

    Keras 3's private attributes also answer to their public names.
    """
    spellings = (text for name in names for text in (name, f"/{name}".replace("/_", "/")))
    return Keep([pattern.removesuffix(":0")]).match(*spellings) is not None

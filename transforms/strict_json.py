"""JSON that strict parsers accept. They refuse Python's spelling of NaN and infinity."""

import json
import math
from typing import Any


def dumps(document: Any, *, non_finite_as_text: bool = False, indent: int | None = None) -> str:
    """NaN and infinity become null or, where they must be read back, "nan", "inf" and "-inf"."""

    def plain(value: Any) -> Any:
        match value:
            case float() if not math.isfinite(value):
                return str(value) if non_finite_as_text else None
            case dict():
                return {str(key): plain(item) for key, item in value.items()}
            case list() | tuple():
                return [plain(item) for item in value]
        value = value.numpy() if hasattr(value, "numpy") else value  # A tensor or a variable.
        return plain(value.tolist()) if hasattr(value, "tolist") else value

    separators = None if indent else (",", ":")
    return json.dumps(plain(document), indent=indent, separators=separators, default=str)

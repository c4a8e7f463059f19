"""Values of rows as JSON and as text, in the forms that the readers take back."""

import base64
import datetime
import json
import math
from typing import Any

import numpy as np


def as_json(value: Any) -> str:
    """JSON has no NaN or infinity, so those are null. Bytes that are not UTF-8 are in base64."""
    return json.dumps(plain(value), allow_nan=False)


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return simple if isinstance(simple := plain(value), str) else json.dumps(simple)


def plain(value: Any) -> Any:
    """In the types that JSON has."""
    match value:
        case np.ndarray() if value.dtype.kind in "iub":
            return value.tolist()
        case np.ndarray() if value.dtype.kind == "f":
            # By way of text, 0.1 is written as 0.1 and not as 0.10000000149011612.
            numbers = value.astype(str).astype(np.float64).astype(object)
            numbers[~np.isfinite(value)] = None
            return numbers.tolist()
        case np.floating():
            return plain(float(str(value)))
        case np.ndarray() | np.generic():
            return plain(value.tolist())
        case float() if not math.isfinite(value):
            return None
        case str() | int() | float() | None:
            return value
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"b64": base64.b64encode(value).decode()}
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)

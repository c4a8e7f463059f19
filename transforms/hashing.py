"""Hashes of plain data and of files.

Rollback holds are matched by these, so what a function here returns must never change.
"""

import hashlib
import json
import os
import pickle
from pathlib import Path
from typing import Any


def digest(value: Any) -> str:
    """A hash of plain data, in which order counts, and 1, 1.0, True and "1" all differ."""
    return text_digest(repr(_canonical(value)))


def json_digest(value: Any) -> str:
    """A hash of JSON data, in which the order of keys does not count."""
    return text_digest(json.dumps(value, sort_keys=True))


def text_digest(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return hashlib.sha256(data).hexdigest()


def file_digest(file: str | os.PathLike[str]) -> str:
    """A local file's SHA-256. `storage.checksum` gives the same for any location."""
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _canonical(value: Any) -> Any:
    match value:
        case str():
            return str(value)
        case None | bool() | int() | float() | bytes():
            return value
        case dict():
            return {"map": [[_canonical(key), _canonical(item)] for key, item in value.items()]}
        case list() | tuple():
            return [_canonical(item) for item in value]
    return pickle.dumps(value)  # A repr can leave things out, as a large array's does.

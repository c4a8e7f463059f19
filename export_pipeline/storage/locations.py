"""A location is a local path or a bucket's URL, held as text."""

import os
import re
from pathlib import Path

AnyLocation = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/]*)/?(.*)", re.DOTALL)
_VERSION_NAME = re.compile(r"\+?[0-9]+")
_NOT_LITERAL = re.compile(r"\[.*\]|\\", re.DOTALL)
HIGHEST_VERSION = 2**63 - 1


def is_remote(location: AnyLocation) -> bool:
    return _URL.fullmatch(os.fspath(location)) is not None


def split_url(location: str) -> tuple[str, str, str]:
    """Returns the scheme, the bucket and the key. `?`, `#` and `%` are ordinary characters."""
    match = _URL.fullmatch(location)
    if not match:
        raise ValueError(f"{location} is not a URL")
    return match[1].lower(), match[2], match[3]


def join(location: AnyLocation, *names: str) -> str:
    return "/".join([os.fspath(location).rstrip("/"), *names]) if names else os.fspath(location)


def absolute(location: AnyLocation) -> str:
    """Returns a location that means the same from any working directory, with no final slash."""
    if is_remote(location):
        return os.fspath(location).rstrip("/")
    path = Path(location).expanduser().absolute()
    return str(path.resolve() if ".." in path.parts else path)


def loads_from(location: str) -> bool:
    """Whether TensorFlow, which takes a checkpoint's path for a glob, finds files in this place.

    `*`, `?` and a lone bracket match themselves.
    """
    return not _NOT_LITERAL.search(location)


def version_number(name: str) -> int | None:
    """The version that TensorFlow Serving takes a folder's name for: `007` is 7."""
    if _VERSION_NAME.fullmatch(name) and int(name) <= HIGHEST_VERSION:
        return int(name)
    return None

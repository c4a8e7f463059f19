"""The JSON that the store keeps. Later releases must read it, so it says which format it is in.

Adding a field needs no new format: readers skip what they do not know.
"""

import dataclasses
import json
import math
from datetime import UTC, datetime
from typing import Any, Self

from export_pipeline.transforms.errors import ExportError

FORMAT_VERSION = 1


class Damaged(ExportError):
    """A manifest or a record cannot be understood."""


class TooNew(ExportError):
    """A manifest or a record was written in a later format."""


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, and strict parsers refuse Python's spelling of them."""
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def _laid_out(value: Any, depth: int = 0) -> str:
    """JSON with a line for each setting, file and tensor: small, and still good to grep."""
    if isinstance(value, dict) and value and depth < 2:
        lines = [f"{json.dumps(key)}: {_laid_out(item, depth + 1)}" for key, item in value.items()]
        opening, closing = "{}"
    elif isinstance(value, list) and value and depth < 3 and isinstance(value[0], dict):
        lines = [_laid_out(item, depth + 1) for item in value]
        opening, closing = "[]"
    else:
        return json.dumps(value, separators=(",", ":"), default=str)
    body = ",\n".join(" " * (depth + 1) + line for line in lines)
    return f"{opening}\n{body}\n{' ' * depth}{closing}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Document:
    format_version: int = FORMAT_VERSION
    created: str = dataclasses.field(default_factory=timestamp)

    def to_bytes(self) -> bytes:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return f"{_laid_out(_plain(fields))}\n".encode()

    @classmethod
    def from_bytes(cls, data: bytes, location: str) -> Self:
        try:
            found = json.loads(data)
            too_new = found["format_version"] > FORMAT_VERSION
            if not too_new:
                names = {field.name for field in dataclasses.fields(cls)}
                return cls(**{name: found[name] for name in names & found.keys()})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise Damaged(f"{location} is damaged ({type(error).__name__}: {error})") from error
        raise TooNew(
            f"{location} has format version {found['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade export-pipeline."
        )

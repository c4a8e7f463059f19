"""The JSON that the store keeps. Later releases must read it, so it says which format it is in.

Adding a field needs no new format: readers skip what they do not know.
"""

import dataclasses
import json
from datetime import UTC, datetime
from typing import Self

from export_pipeline.transforms import strict_json
from export_pipeline.transforms.errors import ExportError

FORMAT_VERSION = 1


class Damaged(ExportError):
    """A manifest or a record cannot be understood."""


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Document:
    format_version: int = FORMAT_VERSION
    created: str = dataclasses.field(default_factory=timestamp)

    def to_bytes(self) -> bytes:
        return f"{strict_json.dumps(vars(self), non_finite_as_text=True)}\n".encode()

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
        raise ExportError(
            f"{location} has format version {found['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade export-pipeline."
        )

"""What a caller and its child say to each other."""

from dataclasses import dataclass
from typing import Any

from export_pipeline.transforms.errors import ExportError


@dataclass(frozen=True)
class Request:
    """A call, and the surroundings that it would have had in the caller's process."""

    function: str
    pickled_arguments: bytes
    """Unpickled only once `import_path` is in place."""
    environment: dict[str, str]
    directory: str
    import_path: list[str]


@dataclass(frozen=True)
class Advanced:
    label: str
    done: int
    total: int


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class Raised:
    error: ExportError

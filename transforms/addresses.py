"""Where a running server has a model. Importing this does not import TensorFlow."""

import re
import urllib.parse
from dataclasses import dataclass
from typing import Self

from export_pipeline.transforms.errors import UsageError

_FORM = re.compile(
    r"grpc://([\w.-]+:\d{1,5}|\[[\da-f:.]+\]:\d{1,5})/([^/]+)(?:/(\d{1,18}))?/?", re.I
)


@dataclass(frozen=True)
class ServerAddress:
    host: str
    """With its port."""
    name: str
    version: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None if the text is meant as a path."""
        if not text.lower().startswith(("grpc:", "grpcs:", "http:", "https:")):
            return None
        if not (found := _FORM.fullmatch(text)):
            raise UsageError(
                f"{text!r} names no model on a server. Write grpc://HOST:PORT/NAME, or "
                "grpc://HOST:PORT/NAME/VERSION, with the server's --port."
            )
        return cls(found[1], urllib.parse.unquote(found[2]), int(found[3]) if found[3] else None)

    def __str__(self) -> str:
        version = "" if self.version is None else f"/{self.version}"
        return f"grpc://{self.host}/{self.name}{version}"

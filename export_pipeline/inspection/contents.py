"""A model of any kind, as `inspect` and `diff` see it."""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from export_pipeline.transforms.checkpoint.statistics import Chunks
from export_pipeline.transforms.graph.program import Program
from export_pipeline.transforms.progress import Progress
from export_pipeline.transforms.savedmodel.interface import Signature
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.sources.source import Source

Role = Literal["weight", "optimizer", "unused"]
"""Serving needs a weight. The other two are dead weight."""


@dataclass(frozen=True)
class Stored:
    """One stored tensor. A weight that we stored narrow has its real dtype and values."""

    name: str
    """For people: it says which layer the tensor belongs to, where the file knows."""

    path: str
    """The object path, which stays the same from one save to the next."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    stored_dtype: str
    stored_bytes: int
    role: Role
    is_numeric: bool
    chunks: Callable[[], Chunks]
    """Reads the values; of a variant, the stored bytes."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def to_json(self) -> dict[str, Any]:
        """What both documents say of any tensor, whatever it is called."""
        types = {"dtype": self.dtype, "stored_dtype": self.stored_dtype}
        return {"shape": list(self.shape), **types, "bytes": self.stored_bytes, "count": self.count}

    def counted_chunks(self, progress: Progress) -> Chunks:
        """`chunks`, which advance `progress` by `stored_bytes` in all."""
        values = reported = 0
        for chunk in self.chunks():
            yield chunk
            values += chunk.size
            due = min(self.stored_bytes * values // max(self.count, 1), self.stored_bytes)
            progress.advance(due - reported)
            reported = due


@dataclass
class Contents:
    source: Source
    format: str
    location: str = ""
    written_by: str | None = None
    tensors: list[Stored] = field(default_factory=list)
    signatures: dict[str, Signature] = field(default_factory=dict)
    assets: dict[str, Path] = field(default_factory=dict)
    ops: collections.Counter[str] = field(default_factory=collections.Counter)
    """How often each op occurs in what serving runs; in a Keras file, each class of layer."""

    devices: collections.Counter[str] = field(default_factory=collections.Counter)
    saved_model: SavedModel | None = None
    keras_config: dict[str, Any] = field(default_factory=dict)
    program: Program | None = None
    """The graph of a SavedModel, or of a TF1 checkpoint that has its `.meta` file."""

    variables: dict[str, str] = field(default_factory=dict)
    """The key that each variable node of the graph is restored from."""

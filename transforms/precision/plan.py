"""A port's plan: what happens to each tensor and op, and why. Plain data."""

import math
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.checkpoint.encoding import Encoding, Int8, stored_bytes
from export_pipeline.transforms.checkpoint.names import object_path
from export_pipeline.transforms.precision.int8.plan import LayerPlan


@dataclass(frozen=True)
class TensorPlan:
    key: str
    shape: tuple[int, ...]
    source_bytes: int
    memory: str
    """The variable's dtype once the model is loaded."""
    encoding: Encoding | None
    """How it is stored. None means as it is in memory."""
    reason: str

    @property
    def storage(self) -> str:
        return self.encoding.storage if self.encoding else self.memory

    @property
    def widened(self) -> bool:
        """Whether loading decodes it."""
        return self.storage != self.memory

    @property
    def packed(self) -> bool:
        return isinstance(self.encoding, Int8) and self.encoding.packed

    @property
    def bytes(self) -> int:
        if self.encoding:
            return stored_bytes(self.encoding)
        dtype = tf.as_dtype(self.memory)
        return dtype.size * math.prod(self.shape) if dtype.is_numeric else self.source_bytes

    def stored(self) -> dict[str, tuple[tf.DType, tuple[int, ...]]]:
        """The dtype and shape of each checkpoint entry that holds it."""
        if self.encoding:
            return self.encoding.stored(self.key)
        return {self.key: (tf.as_dtype(self.memory), self.shape)}

    def to_json(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "path": object_path(self.key),
            "shape": list(self.shape),
            "storage": self.storage,
            "memory": self.memory,
            "reason": self.reason,
            "source_bytes": self.source_bytes,
            "bytes": self.bytes,
        }


@dataclass(frozen=True)
class OpPlan:
    function: str
    """Empty for the top graph."""
    node: str
    op: str
    narrow: bool
    reason: str


@dataclass(frozen=True)
class Plan:
    precision: str | None
    source_precision: str
    tensors: list[TensorPlan]
    dropped: dict[str, int]
    """The bytes of each stored tensor that serving never reads."""
    ops: list[OpPlan] = field(default_factory=list)
    """For mixed precision: each op that runs narrow, and each product that does not."""
    warnings: list[str] = field(default_factory=list)
    layers: list[LayerPlan] = field(default_factory=list)
    """For `mixed_int8`: the figures behind each op that runs narrow."""

    def to_json(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "source_precision": self.source_precision,
            "tensors": [tensor.to_json() for tensor in self.tensors],
            "dropped": [
                {"key": key, "path": object_path(key), "bytes": size}
                for key, size in self.dropped.items()
            ],
            "ops": [vars(op) for op in self.ops],
        }

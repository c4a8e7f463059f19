"""Adding a run of nodes to a body."""

import copy
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.graph.body import Body, Ref


class NodeBuilder:
    """Adds nodes under one name scope, in the frame of the tensor `beside`."""

    def __init__(self, body: Body, scope: str, beside: Ref | None = None) -> None:
        self._body, self.scope, self._beside = body, scope, beside
        self._constants: dict[str, Ref] = {}

    def within(self, scope: str) -> "NodeBuilder":
        """A builder for a part of this scope, which shares its constants."""
        inner = copy.copy(self)
        inner.scope = f"{self.scope}/{scope}"
        return inner

    def op(self, op: str, *inputs: Ref | Sequence[object] | int, **attrs: object) -> Ref:
        """Inputs that are not tensors become int64 constants."""
        refs = [i if isinstance(i, Ref) else self.constant(i) for i in inputs]
        return self._body.add(op, f"{self.scope}/{op}", refs, **attrs)  # type: ignore[arg-type]

    def reshape(self, value: Ref, shape: Ref | Sequence[int], dtype: tf.DType) -> Ref:
        return self.op("Reshape", value, shape, T=dtype, Tshape=tf.int64)

    def slice(self, value: Ref, begin: Sequence[int], size: Sequence[int], dtype: tf.DType) -> Ref:
        return self.op("Slice", value, begin, size, T=dtype, Index=tf.int64)

    def constant(self, value: object) -> Ref:
        array = np.array(value, np.int64)
        if (text := str(array.tolist())) not in self._constants:
            name = f"{self.scope}/Const"
            self._constants[text] = self._body.add_constant(name, array, self._beside)
        return self._constants[text]

"""Adding a run of nodes to a body."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.graph.body import Body, Ref


class NodeBuilder:
    """Adds nodes under one name scope, in the frame of the tensor `beside`."""

    def __init__(self, body: Body, scope: str, beside: Ref | None = None) -> None:
        self._body, self._scope, self._beside = body, scope, beside

    def op(self, op: str, *inputs: Ref | Sequence[object] | int, **attrs: object) -> Ref:
        """Inputs that are not tensors become int64 constants."""
        refs = [i if isinstance(i, Ref) else self.constant(i) for i in inputs]
        return self._body.add(op, f"{self._scope}/{op}", refs, **attrs)  # type: ignore[arg-type]

    def reshape(self, value: Ref, shape: Ref | Sequence[int], dtype: tf.DType) -> Ref:
        return self.op("Reshape", value, shape, T=dtype, Tshape=tf.int64)

    def slice(self, value: Ref, begin: Sequence[int], size: Sequence[int], dtype: tf.DType) -> Ref:
        return self.op("Slice", value, begin, size, T=dtype, Index=tf.int64)

    def constant(self, value: object) -> Ref:
        array = np.array(value, np.int64)
        return self._body.add_constant(f"{self._scope}/Const", array, self._beside)

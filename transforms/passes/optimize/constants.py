"""The tensors that are the same on every request: constants, weights, and what comes of them."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.evaluate import evaluate
from export_pipeline.transforms.graph.flow import Flow, Place, may_write
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.traversal import reachable

VIEWS = frozenset({"Reshape", "ExpandDims", "Squeeze"})
"""They change a tensor's shape, and copy nothing."""

ARITHMETIC = frozenset(
    {"Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Neg", "Reciprocal", "Pow", "Square"}
    | {"SquaredDifference", "Sqrt", "Rsqrt", "Exp", "Erf", "Erfc", "Tanh", "Sigmoid"}
)
"""Elementwise and smooth: two formulas of these that agree at random points are the same."""

ELEMENTWISE = ARITHMETIC | {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Maximum", "Minimum"}
FOLDED = VIEWS | ELEMENTWISE | {"Transpose", "ConcatV2", "Cast", "Sum", "Mean", "MatMul"}


class Weight(NamedTuple):
    """A float32 variable's value, as some op sees it."""

    key: str
    shape: tuple[int, ...]
    read: Ref
    """The value in the variable's own shape, in that op's body."""


class Constants:
    """Make a new one after adding or removing calls.

    A weight that serving writes to, that is partitioned, or that `keep` names is no constant.
    """

    def __init__(self, draft: Draft, keep: Patterns) -> None:
        self.draft, self._flows, self._endpoints = draft, draft.flows(), draft.endpoints()
        saved = draft.saved_variables()
        self._keys = {
            weight.variables[0].node: key
            for key, names in draft.weight_names().items()
            if len((weight := draft.weights[key]).variables) == 1
            and not weight.variables[0].part
            and draft.dtype_in_memory(key) == tf.float32
            and (not draft.objects or key in saved)
            and not keep.match(*names)
            and not any(may_write(draft.program, use) for use in self._flow(key).uses)
        }
        self.sources = functools.cache(self._sources)
        """The weights that a tensor is computed from, or None if it is no constant."""

    def value(self, place: Place) -> np.ndarray:
        """Of a tensor that has `sources`."""
        body, ref = self._origin(place) or place
        node = body.nodes[ref.node]
        if node.op == "Const":
            return tf.make_ndarray(ops.attr(node, "value").tensor)
        if node.op in FOLDED:
            return evaluate(node, [self.value(Place(body, r)) for r in body.inputs(node)])
        return self.draft.read(self._keys[node.name]).astype(np.float32, copy=False)

    def weight(self, body: Body, ref: Ref) -> Weight | None:
        """The weight that this tensor is, reshaped at most."""
        if not self.sources(Place(body, ref)):
            return None
        node = body.nodes.get(ref.node)
        if node and node.op in VIEWS:
            source, *rest = body.inputs(node)
            if not (weight := self.weight(body, source)):
                return None
            others = [self.value(Place(body, other)) for other in rest]
            seen = evaluate(node, [np.empty(weight.shape, bool), *others])
            return weight._replace(shape=seen.shape)
        origin = self._origin(Place(body, ref))
        key = self._keys.get(origin.ref.node) if origin and not origin.body.function else None
        return Weight(key, self.draft.weights[key].tensor.shape, ref) if key else None

    def uses(self, key: str) -> set[tuple[Body, str]]:
        """The nodes that take a weight, past any reshaping, and the outputs that it is."""
        return set(self._uses(self._flow(key)))

    def _uses(self, flow: Flow) -> Iterator[tuple[Body, str]]:
        top = self.draft.top
        yield from ((top, r.node) for b, r in flow.places if b is top and r in self._endpoints)
        for body, node, _ in flow.uses:
            if node.op in VIEWS:
                yield from self._uses(self._flows.follow(body, Ref(node.name)))
            else:
                yield body, node.name

    def _flow(self, key: str) -> Flow:
        return self._flows.of_variable(*(v.node for v in self.draft.weights[key].variables))

    def _origin(self, place: Place) -> Place | None:
        """The one tensor that is passed on to become this one, if nothing waits on the way."""
        way = list(reachable([place], self._flows.sources))
        for body, ref in way:
            node = body.nodes.get(ref.node)
            is_endpoint = not body.function and ref in self._endpoints
            if is_endpoint or (node and body.controls(node)):
                return None
        origins = [step for step in way if not self._flows.sources(step)]
        return origins[0] if len(origins) == 1 else None

    def _sources(self, place: Place) -> frozenset[str] | None:
        origin = self._origin(place)
        if not origin or not (node := origin.body.nodes.get(origin.ref.node)):
            return None
        if not origin.body.function and node.name in self._keys:
            return frozenset([self._keys[node.name]])
        if node.op != "Const" and node.op not in FOLDED:
            return None
        found: frozenset[str] = frozenset()
        for ref in origin.body.inputs(node):
            if (more := self.sources(Place(origin.body, ref))) is None:
                return None
            found |= more
        return found

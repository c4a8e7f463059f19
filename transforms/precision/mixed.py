"""Mixed precision: which ops run narrow.

1. A product (matmul, einsum, convolution) runs narrow, unless one of its weights stays float32.
2. So does an op that lies between two products, if it is harmless and all its inputs are narrow,
   moderate constants or a bias; and a product's own bias and activation, which kernels fuse in.
3. All else stays float32. That covers reductions, softmax and normalisation, and whatever meets
   an epsilon or a mask: neither is a moderate constant.

Activations cross into and out of functions as float32, so each body is planned on its own.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.alternatives import swappable_functions
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Place, Use
from export_pipeline.transforms.passes.kernels import has_kernel
from export_pipeline.transforms.precision.plan import OpPlan, TensorPlan
from export_pipeline.transforms.precision.usage import PRODUCTS, WeightUsage, gathers_rows
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.traversal import reachable

_MOVES = frozenset(
    {"Identity", "EnsureShape", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Tile", "Pad"}
    | {"Slice", "StridedSlice", "Split", "SplitV", "Unpack", "ConcatV2", "Pack", "MaxPool"}
    | {"SpaceToBatchND", "BatchToSpaceND", "DepthToSpace", "SpaceToDepth"}
)
_FUSED = frozenset({"BiasAdd", "Relu", "Relu6", "LeakyRelu"})
_ADDS = frozenset({"BiasAdd", "Add", "AddV2"})
_ELEMENTWISE = frozenset({"Mul", "RealDiv", "Neg", "Tanh", "Sigmoid", "Erf", "Erfc", "Elu", "Selu"})
_HARMLESS = _MOVES | _FUSED | _ADDS | _ELEMENTWISE
MODERATE = (2.0**-10, 2.0**10)


class MixedPlanner:
    def __init__(self, draft: Draft, dtype: tf.DType, keep: Patterns) -> None:
        self._draft, self._dtype, self._keep = draft, dtype, keep
        self._reach = draft.model.reach()
        self._endpoints = {ref.node for ref in draft.endpoints()}
        self._swappable = swappable_functions(draft.program)
        self._narrow: set[Place] = set()
        self._biases: set[Place] = set()
        self._wide: set[Place] = set()

    def takes_narrow(self, use: Use) -> bool:
        """Whether a weight at this input reaches narrow products alone, reshaped at most."""
        body, node, _ = use
        if self._left_alone(body, node):
            return False
        if node.op in PRODUCTS or node.op == "Shape":
            return True
        onward = [Use(body, *reader) for reader in body.consumers(node)]
        return node.op in _MOVES and bool(onward) and all(map(self.takes_narrow, onward))

    def plan_ops(
        self,
        tensors: Sequence[TensorPlan],
        usages: Mapping[str, WeightUsage],
        biases: Collection[str],
    ) -> list[OpPlan]:
        """`biases` are the float32 vectors that are safe to cast on each request."""
        for tensor in tensors:
            flow = usages[tensor.key].flow
            if tensor.memory == self._dtype.name:
                gathered = [Place(u.body, Ref(u.node.name)) for u in flow.uses if gathers_rows(u)]
                self._narrow.update(flow.places, gathered)
            elif tensor.memory == "float32":
                self._wide.update(flow.places)
                self._biases.update(flow.places if tensor.key in biases else ())
        bodies = [b for b in self._draft.program.bodies if b.name in {"", *self._reach.functions}]
        return [op for body in bodies for op in self._plan_body(body)]

    def _plan_body(self, body: Body) -> Iterator[OpPlan]:
        nodes = [node for node in body.nodes.values() if self._reach.holds(body, node)]
        products = set()
        for node in (node for node in nodes if node.op in PRODUCTS and _float_inputs(body, node)):
            if reason := self._left_alone(body, node) or self._wide_operand(body, node):
                yield OpPlan(body.name, node.name, node.op, False, reason)
            else:
                products.add(node.name)
        able = self._could_run_narrow(body, nodes, products)
        reasons = dict.fromkeys(_upstream(body, products, able), "between narrow products")
        reasons |= dict.fromkeys(_fused(body, products, able), "fused with a narrow product")
        reasons |= dict.fromkeys(products, "a product")
        for node in nodes:
            if node.op == "Shape" and body.inputs(node)[0].node in reasons:
                reasons[node.name] = "needs no cast"
        for node in (node for node in nodes if node.name in reasons):
            yield OpPlan(body.name, node.name, node.op, True, reasons[node.name])

    def _left_alone(self, body: Body, node: NodeDef) -> str | None:
        if pattern := self._keep.match(node.name, node.op):
            return f"keep_float32 has {pattern!r}"
        if body.name in self._swappable:
            return "a GPU swaps its function for a cuDNN kernel"
        if not body.function and node.name in self._endpoints:
            return "a signature names its output"
        # The gate runs on the CPU, and a server without the device falls back to it.
        return (
            None if has_kernel(node, "CPU", dtype=self._dtype) else f"no {self._dtype.name} kernel"
        )

    def _wide_operand(self, body: Body, node: NodeDef) -> str | None:
        """Casting a weight on each request would cost more than the narrow product saves."""
        largest = float(ml_dtypes.finfo(self._dtype.as_numpy_dtype).max)

        def moved_from(ref: Ref) -> list[Ref]:
            source = body.nodes.get(ref.node)
            is_move = source and source.op in _MOVES - {"ConcatV2", "Pack"}
            return _float_inputs(body, source) if is_move else []

        for ref in reachable(_float_inputs(body, node), moved_from):
            if (body, ref) in self._wide:
                return "its weight stays float32"
            if (value := body.constant(ref)) is not None and not np.all(np.abs(value) <= largest):
                return f"its constant is beyond {self._dtype.name}"
        return None

    def _could_run_narrow(self, body: Body, nodes: list[NodeDef], products: set[str]) -> set[str]:
        """The products, and each harmless op that could follow them with no cast."""
        able, pending = set(products), list(nodes)
        while pending:
            node = pending.pop()
            if node.name not in able and self._can_follow(body, node, able):
                able.add(node.name)
                pending += [reader for reader, _ in body.consumers(node)]
        return able

    def _can_follow(self, body: Body, node: NodeDef, able: set[str]) -> bool:
        if node.op not in _HARMLESS:
            return False
        inputs = _float_inputs(body, node)
        others = [r for r in inputs if r.node not in able and (body, r) not in self._narrow]
        if len(others) == len(inputs) or (node.op == "RealDiv" and inputs[1] not in others):
            return False
        return not self._left_alone(body, node) and all(
            _is_moderate(body.constant(ref), node.op)
            or (node.op in _ADDS and (body, ref) in self._biases)
            for ref in others
        )


def apply_ops(draft: Draft, plans: Sequence[OpPlan], dtype: tf.DType) -> set[Body]:
    """Retypes the narrow ops and their constants. Returns the bodies that now need casts."""
    touched = set()
    for plan in (plan for plan in plans if plan.narrow):
        body = draft.program.functions.get(plan.function, draft.top)
        node = body.nodes[plan.node]
        for position, ref in enumerate(body.inputs(node)):
            value = body.constant(ref)
            if value is not None and value.dtype == np.float32:
                narrow = value.astype(dtype.as_numpy_dtype)
                body.set_input(node, position, body.add_constant(f"{ref.node}/narrow", narrow, ref))
        for slot in (*body.input_slots(node), *body.output_slots(node)):
            if slot.dtype == tf.float32:
                ops.set_type(node, slot, dtype)
        touched.add(body)
    return touched


def _float_inputs(body: Body, node: NodeDef) -> list[Ref]:
    pairs = zip(body.inputs(node), body.input_slots(node), strict=False)
    return [ref for ref, slot in pairs if slot.dtype == tf.float32]


def _is_moderate(value: np.ndarray | None, op: str) -> bool:
    """A scalar near zero may be an epsilon. A frozen bias has small values too, and is none."""
    if value is None:
        return False
    sizes = np.abs(value[value != 0])
    return bool(np.all(sizes <= MODERATE[1]) and (op == "BiasAdd" or np.all(sizes >= MODERATE[0])))


def _upstream(body: Body, products: set[str], able: set[str]) -> Iterator[str]:
    return reachable(
        products, lambda name: {ref.node for ref in _float_inputs(body, body.nodes[name])} & able
    )


def _fused(body: Body, products: set[str], able: set[str]) -> Iterator[str]:
    def fuses_with(name: str) -> set[str]:
        readers = [reader for reader, _ in body.readers(Ref(name))]
        return {r.name for r in readers if len(readers) == 1 and r.op in _FUSED} & able

    return reachable(products, fuses_with)

"""Mixed precision: which ops run narrow.

1. A product (matmul, einsum, convolution) runs narrow, unless one of its weights stays float32.
2. So does an op that lies between two products, if it is harmless and all its inputs are narrow,
   tame constants or a bias; and a product's own bias and activation, which kernels fuse with it.
3. All else stays float32. That covers reductions, softmax and normalisation, and, since neither
   is a tame constant, whatever meets an epsilon or a mask.

Activations cross into and out of functions as float32, so each body is planned on its own.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.alternatives import swappable_functions
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Place, Use
from export_pipeline.transforms.precision.plan import OpPlan, TensorPlan
from export_pipeline.transforms.precision.usage import PRODUCTS, WeightUsage, gathers_rows
from export_pipeline.transforms.savedmodel.draft import Draft

_MOVES = frozenset(
    {"Identity", "EnsureShape", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Tile", "Pad"}
    | {"Slice", "StridedSlice", "Split", "SplitV", "Unpack", "ConcatV2", "Pack", "MaxPool"}
    | {"SpaceToBatchND", "BatchToSpaceND", "DepthToSpace", "SpaceToDepth"}
)
_FUSED = frozenset({"BiasAdd", "Relu", "Relu6", "LeakyRelu"})
_ADDS = frozenset({"BiasAdd", "Add", "AddV2"})
_ELEMENTWISE = frozenset({"Mul", "RealDiv", "Neg", "Tanh", "Sigmoid", "Erf", "Erfc", "Elu", "Selu"})
_HARMLESS = _MOVES | _FUSED | _ADDS | _ELEMENTWISE
TAME = (2.0**-10, 2.0**10)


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
        onward = [
            Use(body, *reader) for ref in _outputs(body, node) for reader in body.readers(ref)
        ]
        return node.op in _MOVES and bool(onward) and all(map(self.takes_narrow, onward))

    def paint(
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
        return [op for body in bodies for op in self._paint_body(body)]

    def _paint_body(self, body: Body) -> Iterator[OpPlan]:
        nodes = [node for node in body.nodes.values() if self._reach.holds(body, node)]
        products = set()
        for node in (node for node in nodes if node.op in PRODUCTS and _float_inputs(body, node)):
            if reason := self._left_alone(body, node) or self._wide_operand(body, node):
                yield OpPlan(body.name, node.name, node.op, False, reason)
            else:
                products.add(node.name)
        able = self._spread(body, nodes, products)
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
        return None if _has_kernel(node.op, self._dtype) else f"no {self._dtype.name} kernel"

    def _wide_operand(self, body: Body, node: NodeDef) -> str | None:
        """Casting a weight on each request would cost more than the narrow product saves."""
        largest = float(ml_dtypes.finfo(self._dtype.as_numpy_dtype).max)
        pending = _float_inputs(body, node)
        while pending:
            ref = pending.pop()
            if (body, ref) in self._wide:
                return "its weight stays float32"
            if (value := body.constant(ref)) is not None and not np.all(np.abs(value) <= largest):
                return f"its constant is beyond {self._dtype.name}"
            source = body.nodes.get(ref.node)
            if source and source.op in _MOVES - {"ConcatV2", "Pack"}:
                pending += _float_inputs(body, source)
        return None

    def _spread(self, body: Body, nodes: list[NodeDef], products: set[str]) -> set[str]:
        """The products, and each harmless op that could follow them with no cast."""
        able, pending = set(products), list(nodes)
        while pending:
            node = pending.pop()
            if node.name not in able and self._can_follow(body, node, able):
                able.add(node.name)
                pending += [
                    reader for ref in _outputs(body, node) for reader, _ in body.readers(ref)
                ]
        return able

    def _can_follow(self, body: Body, node: NodeDef, able: set[str]) -> bool:
        if node.op not in _HARMLESS:
            return False
        inputs = _float_inputs(body, node)
        others = [r for r in inputs if r.node not in able and (body, r) not in self._narrow]
        if len(others) == len(inputs) or (node.op == "RealDiv" and inputs[1] not in others):
            return False
        return not self._left_alone(body, node) and all(
            _is_tame(body.constant(ref), node.op)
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


def _outputs(body: Body, node: NodeDef) -> list[Ref]:
    return [Ref(node.name, position) for position in range(len(body.output_slots(node)))]


def _float_inputs(body: Body, node: NodeDef) -> list[Ref]:
    pairs = zip(body.inputs(node), body.input_slots(node), strict=False)
    return [ref for ref, slot in pairs if slot.dtype == tf.float32]


def _is_tame(value: np.ndarray | None, op: str) -> bool:
    """A scalar near zero may be an epsilon. A frozen bias has small values too, and is none."""
    if value is None:
        return False
    sizes = np.abs(value[value != 0])
    return bool(np.all(sizes <= TAME[1]) and (op == "BiasAdd" or np.all(sizes >= TAME[0])))


def _upstream(body: Body, products: set[str], able: set[str]) -> set[str]:
    found: set[str] = set()
    pending = list(products)
    while pending:
        fresh = {ref.node for ref in _float_inputs(body, body.nodes[pending.pop()])} & able - found
        found |= fresh
        pending += fresh
    return found


def _fused(body: Body, products: set[str], able: set[str]) -> set[str]:
    found: set[str] = set()
    pending = list(products)
    while pending:
        readers = [reader for reader, _ in body.readers(Ref(pending.pop()))]
        if len(readers) == 1 and readers[0].op in _FUSED and readers[0].name in able:
            found.add(readers[0].name)
            pending.append(readers[0].name)
    return found


@functools.cache
def _has_kernel(op: str, dtype: tf.DType) -> bool:
    """On the CPU, where the gate runs and where a server without the device falls back to."""
    return any(
        kernel.device_type == "CPU"
        and not kernel.label
        and all(
            dtype.as_datatype_enum in constraint.allowed_values.list.type
            for constraint in kernel.constraint
            if constraint.name in ("T", "Ta", "Tb", "Tout")
        )
        for kernel in tf_private.kernels.get_registered_kernels_for_op(op).kernel
    )

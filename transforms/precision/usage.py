"""What serving does with a weight, which decides how it may be stored."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import tensorflow as tf

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import (
    GATHERS,
    SHAPES,
    Flow,
    Flows,
    Place,
    Use,
    may_write,
)
from export_pipeline.transforms.graph.program import Program
from export_pipeline.transforms.traversal import reachable

HALVES = (tf.float16, tf.bfloat16)
SMALL_VECTOR = 4096
_MOST_RAW_FEATURES = 512  # More are pixels or words, which share one scale.

_MATMULS = {"MatMul": ("transpose_a", "transpose_b")} | dict.fromkeys(
    ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("adj_x", "adj_y")
)
_TRANSPOSED_CONVOLUTIONS = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
PRODUCTS = frozenset(
    {*_MATMULS, *_TRANSPOSED_CONVOLUTIONS, "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
)
"""The ops that sum products: where the time goes, and where narrow inputs pay."""

_ROOTS = ("Sqrt", "Rsqrt")
_SEARCHES = ("LowerBound", "UpperBound")
_RESHAPES = frozenset({"Identity", "Reshape", "ExpandDims", "Squeeze"})
_PICKS = _RESHAPES | GATHERS | {"StridedSlice", "Round"}
_BOOKKEEPING = {*SHAPES, "VarIsInitializedOp", "IsVariableInitialized", "DisableCopyOnRead"}


@dataclass(frozen=True)
class WeightUsage:
    program: Program
    flow: Flow
    shape: tuple[int, ...]

    @property
    def value_uses(self) -> list[Use]:
        """The uses that depend on its values, not just on its shape or existence."""
        return [use for use in self.flow.uses if use.node.op not in _BOOKKEEPING]

    @property
    def only_gathered(self) -> bool:
        return bool(self.value_uses) and all(map(gathers_rows, self.value_uses))

    @property
    def is_multiplied(self) -> bool:
        return bool(self.value_uses) and all(use.node.op in PRODUCTS for use in self.value_uses)

    def needs_float32(self) -> str | None:
        """Why no precision should narrow it, whatever its values."""
        for use in self.flow.uses:
            if may_write(self.program, use):
                return f"serving can write to it, or hands it to an op that might ({use.node.op})"
        sizes = [size for size in self.shape if size != 1]
        uses = [later for use in self.flow.uses for later in _past(use, _RESHAPES)]
        # A large matrix that is only subtracted is a table of centres, and no mean.
        may_be_mean = len(sizes) < 2 or math.prod(sizes) <= SMALL_VECTOR
        if any(_scales(use) or _centres(use, may_be_mean) for use in uses):
            return "a normalisation statistic"
        if any(_is_discrete(later) for use in self.flow.uses for later in _past(use, _PICKS)):
            return "its values are ids or boundaries, which must stay exact"
        multiplied = any(use.node.op in PRODUCTS or gathers_rows(use) for use in self.flow.uses)
        if 0 in sizes:
            return "empty"
        is_vector = len(self.shape) < 2 or (len(sizes) < 2 and not multiplied)
        return "a small vector" if is_vector and sum(sizes) <= SMALL_VECTOR else None

    def weighs_raw_inputs(self, flows: Flows) -> bool:
        """Whether it is the matrix of a first product, whose features may be of any size."""

        def before(place: Place) -> list[Place]:
            node = place.body.nodes.get(place.ref.node)
            inputs = place.body.inputs(node) if node else []
            return flows.sources(place) or [Place(place.body, ref) for ref in inputs]

        def is_first(use: Use) -> bool:
            way = reachable([Place(use.body, use.body.input(use.node, 1 - use.position))], before)
            nodes = (place.body.nodes.get(place.ref.node) for place in way)
            return not any(node and node.op in PRODUCTS for node in nodes)

        products = (use for use in self.value_uses if use.node.op in _MATMULS)
        are_few = len(self.shape) == 2 and self.shape[self.summed_axes()[0]] <= _MOST_RAW_FEATURES
        return are_few and any(map(is_first, products))

    def is_bias_of(self, kernel: "WeightUsage") -> bool:
        products = {(use.body.name, use.node.name) for use in kernel.value_uses}
        return len(self.shape) == 1 and any(
            (use.body.name, use.body.input(use.node, 1 - use.position).node) in products
            for use in self.value_uses
            if use.node.op in ("BiasAdd", "Add", "AddV2")
        )

    def summed_axes(self) -> tuple[int, int]:
        """The run of axes that ends up in one output value, where one scale suits best."""
        rank = len(self.shape)
        if rank < 2:
            return 0, rank
        found = (_summed_axes(use, rank) for use in self.flow.uses)
        return next(filter(None, found), (0, rank - 1))


def gathers_rows(use: Use) -> bool:
    body, node, position = use
    if node.op not in GATHERS or position != 0 or ops.attr(node, "batch_dims").i:
        return False
    return node.op != "GatherV2" or body.constant(body.inputs(node)[2]) == 0


def _readers(use: Use) -> list[Use]:
    return [Use(use.body, *reader) for reader in use.body.readers(Ref(use.node.name))]


def _past(use: Use, skipped: Collection[str]) -> list[Use]:
    """The uses that a value reaches once it has gone through any of these ops."""
    if use.node.op in skipped and use.position == 0:
        return [later for reader in _readers(use) for later in _past(reader, skipped)]
    return [use]


def _scales(use: Use) -> bool:
    """Whether it is a divisor, a variance on its way to a root, or a batch norm's input."""
    _, node, position = use
    if node.op.startswith("FusedBatchNorm") or node.op == "RealDiv":
        return position > 0
    roots = _readers(use) if node.op in ("Add", "AddV2", "Maximum") else [use]
    return any(root.node.op in _ROOTS for root in roots)


def _centres(use: Use, may_be_mean: bool) -> bool:
    """Whether it is subtracted as a mean is. An unfused batch norm scales its mean first."""
    if may_be_mean and use.node.op == "Mul":
        return any(_is_subtracted(reader) for reader in _readers(use))
    return _is_subtracted(use) and (may_be_mean or "RealDiv" in (r.node.op for r in _readers(use)))


def _is_subtracted(use: Use) -> bool:
    return use.node.op == "Sub" and use.position == 1


def _is_discrete(use: Use) -> bool:
    _, node, position = use
    if node.op == "Cast":
        return tf.as_dtype(ops.attr(node, "DstT").type).is_integer
    return node.op in _SEARCHES and position == 0


def _summed_axes(use: Use, rank: int) -> tuple[int, int] | None:
    _, node, position = use
    if gathers_rows(use):
        return 1, rank
    if node.op in _MATMULS:
        is_last = ops.attr(node, _MATMULS[node.op][position]).b == (position == 1)
        return (rank - 1, rank) if is_last else (rank - 2, rank - 1)
    if node.op == "Einsum":
        return _einsum_axes(ops.attr(node, "equation").s.decode(), position, rank)
    if node.op == "DepthwiseConv2dNative":
        return 0, 2
    if node.op in _TRANSPOSED_CONVOLUTIONS:
        return rank - 1, rank
    return (0, rank - 1) if node.op in PRODUCTS else None


def _einsum_axes(equation: str, position: int, rank: int) -> tuple[int, int] | None:
    """The first run of the operand's axes that the output lacks."""
    operands, _, output = equation.partition("->")
    letters = operands.split(",")[position]
    letters = letters.replace("...", "." * (rank - len(letters) + 3))
    summed = [letter != "." and letter not in output for letter in letters]
    if True not in summed:
        return None
    first = summed.index(True)
    return first, [*summed, False].index(False, first)

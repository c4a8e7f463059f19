"""What a graph does with an input: the tables that it indexes, the words that it is looked up in.

These are hints for making up inputs. They may be wrong, since the model has the last word.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import GATHERS, VARIABLES, Flows, Place, Use
from export_pipeline.transforms.graph.origins import origins
from export_pipeline.transforms.savedmodel.endpoints import Endpoint
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.traversal import reachable

_PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")

# Ops that hand on the values of one input, rearranged or tidied, by that input's position.
_CARRIERS = {
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze", "Transpose", "Tile", "Cast"), 0),
    **dict.fromkeys(("Slice", "StridedSlice", "Unpack", "SplitV", "Pad", "PadV2", "Unique"), 0),
    **dict.fromkeys(("Gather", "GatherV2", "GatherNd", "DynamicPartition", "ReverseV2"), 0),
    **dict.fromkeys(("TensorListFromTensor", "TensorListGetItem", "PlaceholderWithDefault"), 0),
    **dict.fromkeys(("StringLower", "StringUpper", "StringStrip", "StaticRegexReplace"), 0),
    **dict.fromkeys(("StringSplit", "StringSplitV2", "StringNGrams", "RegexReplace"), 0),
    **dict.fromkeys(("Split", "SparseFillEmptyRows", "RaggedTensorToTensor", "SparseSlice"), 1),
    "DecodeBase64": 0,
    "SparseToDense": 2,
}
_JOINERS = ("ConcatV2", "Pack", "Select", "SelectV2")
_INDEX_ARITHMETIC = ("Add", "AddV2", "Sub", "FloorDiv", "FloorMod", "Maximum", "Minimum")


@dataclass
class InputUsage:
    sizes: list[int] = field(default_factory=list)
    """The numbers of rows in the tables that it indexes, the likeliest first."""

    tables: list[Place] = field(default_factory=list)
    """The lookup tables in which it is a key."""

    parsers: list[Use] = field(default_factory=list)
    csv_fields: int = 0
    ops: set[str] = field(default_factory=set)
    """Every op that is handed its values."""


class InputUsages:
    """Reads one model's graph."""

    def __init__(self, model: SavedModel) -> None:
        self.model = model

    @functools.cached_property
    def flows(self) -> Flows:
        return Flows(self.model.program, self.model.serving_reach())

    def of_input(self, endpoint: Endpoint) -> InputUsage:
        return self.of(Place(self.model.program.top, Ref.parse(endpoint.tensor)))

    def of(self, start: Place) -> InputUsage:
        usage, rows, bounds = InputUsage(), list[int](), list[int]()
        for use in self._uses(start):
            body, node, position = use
            inputs = [Place(body, ref) for ref in body.inputs(node)]
            usage.ops.add(node.op)
            if node.op in GATHERS and position == 1:
                rows += self._rows(inputs)
            elif node.op in ("OneHot", "Less") and position == 0:
                bounds += self._whole_number(inputs[1])
            elif node.op.startswith("LookupTableFind") and position == 1:
                usage.tables += self.origins(inputs[0])
            elif node.op in _PARSERS and position == 0:
                usage.parsers.append(use)
            elif node.op == "DecodeCSV" and position == 0:
                usage.csv_fields = len(inputs) - 1
        shards = [sum(rows)] if "DynamicPartition" in usage.ops else []
        sizes = [*shards, *sorted(rows, reverse=True), *sorted(bounds, reverse=True)]
        usage.sizes = [size for size in dict.fromkeys(sizes) if size > 1]
        return usage

    def origins(self, place: Place) -> list[Place]:
        """The tensors that this one is passed on from: constants, variables, tables, ops."""
        return [one for one in origins(self.flows, place) if one.ref.node in one.body.nodes]

    def constant(self, place: Place) -> NDArray[Any] | None:
        found = self.origins(place)
        return found[0].body.constant(found[0].ref) if len(found) == 1 else None

    def _uses(self, start: Place) -> Iterator[Use]:
        uses = functools.cache(lambda place: self.flows.follow(*place).uses)
        places = reachable([start], lambda place: [p for u in uses(place) for p in _carried_to(u)])
        return (use for place in places for use in uses(place))

    def _rows(self, inputs: list[Place]) -> Iterator[int]:
        axis = self._whole_number(inputs[2]) if len(inputs) > 2 else [0]
        for body, ref in self.origins(inputs[0]):
            node = body.nodes[ref.node]
            if node.op in VARIABLES:
                shapes = [node.attr["shape"].shape]
            elif node.op == "Const":
                shapes = [node.attr["value"].tensor.tensor_shape]
            else:
                shapes = body.shape_records(ref)
            if axis and shapes and -len(shapes[0].dim) <= axis[0] < len(shapes[0].dim):
                yield max(shapes[0].dim[axis[0]].size, 0)

    def _whole_number(self, place: Place) -> list[int]:
        """The tensor's value as a list of one, if it is a constant integer; else an empty list."""
        value = self.constant(place)
        is_number = value is not None and value.size == 1 and value.dtype.kind in "iu"
        return [value.item()] if value is not None and is_number else []


def _carried_to(use: Use) -> list[Place]:
    body, node, position = use
    dtype = body.dtype(body.inputs(node)[position]) or tf.variant
    is_arithmetic = node.op in _INDEX_ARITHMETIC and dtype.is_integer
    if not (_CARRIERS.get(node.op) == position or node.op in _JOINERS or is_arithmetic):
        return []
    changes_type = node.op == "Cast" or node.op.startswith("TensorList")
    return [
        Place(body, Ref(node.name, output))
        for output, slot in enumerate(body.output_slots(node))
        if changes_type or slot.dtype == dtype
    ]

"""Reads off the graph what computes each output. These are hints: the values have the last word."""

from collections.abc import Iterator, Mapping

from export_pipeline.transforms.gate.kinds import Producer, Producers
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import GATHERS, VARIABLES, Flows, Place
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.traversal import reachable

_LOOKUPS = {*GATHERS, "GatherNd", "ResourceGatherNd", "LookupTableFindV2"}
_SELECTIONS = {"TopKV2", "Max"}
_PASSES_FIRST_INPUT_ON = {
    *("Reshape", "ExpandDims", "Squeeze", "Transpose", "Cast", "AsString", "CheckNumerics"),
    *("Slice", "StridedSlice", "Unpack", *_LOOKUPS),
}
_PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv")
_DECIDERS = {"Softmax", "LogSoftmax", "Sigmoid", "ArgMax"}


def producers_of(model: SavedModel, signatures: Mapping[str, str] | None = None) -> Producers:
    """`signatures` maps the names that calls use to the model's own."""
    found = {}
    for name, own in (signatures or {name: name for name in model.signatures}).items():
        flows = Flows(model.program, model.reach(own))
        for output, endpoint in endpoints(model.signatures[own].outputs).items():
            found[name, output] = _producer(
                flows, Place(model.program.top, Ref.parse(endpoint.tensor))
            )
    return found


def _producer(flows: Flows, output: Place) -> Producer:
    way = _way_to(flows, output)
    ends = [place for place in way if not _before(flows, place)]
    keys = [_inputs(place)[1] for place in way if _op(place) in _LOOKUPS]
    lookups = [*way, *(place for key in keys for place in _way_to(flows, key))]
    is_selected = any(_op(place) in _SELECTIONS for place in way)
    readers = (use.node.op for end in ends for use in flows.follow(*end).uses)
    return Producer(
        frozenset(_label(flows, end) for end in ends),
        is_ranked=any(_op(place) == "TopKV2" and place.ref.output == 1 for place in lookups),
        is_selected=is_selected,
        is_decided_on=not is_selected and not _DECIDERS.isdisjoint(readers),
    )


def _way_to(flows: Flows, end: Place) -> list[Place]:
    return list(reachable([end], lambda place: _before(flows, place)))


def _before(flows: Flows, place: Place) -> list[Place]:
    """The tensors whose values this one holds: all of them, or some."""
    op = _op(place)
    if op in _PASSES_FIRST_INPUT_ON or (op in _SELECTIONS and not place.ref.output):
        return _inputs(place)[:1]
    if op in ("ConcatV2", "Pack"):
        return _inputs(place)[: -1 if op == "ConcatV2" else None]
    return _inputs(place)[1:] if op in ("Select", "SelectV2") else flows.sources(place)


def _label(flows: Flows, place: Place) -> str:
    op = _op(place)
    if op in ("Const", *VARIABLES) or "HashTable" in op:
        return "stored"
    if op.startswith(_PRODUCTS) or any(term.startswith(_PRODUCTS) for term in _terms(flows, place)):
        return "product"
    dtype = place.body.dtype(place.ref)
    return op if op == "Placeholder" or not dtype or dtype.is_floating else "discrete"


def _terms(flows: Flows, place: Place) -> Iterator[str]:
    if _op(place) in ("BiasAdd", "Add", "AddV2"):
        yield from (_op(found) for term in _inputs(place) for found in _way_to(flows, term))


def _op(place: Place) -> str:
    node = place.body.nodes.get(place.ref.node)
    return node.op if node else ""


def _inputs(place: Place) -> list[Place]:
    return [Place(place.body, ref) for ref in place.body.inputs(place.body.nodes[place.ref.node])]

"""The lookup tables of a SavedModel, and what fills each."""

import collections
import math
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import Flows, Place, Use
from export_pipeline.transforms.graph.origins import origins
from export_pipeline.transforms.savedmodel.model import SavedModel

_TABLE = re.compile(r"(Anonymous)?(Mutable)?(Dense)?HashTable(OfTensors)?(V2)?")
_FILLER = re.compile(r"(InitializeTable(FromTextFile)?|LookupTableImport)(V2)?")


def tables(model: SavedModel) -> list[dict[str, Any]]:
    """`asset` is the file that fills a table; `entries` counts keys that lie in the graph."""
    reach = model.serving_reach()
    flows = Flows(model.program, reach)
    # Several nodes stand for one table if they have the same shared name.
    handles: dict[object, list[Place]] = collections.defaultdict(list)
    for body, node in model.program.nodes(reach):
        if _TABLE.fullmatch(node.op):
            place = Place(body, Ref(node.name))
            handles[ops.attr(node, "shared_name").s or place].append(place)
    return [_table(model, flows, places) for places in handles.values()]


def _table(model: SavedModel, flows: Flows, handles: list[Place]) -> dict[str, Any]:
    node = handles[0].body.nodes[handles[0].ref.node]
    uses = [use for handle in handles for use in flows.follow(*handle).uses]
    sources = [
        place.body.nodes[place.ref.node]
        for use in uses
        if _FILLER.fullmatch(use.node.op)
        for place in _first_data(flows, use)
    ]
    assets = {Ref.parse(asset.tensor_info.name).node: asset.filename for asset in model.assets}
    asset = next((assets[source.name] for source in sources if source.name in assets), None)
    constants = (source.attr["value"].tensor for source in sources if source.op == "Const")
    shape = next((ops.shape_of(keys.tensor_shape) for keys in constants), None)
    return {
        "name": node.name,
        "mutable": "Mutable" in node.op,
        "key_dtype": tf.as_dtype(node.attr["key_dtype"].type).name,
        "value_dtype": tf.as_dtype(node.attr["value_dtype"].type).name,
        "asset": asset,
        "entries": math.prod(shape) if shape and not asset else None,
    }


def _first_data(flows: Flows, use: Use) -> Iterator[Place]:
    """Where an op's second input comes from. TF2 keeps an asset's path in a variable."""
    for place in origins(flows, Place(use.body, use.body.input(use.node, 1))):
        if (node := place.body.nodes.get(place.ref.node)) and node.op != "VarHandleOp":
            yield place
        elif node:
            for write in flows.follow(*place).uses:
                if write.node.op == "AssignVariableOp" and write.position == 0:
                    value = Place(write.body, write.body.input(write.node, 1))
                    yield from (p for p in origins(flows, value) if p.ref.node in p.body.nodes)

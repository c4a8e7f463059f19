"""Where a port's checkpoint keeps the weights that Python's loader has to widen.

They all belong to one object, the decoder, and that loader wants an object's keys to differ only
in a last part without dots or slashes. `Checkpoint` gives them their own keys and owners again.
"""

from urllib.parse import quote, unquote

from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from export_pipeline.transforms.checkpoint.names import ATTRIBUTES, VARIABLE_VALUE

DECODER = "_export_pipeline_widen"
"""Starts the name of an object that decodes narrow weights for Python's loader."""

_NARROW = f"_narrow{ATTRIBUTES}"


def decoders_key(key: str) -> str:
    """`_narrow/.ATTRIBUTES/layers|0|kernel:VARIABLE_VALUE`."""
    return _NARROW + quote(key).replace(ATTRIBUTES, ":").replace("/", "|").replace(".", "%2E")


def own_key(key: str) -> str:
    """Undoes `decoders_key`, and leaves any other key alone."""
    if not (key.startswith(_NARROW) and ":" in key):
        return key
    return unquote(key.removeprefix(_NARROW).replace("|", "/").replace(":", ATTRIBUTES))


def hand_back(graph: TrackableObjectGraph) -> None:
    """Each of the decoder's attributes is named by the node id of the variable that it is for."""
    for node in graph.nodes:
        while node.attributes and own_key(key := node.attributes[-1].checkpoint_key) != key:
            taken = node.attributes.pop()
            graph.nodes[int(taken.name)].attributes.add(
                name=VARIABLE_VALUE, checkpoint_key=own_key(key), full_name=taken.full_name
            )

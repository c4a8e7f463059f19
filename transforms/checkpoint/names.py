"""Checkpoint keys, and the object paths that people know weights by."""

import re

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ENCODINGS_KEY = "_EXPORT_PIPELINE_ENCODINGS"
ATTRIBUTES = "/.ATTRIBUTES/"
VARIABLE_VALUE = "VARIABLE_VALUE"


def object_path(key: str) -> str:
    """`layers/0/kernel` for `layers/0/kernel/.ATTRIBUTES/VARIABLE_VALUE`; a TF1 key as it is."""
    path, marked, attribute = key.partition(ATTRIBUTES)
    if not marked:
        return key
    path = re.sub(r"\.([.S])", lambda escape: "." if escape[1] == "." else "/", path)
    return path if attribute == VARIABLE_VALUE else f"{path}/{attribute}"


def variable_key(*names: str) -> str:
    """The key of the variable that lies at the end of these attribute names."""
    escaped = (name.replace(".", "..").replace("/", ".S") for name in names)
    return "/".join(escaped) + ATTRIBUTES + VARIABLE_VALUE

"""Which signatures a port has rounded. It is read off the two models, whoever made the result."""

from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.state import read_state

_NARROW = {one.as_datatype_enum for one in (tf.float16, tf.bfloat16, tf.qint8, tf.quint8)}


def rounded_signatures(
    source: Path, result: Path, signatures: Mapping[str, str] | None = None
) -> set[str]:
    """Those of the result that read a weight which is newly stored narrow, or run more narrow ops.

    `signatures` maps their names to the source's.
    """
    before, after = SavedModel(source), SavedModel(result)
    old = before.checkpoint.encodings if before.checkpoint else {}
    new = after.checkpoint.encodings if after.checkpoint else {}
    keys = [key for key, encoding in new.items() if old.get(key) != encoding]
    variables = read_state(after).variables if keys else {}
    nodes = {variable.node for key in keys for variable in variables.get(key, ())}
    # The init op may hand a weight on to any signature, as the values of a table.
    is_everywhere = not nodes.isdisjoint(after.program.reach(after.init_nodes).top)
    return {
        name
        for name in after.signatures
        if (own := (signatures or {}).get(name, name)) in before.signatures
        and (
            is_everywhere
            or not nodes.isdisjoint(after.reach(name).top)
            or _narrow_ops(after, name) > _narrow_ops(before, own)
        )
    }


def _narrow_ops(model: SavedModel, signature: str) -> int:
    nodes = model.program.nodes(model.reach(signature))
    return sum(any(value.type in _NARROW for value in node.attr.values()) for _, node in nodes)

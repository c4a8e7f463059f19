"""Takes the folders of a model's code and assets out of its graph. No loader needs them."""

import os
import re

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.hashing import text_digest
from export_pipeline.transforms.savedmodel.model import SavedModel

_HOLDS_A_PATH = re.compile(rb"""(^|[_'":])/""")


def forget_folders(model: SavedModel) -> None:
    """Leaves alone a path that the model computes with."""
    model.meta_graph.graph_def.ClearField("debug_info")
    top = model.program.top
    unrequested = top.nodes.keys() - model.reach().top
    # A loader feeds the real paths in place of these tensors, though not to a request.
    for name in top.ancestors(model.asset_nodes, controls=False) & unrequested:
        if paths := ops.attr(top.nodes[name], "value").tensor.string_val:
            paths[:] = [os.path.basename(path) for path in paths]  # noqa: PTH119
    for _, node in model.program.nodes():
        # TensorFlow names a table after its file.
        table = ops.attr(node, "shared_name").s if node.op.startswith("HashTable") else b""
        if _HOLDS_A_PATH.search(table):
            node.attr["shared_name"].s = f"table_{text_digest(table)[:16]}".encode()

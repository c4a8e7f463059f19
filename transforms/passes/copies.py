"""Has Python's loader read the copy of each weight that a server reads.

Keras 3's `model.export()` stored each weight twice, and gave each loader a copy of its own. A
copy that the server reads too is left alone.
"""

from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.state import captured_objects


def merge_copies(draft: Draft) -> None:
    if not (objects := draft.objects):
        return
    ids = objects.variables()
    served = {
        variable.node: ids[key]
        for key, weight in draft.weights.items()
        if key in ids
        for variable in weight.variables
    }
    unread = set(ids.values()) - set(served.values())
    merged = {
        node_id: served[node]
        for node, node_id in captured_objects(draft.model)
        if node in served and node_id in unread
    }
    for function in objects.graph.concrete_functions.values():
        function.bound_inputs[:] = [merged.get(i, i) for i in function.bound_inputs]
    for node in objects.nodes:
        for edge in (*node.children, *node.dependencies):
            edge.node_id = merged.get(edge.node_id, edge.node_id)

"""Removes the variables that folding left unread, and the arguments that passed them down.

Left alone: a variable that is passed into a loop or a branch.
"""

from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.program import PLAIN_CALLS
from export_pipeline.transforms.passes.optimize.editor import editable_bodies
from export_pipeline.transforms.savedmodel.draft import Draft


def drop_unused_weights(draft: Draft) -> list[str]:
    """Returns their keys."""
    users = draft.program.users(draft.model.serving_reach())
    functions = [
        body
        for body in editable_bodies(draft)
        if body.function and all(node.op in PLAIN_CALLS for _, node in users[body.name])
    ]
    while any([_drop_arguments(draft, body, users[body.name]) for body in functions]):  # noqa: C419
        pass
    needed = draft.model.serving_reach().top | draft.top.ancestors(draft.custom)
    unused = [
        key
        for key, weight in draft.weights.items()
        if needed.isdisjoint(variable.node for variable in weight.variables)
    ]
    draft.top.remove({v.node for key in unused for v in draft.weights.pop(key).variables})
    return unused


def _drop_arguments(draft: Draft, body: Body, calls: list[tuple[Body, NodeDef]]) -> bool:
    """Python's loader knows a function's other arguments by position, so only captures go."""
    saved = draft.objects.graph.concrete_functions.get(body.name) if draft.objects else None
    names = body.arguments
    first = len(names) - len(saved.bound_inputs) if saved else 0
    needed = body.ancestors([*body.nodes, *(ref.node for ref in body.returns)])
    kept = [
        position
        for position, name in enumerate(names)
        if position < first or name in needed or body.dtype(Ref(name)) != "resource"
    ]
    if len(kept) == len(names):
        return False
    body.keep_arguments(kept)
    if saved:
        saved.bound_inputs[:] = [saved.bound_inputs[at - first] for at in kept if at >= first]
    for caller, node in calls:
        inputs, types = caller.inputs(node), node.attr["Tin"].list.type
        types[:] = [types[position] for position in kept]
        caller.set_inputs(node, [inputs[position] for position in kept])
        if "_read_only_resource_inputs" in node.attr:
            read = node.attr["_read_only_resource_inputs"].list.i
            read[:] = [new for new, old in enumerate(kept) if old in read]
    return True

"""The restore op that the C++ and TF1 loaders run: read each weight, decode it, assign it."""

from collections.abc import Mapping

import tensorflow as tf

from export_pipeline.transforms.checkpoint.index import Box
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.builder import NodeBuilder
from export_pipeline.transforms.precision.plan import Plan, TensorPlan
from export_pipeline.transforms.savedmodel.draft import Draft


def add_restores(draft: Draft, plan: Plan, moved: Mapping[str, str]) -> dict[str, str]:
    """Returns, for each variable node, the node that restores it. `moved` gives new keys."""
    reads = {name: dtype for t in plan.tensors for name, (dtype, _) in t.stored().items()}
    if not reads:
        return {}
    keys = {moved.get(name, name): dtype for name, dtype in reads.items()}
    outputs = dict(zip(reads, draft.restore_tensors("restore/read", keys), strict=True))
    restores, builder = {}, NodeBuilder(draft.top, "restore")
    for number, tensor in enumerate(plan.tensors):
        nodes = builder.within(str(number))
        stored = [outputs[name] for name in tensor.stored()]
        encoding = tensor.encoding if tensor.widened else None
        whole = encoding.decode_ops(nodes, stored) if encoding else stored[0]
        for variable in draft.weights[tensor.key].variables:
            value = _part(nodes, tensor, whole, variable.part) if variable.part else whole
            target, dtype = Ref(variable.node), tf.as_dtype(tensor.memory)
            if draft.top.nodes[variable.node].op == "VarHandleOp":
                assign = nodes.op("AssignVariableOp", target, value, dtype=dtype)
            else:
                assign = nodes.op("Assign", target, value, T=dtype, validate_shape=False)
            restores[variable.node] = assign.node
    return restores


def _part(nodes: NodeBuilder, tensor: TensorPlan, whole: Ref, box: Box) -> Ref:
    if tensor.packed:
        begin, size = [box[0].start, 0], [len(box[0]), -1]
    else:
        begin, size = [axis.start for axis in box], [len(axis) for axis in box]
    return nodes.slice(whole, begin, size, tf.as_dtype(tensor.memory))

"""Replacing a call with the nodes of its function."""

import tensorflow as tf

from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.program import CallSite


def inline(call: CallSite) -> None:
    """Inlines a plain call. Its node stays, and waits for the results and the side effects."""
    caller, node, callee = call.caller, call.node, call.callee
    assert callee.function
    renamed = {}
    for inner in callee.nodes.values():
        attrs = {key: value for key, value in inner.attr.items() if key != "_class"}
        renamed[inner.name] = caller.add(inner.op, f"{node.name}/{inner.name}", **attrs).node
        copy = caller.nodes[renamed[inner.name]]
        copy.device = inner.device or node.device
        if inner.HasField("experimental_type"):
            copy.experimental_type.CopyFrom(inner.experimental_type)
    arguments = dict(zip(callee.arguments, caller.inputs(node), strict=True))

    waits = caller.controls(node)

    def outer(ref: Ref) -> Ref:
        return arguments.get(ref.node) or Ref(renamed[ref.node], ref.output)

    for inner in callee.nodes.values():
        after = [outer(Ref(name)).node for name in callee.controls(inner)] + waits
        caller.set_inputs(
            caller.nodes[renamed[inner.name]], map(outer, callee.inputs(inner)), after
        )
    if results := [tf.as_dtype(result.type) for result in callee.signature.output_arg]:
        caller.set_op(node, "IdentityN", T=results)
    else:
        caller.set_op(node, "NoOp")
    effects = sorted(renamed[name] for name in callee.function.control_ret.values())
    caller.set_inputs(node, map(outer, callee.returns), effects)

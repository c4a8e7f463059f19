"""Inlines calls, so that the other passes see a layer, its weights and its neighbours together.

Left alone: loops and branches, the order of all that has an effect, and a call that is all that
its caller does, so that Python users keep the function behind a signature.
"""

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Place, may_write
from export_pipeline.transforms.graph.inline import inline
from export_pipeline.transforms.graph.program import PLAIN_CALLS
from export_pipeline.transforms.passes.optimize.editor import Editor, editable_bodies
from export_pipeline.transforms.savedmodel.draft import Draft

_READS = ("ReadVariableOp", "ResourceGather")
_COPIES = ("Identity", "StopGradient", "Snapshot")


def inline_calls(draft: Draft) -> int:
    """Returns how many it inlined."""
    program, bodies = draft.program, editable_bodies(draft)
    flows = draft.flows()
    written: set[Place] = set()
    for body, node in program.nodes(draft.model.serving_reach()):
        if node.op == "VarHandleOp":
            flow = flows.follow(body, Ref(node.name))
            if body.function or any(may_write(program, use) for use in flow.uses):
                written |= flow.places.keys()
    done: set[Body] = set()

    def flatten(body: Body) -> int:
        if body in done or body not in bodies:
            return 0
        done.add(body)
        calls = [call for node in body.nodes.values() for call in program.calls(body, node)]
        count = sum(flatten(call.callee) for call in calls)
        plain = [c for c in calls if c.node.op in PLAIN_CALLS and _can_inline(c.callee, bodies)]
        idle = {call.node.name for call in plain if not _has_effects(call.callee)}
        _drop_needless_waits(body, idle, written)
        if len(plain) == 1 and _only_calls(body, plain[0].node):
            return count
        for call in plain:
            inline(call)
        return count + len(plain)

    return sum(map(flatten, bodies))


def skip_copies(editor: Editor) -> int:
    """Connects readers past identities, and past transposes and shape checks that do nothing."""
    body, count = editor.body, 0
    for node in editor.nodes((*_COPIES, "IdentityN", "Transpose", "EnsureShape")):
        for output in range(len(body.output_slots(node))):
            old, source = Ref(node.name, output), body.input(node, output)
            if editor.producer(old, [node.op]) and _is_copy(editor, node, source):
                for reader, position in body.readers(old):
                    body.set_input(reader, position, source)
                    count += 1
    editor.drop_if_unread(*body.nodes)
    return count


def _is_copy(editor: Editor, node: NodeDef, source: Ref) -> bool:
    origin = editor.body.nodes.get(source.node)
    if origin and origin.op in ("Variable", "VariableV2"):
        return False  # This identity is how TF1 reads a variable.
    if node.op == "Transpose":
        order = editor.value(editor.body.input(node, 1))
        return order is not None and order.tolist() == list(range(order.size))
    if node.op == "EnsureShape":
        shape = tf.TensorShape(editor.shape(source))
        return shape.is_subtype_of(tf.TensorShape(node.attr["shape"].shape))
    return True


def _can_inline(callee: Body, editable: list[Body]) -> bool:
    assert callee.function
    function = callee.function
    return callee in editable and not function.signature.attr and "_noinline" not in function.attr


def _has_effects(body: Body) -> bool:
    assert body.function
    others = (ops.registered(node.op) for node in body.nodes.values() if node.op not in _READS)
    return bool(body.function.control_ret) or any(not op or op.is_stateful for op in others)


def _only_calls(body: Body, call: NodeDef) -> bool:
    others = (node.op for node in body.nodes.values() if node.name != call.name)
    return bool(body.function) and set(others) <= {"Identity", "NoOp"}


def _drop_needless_waits(body: Body, idle_calls: set[str], written: set[Place]) -> None:
    """Tracing makes a function wait for each read of a variable, even of one that never changes."""
    needless = idle_calls | {
        name
        for name, node in body.nodes.items()
        if node.op in _READS and Place(body, body.input(node, 0)) not in written
    }
    while True:
        # Whatever waits for a node waits for what that node waits for, too.
        gone = {name for name in needless if not body.controls(body.nodes[name])}
        gone |= {name for name, node in body.nodes.items() if node.op == "NoOp" and not node.input}
        waiting = [n for n in body.nodes.values() if not gone.isdisjoint(body.controls(n))]
        for node in waiting:
            after = [name for name in body.controls(node) if name not in gone]
            body.set_inputs(node, body.inputs(node), after)
        if not waiting:
            break
    if function := body.function:
        for output in [o for o, name in function.control_ret.items() if name in gone]:
            del function.control_ret[output]
            function.signature.control_output.remove(output)

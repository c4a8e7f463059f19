"""Takes the summary writes out of a live function, whose writers no SavedModel could hold."""

from typing import Any

import tensorflow as tf

from export_pipeline.transforms.graph.flow import Flows, Place
from export_pipeline.transforms.passes.files import SUMMARY_OPS
from export_pipeline.transforms.passes.strip import Dropped, drop_summaries
from export_pipeline.transforms.tracing.editable import Editable, shaped_as


def without_summaries(concrete: Any) -> tuple[Any, list[Dropped]]:
    """The function, with flat inputs and outputs if it had to change, and what was dropped."""
    editable = Editable.of(concrete)
    flows = Flows(editable.program, editable.reach)
    writers = {
        id(editable.capture_behind(flows, Place(body, body.input(node, 0))))
        for body, node in editable.nodes()
        if node.op in SUMMARY_OPS
    }
    if not writers:
        return concrete, []
    dropped = drop_summaries(editable.program)
    editable.edited = True
    function = editable.compile()

    @tf.function(autograph=False)
    def run(*inputs: tf.Tensor) -> list[tf.Tensor]:
        # Branches and loops still pass a writer's argument on, so an empty handle fills it.
        empty = tf.raw_ops.DummyMemoryCache()
        outputs = function(inputs, [empty if id(c) in writers else c for c in editable.captures])
        return shaped_as(concrete, outputs)

    inputs = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
    return run.get_concrete_function(*(tf.TensorSpec(i.shape, i.dtype) for i in inputs)), dropped

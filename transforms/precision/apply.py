"""Carrying out a plan. Nothing is decided here."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint import writer
from export_pipeline.transforms.checkpoint.index import data_file
from export_pipeline.transforms.checkpoint.names import ENCODINGS_KEY, OBJECT_GRAPH_KEY
from export_pipeline.transforms.checkpoint.reader import encodings_record
from export_pipeline.transforms.graph.retype import reconcile
from export_pipeline.transforms.precision.int8.rewrite import rewrite_layers
from export_pipeline.transforms.precision.mixed import apply_ops
from export_pipeline.transforms.precision.plan import Plan, TensorPlan
from export_pipeline.transforms.precision.restore_objects import add_decoder
from export_pipeline.transforms.precision.restore_op import add_restores
from export_pipeline.transforms.precision.survey import for_each
from export_pipeline.transforms.precision.tables import narrow_variables
from export_pipeline.transforms.precisions import precision_named
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.model import CHECKPOINT
from export_pipeline.transforms.savedmodel.tidy import tidy
from export_pipeline.transforms.savedmodel.writing import write_model


def apply_plan(draft: Draft, plan: Plan, target: Path) -> dict[str, str]:
    """Writes the ported SavedModel to `target`. The draft is used up.

    Returns the SHA-256 of the weights' file, by its name there, so that it need not be read again.
    """
    if plan.layers:
        rewrite_layers(draft, plan.layers)
    touched = narrow_variables(draft, plan)
    if plan.ops and not plan.layers:
        touched |= apply_ops(draft, plan.ops, tf.as_dtype(precision_named(plan.precision).compute))
    for body in touched:
        reconcile(body)
    other_keys, moved = draft.custom_keys, {}
    if objects := draft.objects:
        callable_too = draft.untouched_functions() & draft.model.reach().functions
        objects.prune(other_keys | draft.weights.keys(), callable_too)
        other_keys |= objects.keys() - draft.weights.keys()
        moved = add_decoder(draft, objects, plan)
    tidy(draft, add_restores(draft, plan, moved))
    if source := draft.model.checkpoint:
        # Damage in a tensor that is left behind is still a sign of a bad copy.
        for_each("checking", plan.dropped, source.check)
    checksums = {}
    if streams := [stream.renamed(moved) for stream in _streams(draft, plan, other_keys)]:
        name = data_file(CHECKPOINT, 0, 1).as_posix()
        checksums[name] = writer.write_checkpoint(target / CHECKPOINT, streams, "porting")
    write_model(draft.model, target)
    return checksums


def _streams(draft: Draft, plan: Plan, other_keys: set[str]) -> Iterator[writer.Stream]:
    for tensor in plan.tensors:
        yield from _weight_streams(draft, tensor)
    if source := draft.model.checkpoint:
        yield from (writer.copy_of(source, key) for key in sorted(other_keys))
    if encodings := {tensor.key: tensor.encoding for tensor in plan.tensors if tensor.encoding}:
        yield writer.from_array(ENCODINGS_KEY, encodings_record(encodings))
    if draft.objects:
        graph = draft.objects.checkpoint_graph().SerializeToString(deterministic=True)
        yield writer.from_array(OBJECT_GRAPH_KEY, graph)


def _weight_streams(draft: Draft, tensor: TensorPlan) -> Iterator[writer.Stream]:
    weight, source, encoding = draft.weights[tensor.key], draft.model.checkpoint, tensor.encoding
    is_same_type = bool(encoding) or tensor.storage == weight.tensor.stored_dtype.name
    as_stored = encoding == weight.encoding and is_same_type

    def wide() -> Iterator[np.ndarray]:
        return (chunk.astype(np.float32, copy=False) for chunk in draft.chunks(tensor.key))

    if source and as_stored and weight.value is None and weight.scale is None:
        yield from (writer.copy_of(source, key) for key in tensor.stored())
    elif encoding:
        outputs = tuple(writer.Output(key, *layout) for key, layout in tensor.stored().items())
        yield writer.Stream(outputs, lambda: encoding.encode(wide()))
    else:
        yield writer.from_chunks(tensor.key, tf.float32, tensor.shape, wide)

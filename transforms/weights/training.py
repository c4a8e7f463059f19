"""Checkpoints to go on training from: writing them, and checking that they read back."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from export_pipeline.transforms.checkpoint.names import (
    OBJECT_GRAPH_KEY,
    VARIABLE_VALUE,
    variable_key,
)
from export_pipeline.transforms.checkpoint.writer import Stream, from_array, write_checkpoint
from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.errors import ExportError, Refused, brief
from export_pipeline.transforms.hashing import text_digest
from export_pipeline.transforms.live import optimizers
from export_pipeline.transforms.text import bulleted
from export_pipeline.transforms.weights.editable import PREFIX, EditableWeights


def is_checkpointable(built: Any) -> bool:
    """Modules and Keras models are. A function only refers to its variables."""
    return isinstance(built, tf_private.AutoTrackable) or is_keras(built, "Layer")


def save_object(built: Any, folder: Path) -> None:
    try:
        _checkpoint_of(built).write(str(folder / PREFIX))
    except (ValueError, TypeError) as error:
        raise ExportError(f"tf.train.Checkpoint cannot save the model: {brief(error)}") from error


def digest(built: Any, folder: Path, served: str, stored: dict[str, str] | None) -> str:
    """Extends the hash of what is served by all else that a result would hold.

    `stored` has a digest for each key, to count in place of what the checkpoint in `folder` holds.
    """
    state = EditableWeights(folder / PREFIX)
    parts = [served, repr(state.checkpoint.object_graph), repr(stored or state.digests())]
    if is_keras(built, "Model"):
        with contextlib.suppress(NotImplementedError):
            parts += [repr(built.get_compile_config()), repr(built.get_config())]
    return text_digest(re.sub(r"'shared_object_id': \d+", "", "\n".join(parts)))


def restore_object(built: Any, folder: Path) -> None:
    """Raises unless every variable of `built` is restored."""
    try:
        status = _checkpoint_of(built).read(str(folder / PREFIX)).expect_partial()
        status.assert_existing_objects_matched()
    except (AssertionError, ValueError, tf.errors.OpError) as error:
        raise ExportError(
            f"The weights do not restore into the model that the source builds: {brief(error)}\n"
            "After a remap, the builder has to make the model with the new vocabulary."
        ) from error


def publish_checkpoint(editable: EditableWeights, folder: Path, is_one_object: bool) -> None:
    """Writes `ckpt.*`, and the state file by which `tf.train.latest_checkpoint` finds them."""
    streams = [value.stream(key) for key, value in editable.values.items()]
    if graph := editable.checkpoint.object_graph:
        graph = TrackableObjectGraph.FromString(graph.SerializeToString())
        streams += _open_to_both_spellings(graph) if is_one_object else ()
        streams.append(from_array(OBJECT_GRAPH_KEY, graph.SerializeToString()))
    write_checkpoint(folder / PREFIX, streams)
    lines = (
        f'{key}: "{PREFIX}"\n' for key in ("model_checkpoint_path", "all_model_checkpoint_paths")
    )
    (folder / "checkpoint").write_text("".join(lines))


def check_checkpoint(folder: Path, expected: EditableWeights) -> None:
    """Reads both through TensorFlow, and raises unless every tensor is the same to the bit."""
    try:
        result = tf.train.load_checkpoint(str(folder))
        source = tf.train.load_checkpoint(str(expected.checkpoint.prefix))
        wrong = [
            expected.weights[key].label
            for key, value in expected.values.items()
            if value.dtype != tf.variant and _content(result, key) != _content(source, key)
        ]
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        raise ExportError(f"TensorFlow cannot read the result: {brief(error)}") from error
    if wrong:
        raise Refused(f"The gate refused the result. These tensors differ:{bulleted(wrong)}")


def _content(reader: Any, key: str) -> object:
    value = reader.get_tensor(key)
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def _checkpoint_of(built: Any) -> tf.train.Checkpoint:
    """With an unbuilt optimizer there would be no slots to restore into."""
    if is_keras(built, "Model") and getattr(built, "optimizer", None) is not None:
        optimizers.build(built.optimizer, built.trainable_variables)
    return tf.train.Checkpoint(built)


def _open_to_both_spellings(graph: TrackableObjectGraph) -> Iterator[Stream]:
    """Lets `Checkpoint(model=x).restore` work as well as `Checkpoint(x).restore`."""
    root = graph.nodes[0]
    names = {child.local_name for child in root.children}
    if "model" not in names:
        graph.nodes.add(children=[c for c in root.children if c.local_name != "save_counter"])
        root.children.add(local_name="model", node_id=len(graph.nodes) - 1)
    if "save_counter" not in names:
        key = variable_key("save_counter")
        graph.nodes.add(attributes=[{"name": VARIABLE_VALUE, "checkpoint_key": key}])
        root.children.add(local_name="save_counter", node_id=len(graph.nodes) - 1)
        yield from_array(key, np.array(0, np.int64))

"""Fine-tuning a SavedModel through one of its signatures, without the model's code."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.patterns import names_any
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.live.finetune import finetune
from export_pipeline.transforms.runtime.confine import Confined
from export_pipeline.transforms.samples.calls import input_specs
from export_pipeline.transforms.samples.feeds import read_batches
from export_pipeline.transforms.samples.generated.examples import example_features
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.state import read_state
from export_pipeline.transforms.text import bulleted
from export_pipeline.transforms.traversal import reachable
from export_pipeline.transforms.weights.combine import Record, describe_file
from export_pipeline.transforms.weights.editable import EditableWeights
from export_pipeline.transforms.weights.values import Value

Request = tuple[dict[str, tf.Tensor], int]
"""Inputs, and how many of their last rows only fill a fixed batch."""


@dataclass(frozen=True)
class Rows:
    """A file's rows as batches of (request, labels) for a signature. Each pass reads it again."""

    model: SavedModel
    signature: str
    file: Path
    label: str
    batch_size: int
    encoding: str | None = None

    def __iter__(self) -> Iterator[tuple[Request, np.ndarray]]:
        inputs = endpoints(self.model.signatures[self.signature].inputs)
        specs, features = input_specs(inputs), example_features(self.model, self.signature)
        rows = read_batches(self.file, specs, self.label, features, self.batch_size, self.encoding)
        for batch in rows:
            if batch.labels is None or batch.labels.dtype.kind not in "biuf":
                raise ExportError(f"The labels {self.label!r} in {self.file} must be numbers.")
            labels = batch.labels.astype(np.int64) if batch.labels.dtype == bool else batch.labels
            tensors = {n: tf.constant(x, inputs[n].dtype) for n, x in batch.inputs.items()}
            yield (tensors, batch.padding), labels


def tune(
    editable: EditableWeights, rows: Rows, output: str | None, train: Sequence[str], **training: Any
) -> tuple[dict[str, Value], Record]:
    """Returns the trained value of each variable, by key. `training` goes to `finetune`."""
    outputs = endpoints(rows.model.signatures[rows.signature].outputs)
    scores = [name for name, endpoint in outputs.items() if endpoint.dtype.is_floating]
    output = choose("output", output, scores, ("logits", "probabilities", "scores"))
    confined = Confined(editable.path)
    try:
        root = tf.saved_model.load(str(confined.folder), tags=confined.tags)
        function = root.signatures[rows.signature]
        variables = _chosen(editable, _variables(editable, root, function), train)

        def scores_for(request: Request) -> tf.Tensor:
            inputs, padding = request
            answer = function(**inputs)[output]
            return answer[:-padding] if padding else answer

        outcome = finetune(scores_for, rows, variables=list(variables.values()), **training)
    except ExportError:
        raise
    except (tf.errors.OpError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise ExportError(
            f"Training through the signature {rows.signature} failed: {confined.explain(error)}\n"
            f"Check that the labels in {rows.file} fit the loss and the output {output}."
        ) from error
    figures = ("steps", "best_step", "stopped_early", "initial_loss", "best_loss", "figures")
    record = {name: getattr(outcome, name) for name in figures}
    record |= {"changed": len(variables), "output": output, "inputs": [describe_file(rows.file)]}
    return {key: Value.of(np.asarray(v.numpy())) for key, v in variables.items()}, record


def choose(setting: str, given: str | None, names: Sequence[str], usual: Sequence[str]) -> str:
    """The name that was given, else the only one, else the first of the usual ones."""
    fitting = [given] if given else names if len(names) == 1 else usual
    if chosen := next((name for name in fitting if name in names), None):
        return chosen
    raise ExportError(f"Set `{setting}` to one of: {', '.join(names) or 'there is none to train'}.")


def _variables(editable: EditableWeights, root: Any, function: Any) -> dict[str, tf.Variable]:
    """The variables that the signature reads, by checkpoint key."""
    read = {id(variable.handle) for variable in function.variables}
    if graph := editable.checkpoint.object_graph:

        def held(entry: tuple[int, Any]) -> list[tuple[int, Any]]:
            live, stored = tf.train.TrackableView.children(entry[1]), graph.nodes[entry[0]].children
            return [(c.node_id, live[c.local_name]) for c in stored if c.local_name in live]

        found = {
            graph.nodes[n].attributes[0].checkpoint_key: owner
            for n, owner in reachable([(0, root)], held, key=lambda entry: entry[0])
            if isinstance(owner, tf.Variable) and graph.nodes[n].attributes
        }
    else:
        by_name = {variable.name.removesuffix(":0"): variable for variable in function.variables}
        found = {
            key: by_name[whole.node]
            for key, [whole, *_] in read_state(SavedModel(editable.path)).variables.items()
            if whole.node in by_name and not whole.part
        }
    return {key: variable for key, variable in found.items() if id(variable.handle) in read}


def _chosen(
    editable: EditableWeights, variables: dict[str, tf.Variable], patterns: Sequence[str]
) -> dict[str, tf.Variable]:
    trainable = {key: v for key, v in variables.items() if v.trainable and v.dtype.is_floating}
    if not trainable:
        raise ExportError(
            "The signature reads no trainable variable. Frozen graphs and TF1 reference variables "
            "cannot be trained without their code: give a builder as the source."
        )
    chosen: dict[str, tf.Variable] = {}
    for pattern in patterns:
        found = {
            k: v for k, v in trainable.items() if names_any(pattern, editable.weights[k].spellings)
        }
        if not found:
            labels = bulleted(editable.weights[key].label for key in trainable)
            raise ExportError(f"`train` has {pattern!r}, which is none of these:{labels}")
        chosen |= found
    return chosen or trainable

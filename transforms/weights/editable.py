"""A model on disk, and the changes that steps have asked for so far."""

import functools
from pathlib import Path

from export_pipeline.transforms.checkpoint.names import OBJECT_GRAPH_KEY
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.checkpoint.writer import copy_of, write_checkpoint
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.savedmodel.model import CHECKPOINT, SavedModel
from export_pipeline.transforms.savedmodel.state import read_state
from export_pipeline.transforms.savedmodel.writing import write_model
from export_pipeline.transforms.sources.detect import detect
from export_pipeline.transforms.tracing.digest import stored_digest, values_digest
from export_pipeline.transforms.tracing.skeleton import LIFTED_CONSTANTS
from export_pipeline.transforms.weights.inventory import inventory
from export_pipeline.transforms.weights.values import Value

PREFIX = "ckpt"


class EditableWeights:
    """A SavedModel or a checkpoint. Steps replace `values`; nothing is read until `write`.

    Attributes:
        model: None for a checkpoint.
        weights: what each tensor is, by key.
        values: what each tensor is to hold, by key.
        assets: new contents, by file name.
    """

    def __init__(self, path: Path, signatures: list[str] | None = None) -> None:
        source = detect(path)
        if not (source.saved_model or source.checkpoint):
            raise ExportError(
                f"{path} is a {source.title}, and weights come from checkpoints and SavedModels. "
                "Export it with `format: checkpoint` first, or make it the source."
            )
        self.model = SavedModel(source.saved_model) if source.saved_model else None
        self.path = self.model.folder if self.model else source.path
        checkpoint = self.model.checkpoint if self.model else Checkpoint(source.path)
        if checkpoint is None:
            raise ExportError(f"{path} has no variables, so weight steps have nothing to work on.")
        self.checkpoint, self.signatures = checkpoint, signatures
        self.weights = inventory(checkpoint)
        self.values = {key: Value.stored(checkpoint, key) for key in checkpoint.tensors}
        self.assets: dict[str, bytes] = {}

    @functools.cached_property
    def needed(self) -> set[str]:
        """The weights that a step may not pass over: all, or those that the signatures read."""
        if not self.model:
            return {key for key, weight in self.weights.items() if weight.role == "weight"}
        model = SavedModel(self.path)  # Finding its state edits it.
        for name in model.signatures.keys() - set(self.signatures or model.signatures):
            del model.meta_graph.signature_def[name]
        return {
            key
            for key in read_state(model).keys & self.weights.keys()
            if self.weights[key].role != "counter" and not key.startswith(f"{LIFTED_CONSTANTS}/")
        }

    @property
    def reshaped(self) -> list[str]:
        """The variables whose value no longer has the shape that is stored."""
        return [
            key
            for key, value in self.values.items()
            if value.shape != self.checkpoint.tensors[key].shape and self.weights[key].is_variable
        ]

    @property
    def is_changed(self) -> bool:
        stored = (value.origin == (self.checkpoint, key) for key, value in self.values.items())
        return bool(self.assets) or not all(stored)

    def digests(self) -> dict[str, str]:
        """Of what each tensor is to hold, by key."""
        return {
            key: stored_digest(*v.origin)
            if v.origin
            else values_digest(v.dtype, v.shape, v.chunks())
            for key, v in self.values.items()
        }

    def write(self, folder: Path) -> "EditableWeights":
        """Writes the model as it now is, and returns that copy."""
        prefix = folder / (CHECKPOINT if self.model else PREFIX)
        streams = [value.stream(key) for key, value in self.values.items()]
        if self.checkpoint.object_graph:
            streams.append(copy_of(self.checkpoint, OBJECT_GRAPH_KEY))
        write_checkpoint(prefix, streams, "changing weights")
        if self.model:
            write_model(self.model, folder)
            for name, content in self.assets.items():
                (folder / "assets" / name).write_bytes(content)
        return EditableWeights(folder if self.model else prefix, self.signatures)


def in_float32(editable: EditableWeights, folder: Path) -> EditableWeights:
    """One of our narrow ports, as an ordinary model that can take any value."""
    port_model(editable.path, folder, "float32")
    return EditableWeights(folder, editable.signatures)

"""A SavedModel between its source and its result: cut down to what serving needs, in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedVariable

from export_pipeline.transforms.checkpoint.encoding import Encoding
from export_pipeline.transforms.checkpoint.names import object_path
from export_pipeline.transforms.checkpoint.reader import Tensor
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Flows
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.objects import Objects
from export_pipeline.transforms.savedmodel.state import Variable, read_state, restored_by


@dataclass
class DraftWeight:
    """A stored tensor, and the variables that it is restored into."""

    tensor: Tensor
    variables: list[Variable]
    encoding: Encoding | None = None
    """How the source stores it, if the source is a port of ours."""
    value: np.ndarray | None = None
    """The value of a constant that became a variable. Any other lies in the checkpoint."""
    scale: np.ndarray | None = None
    """What was folded into it, broadcast to its size."""


class Draft:
    """Takes `model` over, and removes all that a server never runs, its restore op included.

    Attributes:
        weights: the variables that serving reaches, by checkpoint key.
        objects: what Python's loader rebuilds, for a TF2 model.
        prefix: the tensor that a loader feeds the checkpoint's prefix to.
        custom: the nodes that restore other state, and the keys that each reads.
    """

    def __init__(self, model: SavedModel) -> None:
        self.model, self.program, self.top = model, model.program, model.program.top
        model.ensure_init_op()
        state = read_state(model)
        self.custom = state.custom
        self.weights = {
            key: DraftWeight(checkpoint.tensors[key], variables, checkpoint.encodings.get(key))
            for key, variables in sorted(state.variables.items())
            if (checkpoint := model.checkpoint)
        }
        self.objects = Objects(model) if model.is_tf2 else None
        if self.objects:
            self.objects.remove_decoders()
        self._interfaces = self._list_interfaces()
        self.prefix = self.top.add("Placeholder", "restore/prefix", dtype=tf.string)
        kept = model.serving_reach().top | self._detach_custom_restores() | {self.prefix.node}
        self.top.remove(self.top.nodes.keys() - kept)

    @property
    def custom_keys(self) -> set[str]:
        return set().union(*self.custom.values())

    def chunks(self, key: str) -> Iterator[np.ndarray]:
        """A weight's values, a few megabytes at a time."""
        weight = self.weights[key]
        if weight.value is not None or weight.scale is not None:
            return iter([self.read(key).reshape(-1)])
        assert self.model.checkpoint
        return self.model.checkpoint.chunks(key)

    def read(self, key: str) -> np.ndarray:
        """A weight, whole."""
        weight = self.weights[key]
        if (value := weight.value) is None:
            assert self.model.checkpoint
            value = self.model.checkpoint.read(key)
        if weight.scale is None:
            return value
        return (value.reshape(weight.scale.shape) * weight.scale).reshape(value.shape)

    def weight_names(self) -> dict[str, list[str]]:
        """All that users may call each weight, by key."""
        saved = self.saved_variables()
        return {
            key: [
                object_path(key),
                *(variable.node for variable in weight.variables),
                *([saved[key].name] if key in saved else []),
            ]
            for key, weight in self.weights.items()
        }

    def flows(self) -> Flows:
        return Flows(self.program, self.model.serving_reach())

    def endpoints(self) -> set[Ref]:
        """The tensors that clients feed and fetch. Their types must not change."""
        return set(self.model.tensors())

    def dtype_in_memory(self, key: str) -> tf.DType:
        node = self.top.nodes[self.weights[key].variables[0].node]
        return tf.as_dtype(ops.attr(node, "dtype").type).base_dtype

    def saved_variables(self) -> dict[str, SavedVariable]:
        """What Python's loader makes each plain variable from, by key. A TF1 model has none."""
        if not self.objects:
            return {}
        return {key: self.objects.nodes[i].variable for key, i in self.objects.variables().items()}

    def untouched_functions(self) -> set[str]:
        """The functions of the object graph that can still be called as the source's could."""
        now = self._list_interfaces()
        return {name for name, types in self._interfaces.items() if now.get(name) == types}

    def restore_tensors(self, name: str, reads: dict[str, tf.DType], spec: str = "") -> list[Ref]:
        """Adds a `RestoreV2` of these keys, and returns its outputs."""
        keys = np.array([key.encode() for key in reads], dtype=object)
        specs = np.array([spec.encode()] * len(reads), dtype=object)
        inputs = [
            self.prefix,
            self.top.add_constant(f"{name}/keys", keys),
            self.top.add_constant(f"{name}/slices", specs),
        ]
        restore = self.top.add("RestoreV2", name, inputs, dtypes=list(reads.values()))
        return [Ref(restore.node, position) for position in range(len(reads))]

    def _detach_custom_restores(self) -> set[str]:
        """Gives each custom restore `RestoreV2`s of its own. Returns all nodes that they need."""
        top, serving = self.top, self.model.serving_reach().top
        chain = top.ancestors(self.custom, controls=False) - serving
        for node in (top.nodes[name] for name in sorted(chain)):
            inputs = top.inputs(node)
            for position, ref in enumerate(inputs):
                if top.nodes[ref.node].op == "RestoreV2" and (dtype := top.dtype(ref)):
                    key, spec = restored_by(top, ref)
                    (inputs[position],) = self.restore_tensors("restore/state", {key: dtype}, spec)
            top.set_inputs(node, inputs, [n for n in top.controls(node) if n in self.custom])
        return top.ancestors(self.custom)

    def _list_interfaces(self) -> dict[str, list[int]]:
        if not self.objects:
            return {}
        return {
            name: _interface(self.program.functions[name], len(saved.bound_inputs))
            for name, saved in self.objects.graph.concrete_functions.items()
            if name in self.program.functions
        }


def _interface(body: Body, captures: int) -> list[int]:
    assert body.function
    inputs, outputs = body.function.signature.input_arg, body.function.signature.output_arg
    return [argument.type for argument in (*inputs[: len(inputs) - captures], *outputs)]

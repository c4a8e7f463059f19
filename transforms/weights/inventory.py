"""What each stored tensor is: where it lies, what it is called, and whether it is a weight.

Optimizer state is told by structure. A key proves nothing: a compiled Keras 3 model's own weights
are keyed `optimizer/_trainable_variables/N`.
"""

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from export_pipeline.transforms.checkpoint.names import ATTRIBUTES, VARIABLE_VALUE, object_path
from export_pipeline.transforms.checkpoint.reader import Checkpoint, Tensor
from export_pipeline.transforms.checkpoint.slots import SECOND_MOMENT, slot_name

Role = Literal["weight", "slot", "optimizer", "counter"]

_MOST_PATHS = 16
# Lists that hold a model's variables a second time, by position.
_COLLECTIONS = ("variables", "trainable_variables", "non_trainable_variables", "_all_variables")
_BOOKKEEPING = re.compile(
    r"(^|/)(keras_api/metrics|_loss_tracker|_compile_metrics|_metrics)/"
    r"|(^|/)(global_step|seed_generator_state|_state_var|StateVar|OBJECT_CONFIG_JSON)$"
)
_TF1_SLOT = re.compile(
    r"(Adam|Adamax|AdamW|Nadam|Adagrad|AdagradDA|Adadelta|RMSProp|Momentum|Ftrl|ProximalAdagrad"
    r"|Lamb|Yogi|ExponentialMovingAverage|adam_m|adam_v|\w*Optimizer)(_\d+)?"
)
_TF1_KERAS_OPTIMIZER = re.compile(r"(.+)/iter")
_TF1_PROGRESS = re.compile(r"(.*/)?beta[12]_power(_\d+)?")


@dataclass(frozen=True)
class Weight:
    """One stored tensor."""

    key: str
    paths: tuple[str, ...]
    """The object paths that lead to it, best first. TF1 tensors have none."""
    name: str
    role: Role = "weight"
    slot: str | None = None
    """For a slot, its name in `checkpoint.slots`; for other optimizer state, its attribute."""
    owner: str | None = None
    """For a slot, the key of its weight, where that can be told."""

    @property
    def label(self) -> str:
        """What messages call it."""
        path = self.paths[0] if self.paths else self.name
        adds_nothing = self.name in ("", "Variable") or path.endswith(self.name)
        return path if adds_nothing else f"{path} ({self.name})"

    @property
    def spellings(self) -> tuple[str, ...]:
        return (*self.paths, self.name) if self.name else self.paths

    @property
    def is_variable(self) -> bool:
        """False for the contents of a table, whose size changes as it fills."""
        if ATTRIBUTES in self.key:
            return self.key.endswith(VARIABLE_VALUE)
        return not self.key.endswith(("-keys", "-values"))


def inventory(checkpoint: Checkpoint) -> dict[str, Weight]:
    """Every tensor of the checkpoint, by key."""
    graph = checkpoint.object_graph
    weights = _Objects(graph, checkpoint).weights() if graph else _named(checkpoint)
    return {
        key: replace(weight, role="counter")
        if _is_counter(weight, checkpoint.tensors[key])
        else weight
        for key, weight in weights.items()
    }


def second_moments(checkpoint: Checkpoint | None) -> dict[str, str]:
    """For each weight that has one, the key of its slot of mean squared gradients."""
    stored = inventory(checkpoint) if checkpoint else {}
    return {w.owner: key for key, w in stored.items() if w.owner and w.slot == SECOND_MOMENT}


def _is_counter(weight: Weight, tensor: Tensor) -> bool:
    """Step counts, metrics, random state and the position in a dataset."""
    if weight.role != "weight":
        return False
    if tensor.dtype == tf.variant or (tensor.dtype.is_integer and not tensor.shape):
        return True
    return any(map(_BOOKKEEPING.search, (*weight.paths[:1], weight.name)))


def _named(checkpoint: Checkpoint) -> dict[str, Weight]:
    """In TF1, a slot's name holds its weight's, and it has that weight's shape."""
    tensors = checkpoint.tensors
    optimizers = [
        match[1]
        for key in tensors
        if (match := _TF1_KERAS_OPTIMIZER.fullmatch(key)) and f"{match[1]}/decay" in tensors
    ]
    weights = {}
    for key, tensor in tensors.items():
        front, _, last = key.rpartition("/")
        within = any(key.startswith(f"{optimizer}/") for optimizer in optimizers)
        parts = front.split("/") if within or _TF1_SLOT.fullmatch(last) else []
        # Scopes that were open when the optimizer ran stand in front of the weight's name.
        names = ("/".join(parts[start:]) for start in range(len(parts)))
        owner = next((n for n in names if n in tensors and tensors[n].shape == tensor.shape), None)
        if owner:
            others = ["rms"] if f"{front}/rms" in tensors else []
            weights[key] = Weight(key, (), key, "slot", slot_name(last, others), owner)
        elif not tensor.shape and (within or _TF1_PROGRESS.fullmatch(key)):
            weights[key] = Weight(key, (), key, "optimizer", last)
        else:
            weights[key] = Weight(key, (), key)
    return weights


class _Objects:
    """A TF2 checkpoint's object graph."""

    def __init__(self, graph: TrackableObjectGraph, checkpoint: Checkpoint) -> None:
        self._nodes, self._tensors = graph.nodes, checkpoint.tensors
        self._children = [{c.local_name: c.node_id for c in node.children} for node in graph.nodes]
        self._optimizers = {n for n in range(1, len(graph.nodes)) if self._is_optimizer(n)}
        self._keys = {
            n: attribute.checkpoint_key
            for n, node in enumerate(graph.nodes)
            for attribute in node.attributes
            if attribute.name == VARIABLE_VALUE and attribute.checkpoint_key in self._tensors
        }

    def weights(self) -> dict[str, Weight]:
        weights = {key: Weight(key, (object_path(key),), "") for key in self._tensors}
        paths = self._paths()
        for n, node in enumerate(self._nodes):
            for attribute in node.attributes:
                if (key := attribute.checkpoint_key) in weights:
                    is_variable = key.endswith(VARIABLE_VALUE)
                    own = [p if is_variable else f"{p}/{attribute.name}" for p in paths[n]]
                    every = tuple(dict.fromkeys([*own, object_path(key)]))
                    weights[key] = Weight(key, every, attribute.full_name if is_variable else "")
        state = [entry for n in sorted(self._optimizers) for entry in self._state(n, weights)]
        for key, role, slot, owner in state:
            weights[key] = replace(weights[key], role=role, slot=slot, owner=owner)
        return weights

    def _is_optimizer(self, n: int) -> bool:
        names = self._children[n].keys()
        markers = ({"_iterations", "_variables"}, {"iter", "decay"}, {"beta1_power", "beta2_power"})
        return bool(self._nodes[n].slot_variables) or any(marker <= names for marker in markers)

    def _paths(self) -> dict[int, list[str]]:
        """The shortest paths to each node that avoid optimizers and positional lists."""
        paths: dict[int, list[str]] = collections.defaultdict(list)
        waiting: collections.deque[tuple[tuple[int, ...], str]] = collections.deque([((0,), "")])
        while waiting and self._nodes:
            route, path = waiting.popleft()
            for name, child in self._children[route[-1]].items():
                closed = child in route or child in self._optimizers or name == "keras_api"
                if not closed and name not in _COLLECTIONS and len(paths[child]) < _MOST_PATHS:
                    paths[child].append(path + name)
                    waiting.append(((*route, child), f"{path}{name}/"))
        return paths

    def _state(
        self, optimizer: int, weights: dict[str, Weight]
    ) -> Iterator[tuple[str, Role, str, str | None]]:
        """Each variable of the optimizer; a later entry for the same key knows more."""
        held = {k: n for k, n in self._children[optimizer].items() if n not in self._optimizers}
        spellings = {*held, *(slot.slot_name for slot in self._nodes[optimizer].slot_variables)}
        trained = self._items(held.pop("_trainable_variables", None))
        for index, key in self._items(held.pop("_variables", None)).items():
            yield key, "slot" if self._tensors[key].shape else "optimizer", index, None
        for name, n in held.items():
            if n in self._keys:
                yield self._keys[n], "optimizer", name, None
            for index, key in self._items(n).items():
                if index.isdigit():
                    owner = trained.get(index) or self._owner_by_name(weights[key], weights)
                    yield key, "slot", slot_name(name, spellings), owner
                else:
                    yield key, "optimizer", index, None
        for slot in self._nodes[optimizer].slot_variables:
            if slot_key := self._keys.get(slot.slot_variable_node_id):
                owner = self._keys.get(slot.original_variable_node_id)
                yield slot_key, "slot", slot_name(slot.slot_name, spellings), owner

    def _items(self, n: int | None) -> dict[str, str]:
        """The keys of the variables that lie directly under a node."""
        children = {} if n is None else self._children[n]
        return {name: self._keys[child] for name, child in children.items() if child in self._keys}

    def _owner_by_name(self, slot: Weight, weights: dict[str, Weight]) -> str | None:
        """Keras 2 links the two only by name: `Adam/m/dense/kernel`."""
        shape = self._tensors[slot.key].shape
        found = [w for w in weights.values() if w.name and slot.name.endswith(f"/{w.name}")]
        found = [w for w in found if w.key != slot.key and "/_variables/" not in w.key]
        longest = max((len(weight.name) for weight in found), default=0)
        keys = [weight.key for weight in found if len(weight.name) == longest]
        if len(keys) > 1:
            keys = [key for key in keys if self._tensors[key].shape == shape]
        return keys[0] if len(keys) == 1 else None

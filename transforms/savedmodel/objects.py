"""The objects that Python's loader rebuilds from a TF2 SavedModel, and what each restores."""

import collections
from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject, SavedObjectGraph
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from export_pipeline.transforms.checkpoint.decoder import DECODER
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.traversal import reachable

Stored: TypeAlias = TrackableObjectGraph.TrackableObject
GENERIC = {"identifier": "_generic_user_object", "version": {"producer": 1, "min_consumer": 1}}


class Objects:
    """A SavedModel's object graph, joined with its checkpoint's.

    Attributes:
        stored: by node id, the checkpoint's record of each object that has tensors there.
    """

    def __init__(self, model: SavedModel) -> None:
        self.graph: SavedObjectGraph = model.meta_graph.object_graph_def
        self.nodes = self.graph.nodes
        checkpoint = model.checkpoint and model.checkpoint.object_graph
        self.stored: dict[int, Stored] = dict(self._pair(checkpoint)) if checkpoint else {}
        self._entries = model.checkpoint.entries.keys() if model.checkpoint else set()

    def add(self, parent: int | None = None, name: str = "", **fields: object) -> int:
        self.nodes.add(**fields)
        if parent is not None:
            self.nodes[parent].children.add(local_name=name, node_id=len(self.nodes) - 1)
        return len(self.nodes) - 1

    def child(self, parent: int, name: str) -> int | None:
        return next((c.node_id for c in self.nodes[parent].children if c.local_name == name), None)

    def variables(self) -> dict[str, int]:
        """The variable objects that restore themselves in the usual way, by checkpoint key."""
        return {
            record.attributes[0].checkpoint_key: node_id
            for node_id, record in self.stored.items()
            if self.nodes[node_id].HasField("variable") and len(record.attributes) == 1
        }

    def keys(self) -> set[str]:
        return {key for record in self.stored.values() for key in self._keys_of(record)}

    def functions(self) -> set[str]:
        return {name for node in self.nodes for name in _functions(node)}

    def remove_decoders(self) -> None:
        """Hands each weight of an earlier port back to its variable."""
        for node in self.nodes:
            for child in [c for c in node.children if c.local_name.startswith(DECODER)]:
                decoder, record = self.nodes[child.node_id], self.stored.pop(child.node_id, None)
                restores = (one.restore_function for one in decoder.saveable_objects.values())
                for variable in (i for f in restores for i in self._bound(self.nodes[f])):
                    self.nodes[variable].ClearField("children")
                    # In the first release each weight had a decoder, which kept its attribute.
                    if record and DECODER not in record.attributes[0].checkpoint_key:
                        self.stored[variable] = Stored(attributes=record.attributes[:1])
                decoder.user_object.SetInParent()
                node.children.remove(child)

    def prune(self, keys: Collection[str], callable_too: Collection[str]) -> None:
        """Keeps the signatures, what they need, the owners of `keys` and the paths to all that.

        Other functions go, except those in `callable_too` that need nothing more.
        """
        needed = set(reachable(self._roots(keys), self._needs))
        # A path that leads through a table needs the table, and one through a list just the list.
        while tables := {i for i in self._owners(needed) - needed if not _is_plain(self.nodes[i])}:
            needed = set(reachable(needed | tables, self._needs))
        owners = self._owners(needed)
        attached = set(reachable([0], lambda node_id: _held_by(self.nodes[node_id])))
        for node_id in sorted(needed & self.stored.keys() - attached):
            self.nodes[0].children.add(local_name=f"_state_{node_id}", node_id=node_id)
        extras = {
            child.node_id
            for owner in owners
            for child in self.nodes[owner].children
            if child.node_id not in needed and self._trim(child.node_id, callable_too, needed)
        }
        self.stored = {node_id: s for node_id, s in self.stored.items() if node_id in needed}
        for node_id in owners | needed:
            _forget_training(self.nodes[node_id], keep_saveables=node_id in self.stored)
        self._keep_only(sorted(needed | owners | extras))

    def checkpoint_graph(self) -> TrackableObjectGraph:
        """The checkpoint's side: the same ids, and the edges that lead to something stored."""
        graph = TrackableObjectGraph()
        useful = self._owners(self.stored) | self.stored.keys()
        for node_id, node in enumerate(self.nodes[: max(useful) + 1]):
            record = graph.nodes.add(children=[c for c in node.children if c.node_id in useful])
            record.has_checkpoint_values.value = node_id in useful
            if stored := self.stored.get(node_id):
                record.attributes.extend(stored.attributes)
                if stored.registered_saver.name:
                    record.registered_saver.CopyFrom(stored.registered_saver)
        return graph

    def _pair(self, checkpoint: TrackableObjectGraph) -> Iterator[tuple[int, Stored]]:
        """Walks both graphs together, as the loader does."""

        def children(pair: tuple[int, int]) -> list[tuple[int, int]]:
            theirs = {c.local_name: c.node_id for c in checkpoint.nodes[pair[1]].children}
            ours = self.nodes[pair[0]].children
            return [(c.node_id, theirs[c.local_name]) for c in ours if c.local_name in theirs]

        pairs = dict(reachable([(0, 0)], children, key=lambda pair: pair[0]))
        for node_id, other in list(pairs.items()):
            slots = {
                (slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
                for slot in checkpoint.nodes[other].slot_variables
            }
            for slot in self.nodes[node_id].slot_variables:
                if twin := slots.get((pairs.get(slot.original_variable_node_id), slot.slot_name)):
                    pairs.setdefault(slot.slot_variable_node_id, twin)
        for node_id, other in pairs.items():
            record = checkpoint.nodes[other]
            if record.attributes or record.registered_saver.name:
                yield (
                    node_id,
                    Stored(attributes=record.attributes, registered_saver=record.registered_saver),
                )

    def _keys_of(self, record: Stored) -> Iterator[str]:
        """A table's record says `…/table`, for `…/table-keys` and `…/table-values`."""
        for key in (attribute.checkpoint_key for attribute in record.attributes):
            longer = [] if key in self._entries else [k for k in self._entries if k.startswith(key)]
            yield from longer or [key]

    def _roots(self, keys: Collection[str]) -> Iterator[int]:
        if signatures := self.child(0, "signatures"):
            yield signatures
            yield from (child.node_id for child in self.nodes[signatures].children)
        for node_id, node in enumerate(self.nodes):
            if record := self.stored.get(node_id):
                if record.registered_saver.name or any(k in keys for k in self._keys_of(record)):
                    yield node_id
            elif node.WhichOneof("kind") in ("resource", "asset"):
                yield node_id  # the init op fills every table, and is fed every asset

    def _needs(self, node_id: int) -> Iterator[int]:
        node = self.nodes[node_id]
        yield from self._bound(node)
        yield from (dependency.node_id for dependency in node.dependencies)
        if not _is_plain(node):
            yield from (child.node_id for child in node.children)
        for saveable in node.saveable_objects.values() if node_id in self.stored else ():
            yield from (saveable.save_function, saveable.restore_function)

    def _owners(self, owned: Iterable[int]) -> set[int]:
        """The root, and each object from which a path leads to one of `owned`."""
        parents = collections.defaultdict(list)
        for node_id, node in enumerate(self.nodes):
            for child in _held_by(node):
                parents[child].append(node_id)
        holders = [parent for node_id in owned for parent in parents[node_id]]
        return {0, *reachable(holders, lambda node_id: parents[node_id] if node_id else [])}

    def _bound(self, node: SavedObject) -> list[int]:
        return [i for f in _functions(node) for i in self.graph.concrete_functions[f].bound_inputs]

    def _trim(self, node_id: int, allowed: Collection[str], needed: set[int]) -> bool:
        """Cuts a function down to the traces that come for free. Returns whether any is left."""
        node = self.nodes[node_id]
        free = [
            name
            for name in _functions(node)
            if name in allowed
            and needed.issuperset(self.graph.concrete_functions[name].bound_inputs)
        ]
        if node.HasField("function"):
            node.function.concrete_functions[:] = free
        return bool(free)

    def _keep_only(self, ids: list[int]) -> None:
        new = {old: position for position, old in enumerate(ids)}
        for old in reversed(range(len(self.nodes))):
            if old not in new:
                del self.nodes[old]
        for node in self.nodes:
            for edges in (node.children, node.dependencies):
                for position in reversed(range(len(edges))):
                    if edges[position].node_id in new:
                        edges[position].node_id = new[edges[position].node_id]
                    else:
                        del edges[position]
            for saveable in node.saveable_objects.values():
                saveable.save_function = new[saveable.save_function]
                saveable.restore_function = new[saveable.restore_function]
        for name in set(self.graph.concrete_functions) - self.functions():
            del self.graph.concrete_functions[name]
        for function in self.graph.concrete_functions.values():
            function.bound_inputs[:] = [new[old] for old in function.bound_inputs]
        self.stored = {new[old]: record for old, record in self.stored.items()}


def _functions(node: SavedObject) -> list[str]:
    if node.HasField("bare_concrete_function"):
        return [node.bare_concrete_function.concrete_function_name]
    return list(node.function.concrete_functions)


def _held_by(node: SavedObject) -> set[int]:
    """The children through which the loader restores. A function's captures are not among them."""
    is_function = node.WhichOneof("kind") in ("function", "bare_concrete_function")
    return set() if is_function else {child.node_id for child in node.children}


def _is_plain(node: SavedObject) -> bool:
    return node.HasField("user_object")


def _forget_training(node: SavedObject, keep_saveables: bool) -> None:
    """Forgets that an object was a Keras layer or an optimizer: its metadata would be stale."""
    node.ClearField("slot_variables")
    if not keep_saveables:
        node.ClearField("saveable_objects")
    identifier = node.user_object.identifier
    if identifier.startswith("_tf_keras") or "optimizer" in identifier:
        node.user_object.CopyFrom(type(node.user_object)(**GENERIC))

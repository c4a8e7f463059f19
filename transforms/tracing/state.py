"""Finds all the state that some functions use, and binds them to it in a form that can be saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.compat import late_variables, resources, tf_private
from export_pipeline.transforms.compat.owners import owner_of
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import Flows, Place, may_write
from export_pipeline.transforms.passes.effects import TABLE_FILLS
from export_pipeline.transforms.passes.servable import op_problems
from export_pipeline.transforms.tracing import tables
from export_pipeline.transforms.tracing.assets import Assets, MissingFileError
from export_pipeline.transforms.tracing.editable import (
    Editable,
    FlatFunction,
    Same,
    Supplier,
    remove_unused,
)
from export_pipeline.transforms.tracing.endpoints import CALL_IT_ONCE

LARGE_CAPTURE_BYTES = 64 * 2**10
"""From this size on, a captured tensor of numbers becomes a variable."""
LARGE_CONSTANT_BYTES = 2**20
"""The same for a constant in a function's body, such as a NumPy array, which is dearer to move."""
LARGE_ENTRIES_BYTES = 64 * 2**20
"""The same for text and for a table's entries, which gain nothing from it but room in the graph."""


@dataclass(frozen=True)
class Bound:
    """A function that captures only tracked state. It takes and gives flat lists."""

    function: FlatFunction
    suppliers: Sequence[Supplier]
    is_original: bool
    """Whether the concrete function that it came from would do just as well."""

    def __call__(self, inputs: Sequence[tf.Tensor] = ()) -> list[tf.Tensor]:
        return self.function(inputs, [supply() for supply in self.suppliers])


class CapturedState:
    """The state of the functions bound so far, each piece once, in the order of first use.

    Attributes:
        variables, resources: by the id of the handle that the user's own object has.
        constants: the variables that stand for large constants.
    """

    def __init__(self) -> None:
        self.variables: dict[int, tf.Variable] = {}
        self.resources: dict[int, Any] = {}
        self.constants: list[tf.Variable] = []
        self.assets = Assets(self._stored_strings)
        self._resolved: dict[int, tuple[tf.Tensor, Supplier]] = {}
        self._table_types: dict[int, tables.Types] = {}
        self._filled_at_load: set[int] = set()
        self._by_shared_name: dict[bytes, Any] = {}

    def bind(self, functions: Mapping[str, Editable]) -> dict[str, Bound]:
        """The keys say what each function is, for errors: "Signature 'predict'"."""
        # One function may fill a table that only another reads.
        for editable in functions.values():
            self._note_table_types(editable)
        for what, editable in functions.items():
            self._move_fills_to_load(editable, what)
        return {what: self._bind(editable, what) for what, editable in functions.items()}

    def _bind(self, editable: Editable, what: str, fills: bool = False) -> Bound:
        self._note_table_types(editable)
        self._hoist_named_state(editable, what)
        self.assets.gather(editable, what)
        for body, node in editable.nodes():
            if node.op == "Const" and node.ByteSize() >= LARGE_CONSTANT_BYTES:
                value = tf.constant(body.constant(Ref(node.name)))
                if _is_large(value, fills):
                    editable.hoist(Place(body, Ref(node.name)), value)
        suppliers = [self._supplier(capture, what, fills) for capture in editable.captures]
        is_original = not editable.edited and all(
            isinstance(supply, Same) and supply.tensor is capture
            for supply, capture in zip(suppliers, editable.captures, strict=True)
        )
        return Bound(editable.compile(), suppliers, is_original)

    def _supplier(self, capture: Any, what: str, fills: bool) -> Supplier:
        if isinstance(capture, tf.Variable):
            return capture.read_value
        if capture.dtype == tf.string and (as_assets := self.assets.stand_in(capture)):
            return as_assets
        if id(capture) not in self._resolved:
            # Noted first, since a resource's initialiser captures the resource.
            self._resolved[id(capture)] = capture, Same(capture)
            try:
                self._resolved[id(capture)] = capture, self._resolve(capture, what, fills)
            except BaseException:
                del self._resolved[id(capture)]
                raise
        return self._resolved[id(capture)][1]

    def _resolve(self, capture: tf.Tensor, what: str, fills: bool) -> Supplier:
        if capture.dtype not in (tf.resource, tf.variant):
            if not _is_large(capture, fills):
                return Same(capture)
            name = f"constant_{len(self.constants)}"
            self.constants.append(tf.Variable(capture, trainable=False, name=name))
            return self.constants[-1].read_value
        if isinstance(owner := owner_of(capture), tf.data.Dataset):
            make = self._bind(Editable.of(tf_private.dataset_function(owner)), what)
            return lambda: make()[0]
        return Same(self._track(capture, owner, what))

    def _track(self, handle: tf.Tensor, owner: Any, what: str) -> tf.Tensor:
        """Tracks a handle's owner or a stand-in for it, and returns the handle to use."""
        if isinstance(owner, tf.Variable):
            if not late_variables.is_initialized(owner):
                raise ExportError(f"{what} uses {owner.name}, which has no value. {CALL_IT_ONCE}")
            self.variables[id(handle)] = owner
            return handle
        kept = self._saveable(owner, what) if owner is not None else None
        if kept is None and (types := self._types_of(handle)):
            kept = tables.frozen_copy(handle, types) or tables.empty_table(types)
            return self._adopt(handle, kept, what)
        if kept is None:
            raise ExportError(
                f"{what} uses state that cannot be saved, such as an iterator, a queue or a "
                "variable that was deleted. Use only variables, tables and assets. If it is a "
                "summary writer, set `strip_control_dependencies: true`."
            )
        self.resources[id(handle)] = kept
        return handle

    def _saveable(self, resource: Any, what: str) -> Any:
        """The resource with its initialiser's state tracked; None if only its contents can go."""
        if resources.was_filled_while_tracing(resource):
            return None
        is_table = self._types_of(resource.resource_handle) is not None
        run = tf.function(lambda: resources.initialize(resource), autograph=False)
        editable = Editable.of(run.get_concrete_function())
        if is_table and (
            any(capture.dtype == tf.variant for capture in editable.captures)
            or op_problems(editable.program, editable.reach, what, lambda *_: None)
        ):
            return None
        try:
            fill = self._bind(editable, f"{what}, through a table,", fills=True)
        except MissingFileError:
            if not is_table:
                raise
            return None
        return resource if fill.is_original else resources.Refilled(resource, fill)

    def _adopt(self, original: tf.Tensor, table: Any, what: str) -> tf.Tensor:
        """Has a table that we made stand for the one behind `original`."""
        handle = table.resource_handle
        self._resolved[id(original)] = original, Same(handle)
        self._resolved[id(handle)] = handle, Same(handle)
        is_plain = isinstance(resources.initializer_of(table), tf.lookup.KeyValueTensorInitializer)
        self.resources[id(original)] = self._saveable(table, what) if is_plain else table
        return handle

    def _move_fills_to_load(self, editable: Editable, what: str) -> None:
        """A table that is made inside a function is filled there too, on every call."""
        for handle, body, node in list(tables.uses(editable)):
            if node.op not in TABLE_FILLS:
                continue
            owner, types = owner_of(handle), self._types_of(handle)
            is_static = owner is None or resources.was_filled_while_tracing(owner)
            captures = tables.fixed_captures(editable, body, node)
            if not is_static or not types or captures is None:
                continue
            if id(handle) not in self._resolved:
                table = tables.empty_table(types)
                captures[body.inputs(node)[0].node] = self._adopt(handle, table, what)
                fill = self._bind(editable.excerpt(body, node, captures), what, fills=True)
                resources.initializer_of(table).fill = fill
                fill()
                self._filled_at_load.add(id(handle))
            if id(handle) in self._filled_at_load:
                contents = body.inputs(node)[1:]
                body.set_inputs(node, [])
                body.set_op(node, "NoOp")
                for ref in contents:
                    remove_unused(body, ref.node)
                editable.edited = True

    def _hoist_named_state(self, editable: Editable, what: str) -> None:
        """A loaded TF1 graph has no objects for its tables and reference variables."""
        for body, node in editable.nodes():
            name = ops.attr(node, "shared_name").s if "shared_name" in node.attr else b""
            if name and node.op in (*tables.NAMED_TABLES, "VariableV2", "Variable"):
                if node.op not in tables.NAMED_TABLES:
                    _refuse_writes(editable, body, node, what)
                if name not in self._by_shared_name:
                    self._by_shared_name[name] = self._copy_of_named(node, what)
                if (capture := self._by_shared_name[name]) is not None:
                    editable.hoist(Place(body, Ref(node.name)), capture)

    def _copy_of_named(self, node: NodeDef, what: str) -> Any:
        if node.op in tables.NAMED_TABLES:
            table = tables.copy_of_named(node)
            return None if table is None else self._adopt(table.resource_handle, table, what)
        variable = tf.Variable(_value_of_reference(node), name=node.name)
        self.variables[id(variable.handle)] = variable
        return variable

    def _note_table_types(self, editable: Editable) -> None:
        for handle, _, node in tables.uses(editable):
            if types := tables.types_of(node):
                self._table_types[id(handle)] = types

    def _types_of(self, handle: tf.Tensor) -> tables.Types | None:
        """None unless it is a table."""
        if types := self._table_types.get(id(handle)):
            return types
        owner = owner_of(handle)
        return (owner.key_dtype, owner.value_dtype) if hasattr(owner, "value_dtype") else None

    def _stored_strings(self, handle: tf.Tensor) -> np.ndarray | None:
        owner, types = owner_of(handle), self._types_of(handle)
        if isinstance(owner, tf.Variable) and owner.dtype == tf.string:
            return np.array(owner.numpy(), object)
        pairs = tables.entries(handle, types) if types and types[1] == tf.string else None
        return pairs[1] if pairs else None


def refuse_unservable(functions: Mapping[str, Editable]) -> None:
    """Done before saving, while the user's source lines are still known."""
    found = [
        problem
        for what, editable in functions.items()
        for problem in op_problems(editable.program, editable.reach, what, editable.source_line)
    ]
    if found:
        raise ExportError("\n".join(found))


def _is_large(tensor: tf.Tensor, fills: bool) -> bool:
    if tensor.dtype == tf.string:
        return (
            int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))) >= LARGE_ENTRIES_BYTES
        )
    size = tensor.shape.num_elements() * tensor.dtype.size
    return not tensor.dtype.is_quantized and size >= (
        LARGE_ENTRIES_BYTES if fills else LARGE_CAPTURE_BYTES
    )


def _value_of_reference(node: NodeDef) -> tf.Tensor:
    @tf.function(autograph=False)
    def read() -> tf.Tensor:  # Reference variables exist only in graphs.
        attrs = {name: ops.attr(node, name).s for name in ("shared_name", "container")}
        shape, dtype = tf.TensorShape(node.attr["shape"].shape), node.attr["dtype"].type
        return tf.identity(tf.raw_ops.VariableV2(shape=shape, dtype=dtype, **attrs))

    return read()


def _refuse_writes(editable: Editable, body: Body, node: NodeDef, what: str) -> None:
    flow = Flows(editable.program, editable.reach).follow(body, Ref(node.name))
    if any(may_write(editable.program, use) for use in flow.uses):
        raise ExportError(
            f"{what} writes to {node.name}, a reference variable of a loaded TF1 model, which a "
            "tf.function cannot keep. Give that SavedModel itself as the source."
        )

"""A tf.Transform's saved function, in its TF1 or TF2 form, and the parts of it that are needed."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat.tf_private import call_flat
from export_pipeline.transforms.errors import ExportError, Refused, brief
from export_pipeline.transforms.graph.program import Program
from export_pipeline.transforms.passes import files
from export_pipeline.transforms.runtime.confine import load_for_saving
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.traversal import reachable

Features = Mapping[str, Any]
"""Dense, sparse or ragged tensors, by name."""

_TF1_SIGNATURE = "transform_signature"


def _parts(features: Any) -> list[tf.Tensor]:
    return tf.nest.flatten(features, expand_composites=True)


class Transform:
    """`inputs` and `outputs` are tensors of its graph, by feature name."""

    def __init__(self, folder: Path) -> None:
        saved = SavedModel(folder)
        try:
            self.root = load_for_saving(folder)
        except Refused:
            raise
        except Exception as error:  # Old and damaged models raise nearly every type here.
            raise ExportError(f"The transform {folder} does not load: {brief(error)}") from error
        if _TF1_SIGNATURE in saved.signatures:
            self._function, self.inputs = _tf1_function(self.root, saved.signatures[_TF1_SIGNATURE])
        elif hasattr(self.root, "transform_fn"):
            self._function, self.inputs = _tf2_function(self.root.transform_fn)
        else:
            raise ExportError(
                f"{folder} is a model, not a tf.Transform output. Make it the `source`."
            )
        graph = self._function.graph
        self.outputs = tf.nest.pack_sequence_as(
            graph.structured_outputs, graph.outputs, expand_composites=True
        )

    def needs(self, outputs: Iterable[str]) -> list[str]:
        """The raw features whose values go into these outputs."""
        reached = _ancestors(part.op for name in outputs for part in _parts(self.outputs[name]))
        return sorted(
            name for name, raw in self.inputs.items() if any(p.op in reached for p in _parts(raw))
        )

    def looks_up(self, output: str) -> bool:
        """Whether an output holds whole numbers that a table has a part in."""
        reached = _ancestors(part.op for part in _parts(self.outputs[output]))
        has_table = any(tensor.dtype == tf.resource for op in reached for tensor in op.outputs)
        return has_table and self.outputs[output].dtype.is_integer

    def uses_files(self, output: str) -> bool:
        """Whether computing an output may read or write a file."""
        program = Program(tf.compat.v1.MetaGraphDef(graph_def=self._function.graph.as_graph_def()))
        reach = program.reach(part.op.name for part in _parts(self.outputs[output]))
        return any(files.uses_files(*one) for one in program.nodes(reach))

    def whole(self, raw: Features) -> Features:
        """Runs the function as it was saved, on all of its inputs."""
        given = _parts({name: raw[name] for name in self.inputs})
        results = call_flat(self._function, given, self._function.captured_inputs)
        return tf.nest.pack_sequence_as(self.outputs, results, expand_composites=True)

    def pruned(self, outputs: Collection[str]) -> Callable[[Features], Features]:
        """A function of only `needs(outputs)`. Checks and look-ups on other inputs are cut away."""
        graph = self._function.graph
        needed = {name: self.inputs[name] for name in self.needs(outputs)}
        wanted = {name: self.outputs[name] for name in outputs}
        unfed = [raw for name, raw in self.inputs.items() if name not in needed]
        definition = _without_descendants(graph, [part.op for part in _parts(unfed)])
        kept = _node_ancestors(definition, [part.op.name for part in _parts(wanted)])
        captures = [(outer, inner) for outer, inner in graph.captures if inner.op.name in kept]
        copy = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, name=""), [])
        feeds = [*_parts(needed), *(inner for _, inner in captures)]
        function = copy.prune(
            *([copy.graph.get_tensor_by_name(t.name) for t in ts] for ts in (feeds, _parts(wanted)))
        )

        def apply(raw: Features) -> Features:
            given = _parts({name: raw[name] for name in needed})
            results = function(*given, *(outer for outer, _ in captures))
            shaped = map(tf.ensure_shape, results, (part.shape for part in _parts(wanted)))
            return tf.nest.pack_sequence_as(wanted, list(shaped), expand_composites=True)

        return apply


def _tf1_function(root: Any, signature: Any) -> tuple[Any, dict[str, Any]]:
    structure = _tensors_of(root.graph, signature.inputs)
    function = root.prune(_parts(structure), _tensors_of(root.graph, signature.outputs))
    fed = function.inputs[: len(_parts(structure))]
    return function, tf.nest.pack_sequence_as(structure, fed, expand_composites=True)


def _tensors_of(graph: tf.Graph, infos: Mapping[str, Any]) -> dict[str, Any]:
    with graph.as_default():
        return {
            name: tf.compat.v1.saved_model.get_tensor_from_tensor_info(info, graph)
            for name, info in infos.items()
        }


def _tf2_function(saved: Any) -> tuple[Any, dict[str, Any]]:
    function = saved.concrete_functions[0] if hasattr(saved, "concrete_functions") else saved
    (specs,), _ = function.structured_input_signature
    fed = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    return function, dict(tf.nest.pack_sequence_as(specs, fed, expand_composites=True))


def _ancestors(operations: Iterable[tf.Operation]) -> set[tf.Operation]:
    """Through values only: a tf.function ties every output to every look-up by control edges."""
    return set(reachable(operations, lambda op: (tensor.op for tensor in op.inputs)))


def _without_descendants(graph: tf.Graph, roots: list[tf.Operation]) -> Any:
    """The graph's definition, less every op that takes a value from `roots`."""
    dropped = reachable(roots, lambda op: (use for out in op.outputs for use in out.consumers()))
    names, definition = {op.name for op in dropped}, graph.as_graph_def()
    nodes = [node for node in definition.node if node.name not in names]
    for node in nodes:
        node.input[:] = [name for name in node.input if name.removeprefix("^") not in names]
    return tf.compat.v1.GraphDef(
        node=nodes, library=definition.library, versions=definition.versions
    )


def _node_ancestors(definition: Any, names: list[str]) -> set[str]:
    return {node.name for node in tf.compat.v1.graph_util.extract_sub_graph(definition, names).node}

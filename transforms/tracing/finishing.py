"""Puts right, on the protos, what `tf.saved_model.save` cannot be told."""

import keyword
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.signatures import python_functions, rekey

_NAMED_TWINS = {
    "AnonymousHashTable": "HashTableV2",
    "AnonymousMutableHashTable": "MutableHashTableV2",
    "AnonymousMutableHashTableOfTensors": "MutableHashTableOfTensorsV2",
    "AnonymousMutableDenseHashTable": "MutableDenseHashTableV2",
}


def provisional_names(names: Collection[str]) -> dict[str, str]:
    """Names that are valid for a node and for a Python argument, and sort as the real ones do."""
    return {name: f"input_{rank:06}" for rank, name in enumerate(sorted(names))}


def name_inputs(model: SavedModel, inputs: Mapping[str, Collection[str]]) -> None:
    """Swaps provisional input names for the real ones, which may be any text, for both loaders."""
    objects = model.meta_graph.object_graph_def
    for signature, function in python_functions(model).items():
        real = {made: name for name, made in provisional_names(inputs[signature]).items()}
        saved = objects.concrete_functions[function.concrete_function_name]
        keywords = saved.canonicalized_input_signature.tuple_value.values[1].dict_value.fields
        rekey(model.signatures[signature].inputs, real)
        rekey(keywords, real)
        for name, value in keywords.items():
            value.tensor_spec_value.name = name
        function.argument_keywords[:] = [real[name] for name in function.argument_keywords]
        if all(name.isidentifier() and not keyword.iskeyword(name) for name in real.values()):
            for part in function.function_spec.fullargspec.named_tuple_value.values:
                for name in part.value.list_value.values if part.key == "kwonlyargs" else ():
                    name.string_value = real[name.string_value]
        else:
            function.ClearField("function_spec")


def name_anonymous_tables(model: SavedModel) -> None:
    """In the C++ loader an anonymous table would be made anew, and empty, for every request."""
    program = model.program
    called = [f for node in program.top.nodes.values() for f in program.functions_of(node)]
    creators = [f for f in called if [f.dtype(ref) for ref in f.returns] == [tf.resource]]
    nodes = [node for body in (program.top, *creators) for node in body.nodes.values()]
    for number, node in enumerate(node for node in nodes if node.op in _NAMED_TWINS):
        node.op = _NAMED_TWINS[node.op]
        node.attr["shared_name"].s = b"anonymous_table_%d" % number


def forget_paths(model: SavedModel, paths: Collection[str]) -> None:
    """Takes the assets' original paths out of the graph, and proves that none is left."""
    names: dict[bytes, bytes] = {}
    for _, node in model.program.nodes():
        if node.op == "HashTableV2" and (name := node.attr["shared_name"]).s:
            # TensorFlow names a table after its file, or at random.
            name.s = names.setdefault(name.s, b"hash_table_%d" % len(names))
    forms = [*paths, *(str(Path(path).absolute()) for path in paths)]
    originals = {os.fsencode(form) for form in forms if "/" in form}
    for _, node in model.program.nodes(model.serving_reach()) if originals else ():
        for value in node.attr.values():
            for text in originals.intersection([value.s, *value.list.s, *value.tensor.string_val]):
                raise ExportError(
                    f"The graph still names {os.fsdecode(text)} (in node {node.name!r}), a path "
                    "that a server will not have. Use one tf.saved_model.Asset in every place."
                )

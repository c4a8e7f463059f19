"""Makes a SavedModel of a frozen graph, and finds its inputs and outputs. No op is run."""

import json
import re
from pathlib import Path

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as SavedModelProto

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.extensions import register_ops
from export_pipeline.transforms.graph.flow import VARIABLES
from export_pipeline.transforms.graph.program import Program
from export_pipeline.transforms.samples.decoding import read_text
from export_pipeline.transforms.savedmodel.model import INIT_COLLECTIONS, MAX_PROTO_BYTES
from export_pipeline.transforms.sources.meta_graph import set_signatures
from export_pipeline.transforms.sources.source import Signatures
from export_pipeline.transforms.text import SHOWN, listing

_DEFAULT = "serving_default"
_FUNCTION_RESULT = re.compile(r"Identity(_\d+)?")
_FILLS_A_TABLE = ("InitializeTable", "LookupTableImport")


def saved_model_from_graph(
    file: Path, is_binary: bool, signatures: Signatures | None, folder: Path, *, guessing: bool
) -> None:
    proto = SavedModelProto(saved_model_schema_version=1)
    meta_graph = proto.meta_graphs.add()
    _parse(file, is_binary, meta_graph.graph_def)
    program = Program(meta_graph)
    top = program.top
    register_ops(node.op for _, node in program.nodes())
    if missing := top.ancestors(top.nodes) - top.nodes.keys():
        raise ExportError(f"{file} is cut short: it has no node {min(missing)!r}. Copy it again.")
    _note_shapes(top, meta_graph.graph_def)
    named = dict(signatures or {_DEFAULT: _DEFAULT})
    for name, given in named.items():
        if isinstance(given, str) and given != _DEFAULT:
            raise ExportError(f"{file} has no signature {given!r}. {_how_to_name(top)}")
        if isinstance(given, str):
            named[name] = _signature(top, _ends(top) if guessing else _outputs(top, file))
    serving = top.ancestors(set_signatures(program, named, file))
    if variables := sorted(name for name in serving if top.nodes[name].op in VARIABLES):
        raise ExportError(
            f"{file} is not frozen: it holds no values for {listing(variables, 3)}. Give the "
            "checkpoint that was saved with it, or freeze it first."
        )
    fills = [
        name
        for name, node in top.nodes.items()
        if node.op.startswith(_FILLS_A_TABLE) and top.inputs(node)[0].node in serving
    ]
    if fills:
        init = top.add("NoOp", "init_for_serving", after=fills).node
        meta_graph.collection_def[INIT_COLLECTIONS[0]].node_list.value.append(init)
        serving.add(init)
    kept = program.reach(serving)
    top.remove(top.nodes.keys() - kept.top)
    program.remove_functions(program.functions.keys() - kept.functions)
    (folder / "variables").mkdir(parents=True)
    (folder / "saved_model.pb").write_bytes(proto.SerializeToString(deterministic=True))


def _parse(file: Path, is_binary: bool, graph: GraphDef) -> None:
    if file.stat().st_size > MAX_PROTO_BYTES:
        raise ExportError(f"{file} is over 2 GB, which no loader reads.")
    try:
        if is_binary:
            graph.ParseFromString(file.read_bytes())
        else:
            text_format.Parse(read_text(file, MAX_PROTO_BYTES), graph)
    except (message.DecodeError, text_format.ParseError) as error:
        raise ExportError(
            f"{file} is cut short or damaged ({str(error)[:200]}). Copy it again."
        ) from error


def _note_shapes(top: Body, graph: GraphDef) -> None:
    """Freezing often strips the shapes. A graph that TensorFlow rejects is left to the gate."""
    with tf.Graph().as_default() as imported:
        try:
            tf.import_graph_def(graph, name="")
        except (ValueError, tf.errors.OpError):
            return
    for name, node in top.nodes.items():
        if outputs := imported.get_operation_by_name(name).outputs:
            shapes = node.attr["_output_shapes"].list
            del shapes.shape[:]
            shapes.shape.extend(output.shape.as_proto() for output in outputs)


def _ends(top: Body) -> list[Ref]:
    """The tensors of nodes that nothing reads, and that depend on a placeholder."""
    read = {Ref.parse(name).node for node in top.nodes.values() for name in node.input}
    unread = [node for node in top.nodes.values() if node.input and node.name not in read]
    return [
        Ref(node.name, output)
        for node in unread
        if _placeholders(top, [node.name])
        for output in range(len(top.output_slots(node)))
    ]


def _outputs(top: Body, file: Path) -> list[Ref]:
    """The only end, or all the results of a frozen `tf.function`."""
    ends = _ends(top)
    if len(ends) == 1 or (ends and all(_FUNCTION_RESULT.fullmatch(end.node) for end in ends)):
        return ends
    found = f"{len(ends)} ends" if ends else "no end that depends on a placeholder"
    raise ExportError(f"{file} has {found}, so its signature is not known. {_how_to_name(top)}")


def _placeholders(top: Body, outputs: list[str]) -> list[str]:
    return sorted(name for name in top.ancestors(outputs) if top.nodes[name].op == "Placeholder")


def _signature(top: Body, outputs: list[Ref]) -> dict[str, dict[str, str]]:
    inputs = _placeholders(top, [ref.node for ref in outputs])
    return {
        "inputs": {name: f"{name}:0" for name in inputs},
        "outputs": {ref.node + f"_{ref.output}" * bool(ref.output): str(ref) for ref in outputs},
    }


def _how_to_name(top: Body) -> str:
    example = {"inputs": {"x": "NODE:0"}, "outputs": {"y": "NODE:0"}}
    tensors = _signature(top, ends[:SHOWN]) if (ends := _ends(top)) else example
    return f"Name the tensors to serve, as in `signatures: {json.dumps({_DEFAULT: tensors})}`."

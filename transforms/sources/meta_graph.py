"""Makes a SavedModel of a TF1 checkpoint and its `.meta` graph. No weight is read or copied."""

import re
from pathlib import Path

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as SavedModelProto

from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.flow import VARIABLES
from export_pipeline.transforms.graph.program import Program
from export_pipeline.transforms.savedmodel.model import (
    CHECKPOINT,
    MAX_PROTO_BYTES,
    SERVE,
    TABLE_INITIALIZERS,
)
from export_pipeline.transforms.savedmodel.writing import link_file
from export_pipeline.transforms.sources.source import Signatures, Source
from export_pipeline.transforms.text import suggestion
from export_pipeline.transforms.traversal import reachable

_VARIABLE_COLLECTIONS = ("variables", "trainable_variables", "local_variables")
_SHOWN = 8
_ABSOLUTE_PATH = re.compile(rb"""(^|[_'":])(/[\w.@ -]+){2}|^\w+://|^[A-Za-z]:\\""")


def meta_file(prefix: Path) -> Path:
    return Path(f"{prefix}.meta")


def read_meta_graph(file: Path) -> MetaGraphDef:
    """In binary or as text."""
    if file.stat().st_size > MAX_PROTO_BYTES:
        raise ExportError(f"{file} is over 2 GB, which no loader reads.")
    content = file.read_bytes()
    try:
        try:
            return MetaGraphDef.FromString(content)
        except message.DecodeError:
            return text_format.Parse(content.decode(), MetaGraphDef())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise ExportError(f"{file} is cut short or damaged. Copy it again.") from error


def saved_model_from_meta(source: Source, signatures: Signatures, folder: Path) -> None:
    """Writes a SavedModel with these signatures, and without the graph's training ops."""
    Checkpoint(source.path)  # So that damage is reported under the user's own file names.
    file = meta_file(source.path)
    proto = SavedModelProto(saved_model_schema_version=1, meta_graphs=[_parse(file)])
    program = Program(proto.meta_graphs[0])
    _keep_only(program, set_signatures(program, signatures, file))
    (folder / CHECKPOINT).parent.mkdir(parents=True)
    for part in source.files:
        if part != file:
            link_file(part, Path(f"{folder / CHECKPOINT}{part.suffix}"))
    (folder / "saved_model.pb").write_bytes(proto.SerializeToString(deterministic=True))


def set_signatures(program: Program, signatures: Signatures, file: Path) -> set[str]:
    """Makes a graph one to serve, by the names of its tensors. Returns the nodes that they need."""
    top, meta_graph = program.top, program.meta_graph
    meta_graph.ClearField("signature_def")
    meta_graph.meta_info_def.tags[:] = [SERVE]
    for name, tensors in signatures.items():
        if not tensors["outputs"]:
            raise ExportError(f"The signature {name!r} has no outputs. Name at least one tensor.")
        signature = meta_graph.signature_def[name]
        signature.method_name = tf.saved_model.PREDICT_METHOD_NAME
        for key, tensor in tensors["inputs"].items():
            signature.inputs[key].CopyFrom(_input(top, tensor, file))
        for key, tensor in tensors["outputs"].items():
            signature.outputs[key].CopyFrom(_describe(top, _find(top, tensor, file)))
    return set().union(*(_checked_roots(program, name) for name in signatures))


def placeholders_in(prefix: Path) -> list[str]:
    """The tensors that the graph expects to be fed, to help whoever writes its signature."""
    nodes = _parse(meta_file(prefix)).graph_def.node
    return [f"{node.name}:0" for node in nodes if node.op == "Placeholder"][:_SHOWN]


def holds_paths(prefix: Path) -> bool:
    """Whether the graph names files by absolute paths, as tables and input pipelines do."""
    for _, node in Program(_parse(meta_file(prefix))).nodes():
        for value in node.attr.values():
            texts = (value.s, *value.list.s, *value.tensor.string_val)
            if any(_ABSOLUTE_PATH.search(text) for text in texts if b".ATTRIBUTES" not in text):
                return True
    return False


def _parse(file: Path) -> MetaGraphDef:
    if not file.is_file():
        raise ExportError(
            f"{file} is missing, so there is no graph for `signatures` to name tensors of. Write a "
            "builder that makes the model, and load the checkpoint with `weights: [restore: ...]`."
        )
    meta_graph = read_meta_graph(file)
    if not meta_graph.saver_def.restore_op_name:
        raise ExportError(f"{file} is cut short, or its graph has no Saver to restore it with.")
    return meta_graph


def _find(top: Body, name: str, file: Path) -> Ref:
    node, _, output = name.strip().partition(":")
    if node not in top.nodes or not (output or "0").isdecimal():
        hint = suggestion(name.strip(), (f"{other}:0" for other in top.nodes), "Write NODE:0.")
        raise ExportError(f"{file} has no tensor {name!r}. {hint}")
    ref, count = Ref(node, int(output or 0)), len(top.output_slots(top.nodes[node]))
    if ref.output >= count:
        op = top.nodes[node].op
        problem = f"has {count} outputs" if ops.registered(op) else "is not registered"
        raise ExportError(f"{file} has no tensor {name!r}: its op, {op}, {problem}.")
    return ref


def _describe(top: Body, ref: Ref) -> TensorInfo:
    node = top.nodes[ref.node]
    if shapes := top.shape_records(ref):
        shape = shapes[0]
    else:
        shape = ops.attr(node, "shape").shape if "shape" in node.attr else {"unknown_rank": True}
    dtype = top.dtype(ref)
    assert dtype
    if node.op in VARIABLES:  # Python's loader cannot return a reference.
        op, attr = ("ReadVariableOp", "dtype") if dtype == tf.resource else ("Identity", "T")
        dtype = tf.as_dtype(node.attr["dtype"].type)
        shape = node.attr["shape"].shape
        ref = top.add(op, f"{ref.node}/value", [ref], **{attr: dtype})
    return TensorInfo(name=str(ref), dtype=dtype.as_datatype_enum, tensor_shape=shape)


def _input(top: Body, name: str, file: Path) -> TensorInfo:
    """A tensor in the midst of the graph, such as an input pipeline's, becomes a placeholder."""
    ref = _find(top, name, file)
    info = _describe(top, ref)
    if top.nodes[ref.node].op.startswith("Placeholder"):
        return info
    fed = f"{ref.node}/fed_{ref.output}"
    if fed not in top.nodes:
        shape = tf.TensorShape(info.tensor_shape)
        top.redirect(ref, top.add("Placeholder", fed, dtype=tf.as_dtype(info.dtype), shape=shape))
    info.name = f"{fed}:0"
    return info


def _checked_roots(program: Program, name: str) -> set[str]:
    top, signature = program.top, program.meta_graph.signature_def[name]
    fed = {Ref.parse(info.name).node for info in signature.inputs.values()}
    outputs = [Ref.parse(info.name).node for info in signature.outputs.values()]

    def sources(name: str) -> list[str]:
        is_computed = name in top.nodes and name not in fed
        return [Ref.parse(source).node for source in top.nodes[name].input] if is_computed else []

    needed = fed | (top.nodes.keys() & reachable(outputs, sources))
    if unfed := sorted(node for node in needed - fed if top.nodes[node].op == "Placeholder"):
        raise ExportError(
            f"The outputs of the signature {name!r} also need "
            f"{', '.join(f'{node}:0' for node in unfed[:_SHOWN])}. Add them to its inputs."
        )
    return needed


def _keep_only(program: Program, serving: set[str]) -> None:
    """Keeps what serves, saves and restores. Training ops may no longer even be registered."""
    top, meta_graph = program.top, program.meta_graph
    collections = meta_graph.collection_def
    serving = top.ancestors(serving)
    init = [
        name
        for name in (Ref.parse(n).node for n in collections[TABLE_INITIALIZERS].node_list.value)
        if top.inputs(top.nodes[name]) and top.inputs(top.nodes[name])[0].node in serving
    ]
    local = map(VariableDef.FromString, collections["local_variables"].bytes_list.value)
    init += [
        Ref.parse(v.initializer_name).node
        for v in local
        if Ref.parse(v.variable_name).node in serving
    ]
    saver = meta_graph.saver_def
    roots = [saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name]
    roots.append(init_op := top.add("NoOp", "init_for_serving", after=init).node)
    for key in list(collections):
        if key not in _VARIABLE_COLLECTIONS or not collections[key].bytes_list.value:
            del collections[key]
            continue
        for variable in map(VariableDef.FromString, collections[key].bytes_list.value):
            roots += [variable.variable_name, variable.snapshot_name, variable.initializer_name]
    collections["saved_model_main_op"].node_list.value.append(init_op)
    kept = program.reach([*serving, *(Ref.parse(root).node for root in roots)])
    top.remove(top.nodes.keys() - kept.top)
    program.remove_functions(program.functions.keys() - kept.functions)
    meta_graph.meta_info_def.ClearField("stripped_op_list")

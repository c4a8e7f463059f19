"""Finds what TensorFlow Serving could not run."""

import contextlib
from collections.abc import Callable, Iterator

from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_debug_info_pb2 import GraphDebugInfo
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph.body import Body
from export_pipeline.transforms.graph.extensions import extension_of
from export_pipeline.transforms.graph.program import Program, Reach
from export_pipeline.transforms.passes.builds import ONEDNN_OPS
from export_pipeline.transforms.passes.files import literal_paths, path_attribute, writes
from export_pipeline.transforms.passes.kernels import REWRITTEN, has_kernel
from export_pipeline.transforms.passes.xla import compiled_functions
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.user_code.functions import is_users

_PYTHON_OPS = {
    "EagerPyFunc": "tf.py_function",
    "PyFunc": "tf.numpy_function (or py_func)",
    "PyFuncStateless": "tf.numpy_function (or py_func)",
}
_SHOWN_PATHS = 3

SourceLine = Callable[[Body, NodeDef], str | None]


def problems(model: SavedModel) -> list[str]:
    """Why no server could run the model's signatures or load it; empty if one can."""
    program, source_line = model.program, _source_lines(model)
    found: list[str] = []
    for name in model.signatures:
        what, reach = f"Signature {name!r}", model.reach(name)
        found += op_problems(program, reach, what, source_line)
        found += _file_problems(program, reach, what, fed=set())
    init = program.reach(model.init_nodes)
    # A loader gives the assets' real paths to the init op, and never to a request.
    fed = set(model.asset_nodes)
    found += op_problems(program, init, "Loading the model", source_line)
    found += _file_problems(program, init, "Loading the model", fed)
    return list(dict.fromkeys(found))


def op_problems(program: Program, within: Reach, what: str, source_line: SourceLine) -> list[str]:
    """A sentence about `what` for each op that it needs and that no server has."""
    compiled = compiled_functions(program, within)
    found: dict[str, str] = {}
    for body, node in program.nodes(within):
        if problem := _op_problem(program, node, body.name in compiled):
            line = source_line(body, node)
            where = f"at {line}" if line else f"in node {node.name!r}"
            found.setdefault(f"{node.op} {line}", f"{what} {problem[0]} {where}. {problem[1]}")
    return list(found.values())


def users_line(info: GraphDebugInfo, body: Body, node: NodeDef) -> str | None:
    """The innermost line of the user's code on the stack that made a node."""
    keys = (f"{node.name}@{body.name}", node.name)
    ids = [info.name_to_trace_id[key] for key in keys if key in info.name_to_trace_id]
    traces = [info.traces_by_id[n] for n in ids] + [
        info.traces[k] for k in keys if k in info.traces
    ]
    for trace in traces:
        frames = [*trace.file_line_cols, *(info.frames_by_id[n] for n in trace.frame_id)]
        for frame in reversed(frames):
            file = info.files[frame.file_index] if 0 <= frame.file_index < len(info.files) else "<"
            if is_users(file) and "site-packages" not in file:
                return f"{file}:{frame.line}"
    return None


def _op_problem(program: Program, node: NodeDef, compiled: bool) -> tuple[str, str] | None:
    if node.op in _PYTHON_OPS:
        return (
            f"calls {_PYTHON_OPS[node.op]}, the op {node.op},",
            "A server has no Python: write that step with TensorFlow ops.",
        )
    if (
        node.op in program.functions
        or node.op in (*REWRITTEN, *ONEDNN_OPS)
        or extension_of(node.op)
    ):
        return None
    if program.op_def(node.op) is None:
        return (
            f"uses the op {node.op}, which is not registered in TensorFlow or Serving,",
            "Replace it with standard ops and export the model again from its code.",
        )
    if not compiled and not has_kernel(node, "CPU", "GPU"):
        return (
            f"uses the op {node.op}, which has no kernel for its types on CPU or GPU,",
            "Use another op or dtype, and export the model again from its code.",
        )
    return None


def _file_problems(program: Program, within: Reach, what: str, fed: set[str]) -> Iterator[str]:
    for op in sorted({node.op for body, node in program.nodes(within) if writes(body, node)}):
        yield (
            f"{what} writes a file (the op {op}). We never run that, so nothing shows that a "
            "server could. `strip_control_dependencies: true` drops writes that feed no output, "
            "and `signatures` leaves a signature out."
        )
    reads = [
        (literal.reader, literal.paths)
        for literal in literal_paths(program, within)
        if literal.place.body.function
        or not fed & program.top.ancestors([literal.place.ref.node], controls=False)
    ]
    reads += [(node, [path]) for _, node in program.nodes(within) if (path := path_attribute(node))]
    for reader, paths in reads:
        if paths:
            yield (
                f"{what} reads {', '.join(paths[:_SHOWN_PATHS])} by its literal path (the op "
                f"{reader.op}), and a server will not have that file. Export the model from a "
                "builder, or hold the file in a tf.saved_model.Asset."
            )


def _source_lines(model: SavedModel) -> SourceLine:
    info = GraphDebugInfo()
    with contextlib.suppress(OSError, DecodeError):  # Few models have this file.
        info.ParseFromString((model.folder / "debug/saved_model_debug_info.pb").read_bytes())
    return lambda body, node: users_line(info, body, node)

"""Removes the marks that have XLA compile a function. The stock server refuses to compile.

Left alone: the marks on a function with an op, at any depth, that fails or differs without XLA.
"""

from typing import Any

from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph.program import Program, Reach
from export_pipeline.transforms.passes.contract import Changes
from export_pipeline.transforms.passes.kernels import lacks_cpu_kernel
from export_pipeline.transforms.savedmodel.model import SavedModel

MARK = "_XlaMustCompile"
_SCOPE_MARKS = ("_XlaCompile", "_XlaScope", "_XlaSeparateCompiledGradients")
# From the same seed, XLA draws other numbers than TensorFlow's own kernels.
_SEEDED = ("StatelessRandom", "StatelessTruncated", "StatelessMultinomial", "StatelessShuffle")


def remove_marks(model: SavedModel) -> Changes:
    """Returns a record of each function that is no longer compiled."""
    program = model.program
    marked = _marked_functions(program)
    freed = {name for name in marked if not _op_for_xla(program, program.reach([], [name]))}
    for _, node in program.nodes():
        called = {function.name for function in program.functions_of(node)}
        for key in (*_SCOPE_MARKS, *([MARK] if called & freed else ())):
            node.attr.pop(key, None)
    for body in program.functions.values():
        assert body.function
        for key in (*_SCOPE_MARKS, *((MARK, "_noinline") if body.name in freed else ())):
            body.function.attr.pop(key, None)
    for saved in model.meta_graph.object_graph_def.nodes:
        if freed.intersection(saved.function.concrete_functions):
            saved.function.function_spec.ClearField("jit_compile")
    return [{"function": name} for name in sorted(freed)]


def ops_for_xla(model: SavedModel) -> dict[str, str]:
    """The signatures that cannot do without XLA, each with an op that is the reason."""
    found = {name: _op_for_xla(model.program, model.reach(name)) for name in model.signatures}
    return {name: op for name, op in found.items() if op}


def xla_advice(signature: str, op: str) -> str:
    return (
        f"Signature {signature!r} needs XLA for its {op}, and the stock server has XLA off. "
        "Start the server with --xla_cpu_compilation_enabled=true."
    )


def compiled_functions(program: Program, within: Reach) -> frozenset[str]:
    """The functions that run under `jit_compile`, where XLA's own kernels apply."""
    return program.reach([], _marked_functions(program, within)).functions


def _op_for_xla(program: Program, within: Reach) -> str | None:
    compiled = compiled_functions(program, within)
    for body, node in program.nodes(within):
        # XLA's own ops compile themselves wherever they stand.
        if node.op.startswith("Xla") or (body.name in compiled and _differs_without_xla(node)):
            return node.op
    return None


def _differs_without_xla(node: NodeDef) -> bool:
    is_seeded = node.op.startswith(_SEEDED)
    return is_seeded or (lacks_cpu_kernel(node) and not node.op.startswith("Cudnn"))


def _marked_functions(program: Program, within: Reach | None = None) -> set[str]:
    """The mark may be on a function, or on a call of it."""
    calls = [node for _, node in program.nodes(within) if _is_marked(node)]
    names = within.functions if within else program.functions
    return {function.name for call in calls for function in program.functions_of(call)} | {
        name for name in names if _is_marked(program.functions[name].function)
    }


def _is_marked(proto: Any) -> bool:
    return MARK in proto.attr and proto.attr[MARK].b

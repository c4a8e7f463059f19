"""Finds what a server could run, but only with a GPU or a package that this host may lack."""

from collections.abc import Iterable

import tensorflow as tf

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.graph.alternatives import swappable_functions
from export_pipeline.transforms.graph.extensions import extension_of
from export_pipeline.transforms.graph.program import Program
from export_pipeline.transforms.passes.builds import require_on_host
from export_pipeline.transforms.passes.kernels import lacks_cpu_kernel
from export_pipeline.transforms.passes.xla import compiled_functions
from export_pipeline.transforms.savedmodel.model import SavedModel

_UNCHECKED = "or set `verify: none` to publish it unchecked."


def gpu_needs(model: SavedModel, signatures: Iterable[str]) -> list[str]:
    """A sentence for each of these signatures that no CPU can run."""
    program, found = model.program, []
    optional = _chosen_by_device(program)
    for name in signatures:
        reach = model.reach(name)
        compiled = compiled_functions(program, reach)
        needy = {
            node.op
            for body, node in program.nodes(reach)
            if body.name not in optional
            and (body.name not in compiled or node.op.startswith("Cudnn"))
            and lacks_cpu_kernel(node)
        }
        if needy:
            found.append(
                f"Signature {name!r} needs a GPU: there is no CPU kernel for its "
                f"{', '.join(sorted(needy))}."
            )
    return found


def refuse_unrunnable(model: SavedModel, signatures: Iterable[str]) -> None:
    """Raises `Refused` if this host cannot run these signatures, whatever the inputs."""
    program, names = model.program, [name for name in signatures if name in model.signatures]
    needed = program.reach([*model.reach(*names).top, *model.init_nodes])
    used = {node.op for _, node in program.nodes(needed)}
    require_on_host(used, "The model uses", "export the model that it was ported from")
    for op in sorted(used):
        if not program.op_def(op) and (extension := extension_of(op)):
            raise Refused(
                f"The model uses {op}, an op of {extension.title}. The stock server has it, but "
                f"here it is missing, so the model cannot be run. {extension.how_to_get}, "
                f"{_UNCHECKED}"
            )
    if (needs := gpu_needs(model, names)) and not tf.config.list_physical_devices("GPU"):
        raise Refused(
            f"{' '.join(needs)} Neither this host nor a CPU server can run it. Save the model "
            "again with no GPU in sight (for a Keras RNN, with use_cudnn=False), or leave that "
            "signature out of `signatures`. For a GPU server, export it on a host with one, "
            f"{_UNCHECKED}"
        )


def _chosen_by_device(program: Program) -> frozenset[str]:
    """The functions that stand in for one another, of which a CPU runs the one that it can."""
    branches = [
        function.name
        for body, node in program.nodes()
        if node.op == "DeviceIndex"
        for switch, _ in body.consumers(node)
        for function in program.functions_of(switch)
    ]
    return swappable_functions(program) | program.reach([], branches).functions

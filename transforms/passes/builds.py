"""The ops that only some builds of TensorFlow and its server have."""

import platform
from typing import Any

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.savedmodel.model import SavedModel

LAYER_NORM = "_MklLayerNorm"
INT8_KERNELS = {
    "MatMul": "_QuantizedMatMul",
    "Conv2D": "_FusedQuantizedConv2D",
    "DepthwiseConv2dNative": "_FusedQuantizedDepthwiseConv2D",
}
ONEDNN_OPS = frozenset({LAYER_NORM, *INT8_KERNELS.values()})
OLDEST_RELEASE = "2.17"
"""The first that has them all."""
_BUILDS = "x86-64 Linux builds with oneDNN"


def host_has(op: str) -> bool:
    """Arm builds have some of these ops by name, with other kernels behind them or none."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return bool(is_x86 and ops.registered(op) and tf_private.kernels_for(op))


def require_on_host(needed: set[str], why: str, way_out: str) -> None:
    if missing := sorted(op for op in needed & ONEDNN_OPS if not host_has(op)):
        raise Refused(
            f"{why} {', '.join(missing)}, which TensorFlow on this host ({platform.system()}, "
            f"{platform.machine()}) lacks. Only {_BUILDS} have that. Run the export on such a "
            f"host, or {way_out}."
        )


def server_builds(model: SavedModel) -> dict[str, Any] | None:
    """Which builds can run it, or None if it asks nothing special of them."""
    used = sorted({node.op for _, node in model.program.nodes(model.reach())} & ONEDNN_OPS)
    summary = (
        f"It needs TensorFlow Serving {OLDEST_RELEASE} or later, and runs only in {_BUILDS}, such "
        "as the stock image."
    )
    record = {"summary": summary, "oldest_release": OLDEST_RELEASE, "builds": _BUILDS, "ops": used}
    return record if used else None

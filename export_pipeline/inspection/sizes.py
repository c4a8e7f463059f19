"""The bytes that a model's weights would take at each precision."""

import contextlib
import math

from export_pipeline.inspection.contents import Contents, Stored
from export_pipeline.transforms.checkpoint.encoding import SCALE_BYTES
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.precision.estimate import estimate_sizes
from export_pipeline.transforms.precision.planner import BLOCK
from export_pipeline.transforms.precision.usage import SMALL_VECTOR

_WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1 + SCALE_BYTES / BLOCK}


def sizes_by_precision(contents: Contents) -> tuple[dict[str, int], str]:
    """The sizes, and what they come from: a port's `plan`, or `shapes` where none can be made."""
    if contents.saved_model:
        with contextlib.suppress(ExportError):
            return estimate_sizes(contents.saved_model.folder), "plan"
    weights = [tensor for tensor in contents.tensors if tensor.role == "weight"]
    return {
        name: sum(_estimate(t, width) for t in weights) for name, width in _WIDTHS.items()
    }, "shapes"


def _estimate(tensor: Stored, width: float) -> int:
    if tensor.dtype not in ("float32", "float16", "bfloat16"):
        return tensor.stored_bytes
    stays_wide = len(tensor.shape) < 2 and tensor.count <= SMALL_VECTOR
    return math.ceil(tensor.count * (_WIDTHS["float32"] if stays_wide else width))

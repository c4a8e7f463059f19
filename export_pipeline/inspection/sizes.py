"""The bytes that a model's weights would take at each precision."""

import contextlib
import math

from export_pipeline.inspection.contents import Contents, Stored
from export_pipeline.transforms.checkpoint.encoding import BLOCK, encoding_for, stored_bytes
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.precision.estimate import estimate_sizes
from export_pipeline.transforms.precision.usage import SMALL_VECTOR
from export_pipeline.transforms.precisions import PRECISIONS


def sizes_by_precision(contents: Contents) -> tuple[dict[str, int], str]:
    """The sizes, and what they come from: a port's `plan`, or `shapes` where none can be made."""
    if contents.saved_model:
        with contextlib.suppress(ExportError):
            return estimate_sizes(contents.saved_model.folder), "plan"
    weights = [tensor for tensor in contents.tensors if tensor.role == "weight"]
    plain = [p.storage for p in PRECISIONS.values() if p.storage and not p.is_mixed]
    return {storage: sum(_estimate(t, storage) for t in weights) for storage in plain}, "shapes"


def _estimate(tensor: Stored, storage: str) -> int:
    if tensor.dtype not in {p.compute for p in PRECISIONS.values() if not p.is_calibrated}:
        return tensor.stored_bytes
    if storage == "float32" or (len(tensor.shape) < 2 and tensor.count <= SMALL_VECTOR):
        return 4 * tensor.count
    return math.ceil(tensor.count * stored_bytes(encoding_for(storage, (BLOCK,), (0, 1))) / BLOCK)

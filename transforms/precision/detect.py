"""The precision that a SavedModel is in."""

from export_pipeline.transforms.precision.usage import HALVES, PRODUCTS
from export_pipeline.transforms.savedmodel.model import SavedModel

_ARITHMETIC = PRODUCTS | {"Mul", "Add", "AddV2", "Sub", "RealDiv", "Sum", "Mean", "Softmax"}


def precision_of(model: SavedModel) -> str:
    """`mixed_…` if it computes in a half type at all; else the coarsest type that it stores."""
    computed = {
        slot.dtype
        for body, node in model.program.nodes(model.reach())
        if node.op in _ARITHMETIC
        for slot in body.output_slots(node)
    }
    for dtype in reversed(HALVES):
        if dtype in computed:
            return f"mixed_{dtype.name}"
    tensors = model.checkpoint.tensors.values() if model.checkpoint else ()
    stored = {tensor.stored_dtype.name for tensor in tensors if tensor.dtype.is_floating}
    return next((name for name in ("int8", "bfloat16", "float16") if name in stored), "float32")

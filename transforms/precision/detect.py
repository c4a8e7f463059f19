"""The precision that a SavedModel is in."""

from export_pipeline.transforms.precision.int8.plan import ADDED
from export_pipeline.transforms.precision.usage import PRODUCTS
from export_pipeline.transforms.precisions import PRECISIONS
from export_pipeline.transforms.savedmodel.model import SavedModel

_ARITHMETIC = PRODUCTS | {"Mul", "Add", "AddV2", "Sub", "RealDiv", "Sum", "Mean", "Softmax"}


def precision_of(model: SavedModel) -> str:
    """`mixed_…` if it computes in a narrow type at all; else the coarsest type that it stores."""
    computed = set()
    for body, node in model.program.nodes(model.reach()):
        if node.op in _ARITHMETIC:
            computed |= {s.dtype.name for s in body.output_slots(node) if s.dtype.is_floating}
        if ADDED in node.attr:
            computed.add("int8")
    tensors = model.checkpoint.tensors.values() if model.checkpoint else ()
    stored = {tensor.stored_dtype.name for tensor in tensors if tensor.dtype.is_floating}
    last_first = [*reversed(PRECISIONS.values())]
    found = [p.name for p in last_first if p.is_mixed and p.compute in computed]
    found += [p.name for p in last_first if not p.is_mixed and p.storage in stored]
    return next(iter(found), "float32")

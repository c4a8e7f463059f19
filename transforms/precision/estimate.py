"""The size that a SavedModel's weights would have at each precision."""

from pathlib import Path

from export_pipeline.transforms.precision.constants import lift_constants
from export_pipeline.transforms.precision.float32 import make_float32
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.model import SavedModel

PRECISIONS = ("float32", "float16", "bfloat16", "int8", "mixed_float16", "mixed_bfloat16")


def estimate_sizes(folder: Path) -> dict[str, int]:
    """The bytes of the tensors that each port would store, large constants included.

    This holds for a model that Serving cannot run, too. `auto` has no size until it is searched.
    """
    draft = Draft(SavedModel(folder))
    make_float32(draft)
    lift_constants(draft)
    planner, checkpoint = PrecisionPlanner(draft, "float32"), draft.model.checkpoint
    other_keys = set().union(*draft.custom.values())
    other = sum(checkpoint.entries[key].size for key in other_keys) if checkpoint else 0
    return {p: other + sum(tensor.bytes for tensor in planner.plan(p).tensors) for p in PRECISIONS}

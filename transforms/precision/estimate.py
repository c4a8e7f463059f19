"""The size that a SavedModel's weights would have at each precision."""

from pathlib import Path

from export_pipeline.transforms.precision.constants import lift_constants
from export_pipeline.transforms.precision.float32 import make_float32
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.precisions import PRECISIONS
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.model import SavedModel


def estimate_sizes(folder: Path) -> dict[str, int]:
    """The bytes of the tensors that each port would store, large constants included.

    This holds for a model that Serving cannot run, too. `auto` has no size until it is searched.
    """
    draft = Draft(SavedModel(folder))
    make_float32(draft)
    lift_constants(draft)
    planner, checkpoint = PrecisionPlanner(draft, "float32"), draft.model.checkpoint
    other = sum(checkpoint.entries[key].size for key in draft.custom_keys) if checkpoint else 0
    plans = {name: planner.plan(name) for name, p in PRECISIONS.items() if not p.is_searched}
    return {name: other + sum(t.bytes for t in plan.tensors) for name, plan in plans.items()}

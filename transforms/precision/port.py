"""Porting a SavedModel: prepare a draft, plan, apply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.passes.devices import place
from export_pipeline.transforms.passes.servable import problems
from export_pipeline.transforms.passes.strip import strip_control_dependencies
from export_pipeline.transforms.precision.apply import apply_plan
from export_pipeline.transforms.precision.constants import lift_constants
from export_pipeline.transforms.precision.detect import precision_of
from export_pipeline.transforms.precision.float32 import make_float32
from export_pipeline.transforms.precision.plan import Plan
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.signatures import select_signatures


@dataclass(frozen=True)
class Port:
    """One way to port one SavedModel. The keys of a config mean the same here."""

    source: Path
    precision: str | None = None
    keep_float32: Sequence[str] = ()
    signatures: Mapping[str, str] | None = None
    device: str | None = None
    strip_control_dependencies: bool = False

    def prepare(self) -> tuple[PrecisionPlanner, list[dict[str, Any]]]:
        """A planner over a new draft, and what was stripped from it.

        Every draft of one port is the same, so a plan for one can be applied to another.
        """
        model = SavedModel(self.source)
        select_signatures(model, self.signatures)
        stripped = strip_control_dependencies(model) if self.strip_control_dependencies else []
        if found := problems(model):
            raise ExportError("\n".join(["TensorFlow Serving could not run this model.", *found]))
        source_precision = precision_of(model)
        draft = Draft(model)
        place(draft.program, self.device)
        if self.precision:
            make_float32(draft)
        if self.precision not in (None, "float32"):
            lift_constants(draft)
        return PrecisionPlanner(draft, source_precision, self.keep_float32), stripped


def port_model(source: Path, target: Path, precision: str | None = None, **options: Any) -> Plan:
    """Ports `source` to `target` at any precision but `auto`. `options` are those of `Port`."""
    planner, _ = Port(Path(source), precision, **options).prepare()
    plan = planner.plan(precision)
    apply_plan(planner.draft, plan, Path(target))
    return plan

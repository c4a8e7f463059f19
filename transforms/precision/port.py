"""Porting a SavedModel: run the passes, plan, apply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.passes.contract import Changes, Pass, PassInput, run_passes
from export_pipeline.transforms.passes.convolutions import rewrite_convolutions
from export_pipeline.transforms.passes.copies import merge_copies
from export_pipeline.transforms.passes.devices import place
from export_pipeline.transforms.passes.hosts import refuse_unrunnable
from export_pipeline.transforms.passes.optimize.run import optimize
from export_pipeline.transforms.passes.servable import problems
from export_pipeline.transforms.passes.strip import strip_control_dependencies
from export_pipeline.transforms.passes.xla import remove_marks
from export_pipeline.transforms.precision.apply import apply_plan
from export_pipeline.transforms.precision.constants import lift_constants
from export_pipeline.transforms.precision.detect import precision_of
from export_pipeline.transforms.precision.float32 import make_float32
from export_pipeline.transforms.precision.int8.layers import freeze_biases
from export_pipeline.transforms.precision.plan import Plan
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.precisions import precision_named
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
    xla: bool = False
    """Whether the server may compile."""
    will_be_run: bool = False
    """Whether the result is to be checked on this host."""
    optimize: bool | None = None

    @property
    def optimizes(self) -> bool:
        return precision_named(self.precision).is_mixed if self.optimize is None else self.optimize

    def prepare(self) -> tuple[PrecisionPlanner, dict[str, Changes]]:
        """A planner over a new draft, and what each pass says that it changed.

        Every draft of one port is the same, so a plan for one can be applied to another.
        """
        given = PassInput(SavedModel(self.source), self)
        changes = run_passes(PASSES, given)
        return PrecisionPlanner(given.draft, given.source_precision, self.keep_float32), changes


def _check_source(given: PassInput[Port]) -> None:
    if found := problems(given.model):
        raise Refused("\n".join(["TensorFlow Serving could not run this model.", *found]))
    if given.options.will_be_run:
        refuse_unrunnable(given.model, given.model.signatures)
    given.source_precision = precision_of(given.model)


def _optimize(given: PassInput[Port]) -> Changes:
    port = given.options
    devices = {port.device or "", *(node.device for _, node in given.draft.program.nodes())}
    # A model in float16 is likely to meet a GPU.
    is_half = precision_named(port.precision).compute == "float16"
    for_cpu = not is_half and "GPU" not in " ".join(devices).upper()
    return optimize(given.draft, port.keep_float32, for_cpu, may_round=bool(port.precision))


PASSES: tuple[Pass[Port], ...] = (
    Pass("signatures", lambda it: select_signatures(it.model, it.options.signatures)),
    Pass(
        "strip",
        lambda it: strip_control_dependencies(it.model),
        when=lambda port: port.strip_control_dependencies,
    ),
    Pass("check", _check_source),
    Pass("copies", lambda it: merge_copies(it.draft)),
    Pass("devices", lambda it: place(it.draft.model, it.options.device)),
    Pass("xla", lambda it: remove_marks(it.draft.model), when=lambda port: not port.xla),
    Pass("convolutions", lambda it: rewrite_convolutions(it.draft.model)),
    Pass("float32", lambda it: make_float32(it.draft), when=lambda port: bool(port.precision)),
    Pass("optimize", _optimize, when=lambda port: port.optimizes),
    Pass(
        "constants",
        lambda it: lift_constants(it.draft),
        when=lambda port: precision_named(port.precision).is_narrow,
    ),
    Pass(
        "biases",
        lambda it: freeze_biases(it.draft, Patterns(it.options.keep_float32)),
        when=lambda port: precision_named(port.precision).is_calibrated,
    ),
)
"""In the order in which they run."""


def port_model(source: Path, target: Path, precision: str | None = None, **options: Any) -> Plan:
    """Ports `source` to `target`, at a precision without a search. `options` are a `Port`'s."""
    planner, _ = Port(Path(source), precision, **options).prepare()
    plan = planner.plan(precision)
    apply_plan(planner.draft, plan, Path(target))
    return plan

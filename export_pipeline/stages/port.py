"""The port stage: the reference model becomes the folder to publish."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline.stages import formats
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.precision.apply import apply_plan
from export_pipeline.transforms.precision.auto import Search
from export_pipeline.transforms.precision.plan import Plan
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.precision.port import Port
from export_pipeline.transforms.precision.ranking import Ranking
from export_pipeline.transforms.samples.calls import make_calls
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.writing import copy_folder
from export_pipeline.transforms.weights.inventory import second_moments

_MODEL_PARTS = ("saved_model.pb", "saved_model.pbtxt", "variables", "assets")


def port(work: Work, folder: Path) -> Work:
    settings = work.settings
    if settings.format != "savedmodel":
        return formats.write_result(work, folder)
    assert work.reference
    recipe = Port(
        work.reference,
        settings.precision,
        settings.keep_float32,
        work.signatures,
        settings.device,
        settings.strip_control_dependencies,
    )
    planner, stripped = recipe.prepare()
    if settings.precision == "auto":
        plan, search = _search(work, recipe, planner, folder / "trial")
    else:
        plan, search = planner.plan(settings.precision), None
    result = folder / "model"
    apply_plan(planner.draft, plan, result)
    _forget_stale_extras(work, result)
    if work.carried:
        copy_folder(work.carried, result)
    return replace(work, result=result).with_notes(
        *plan.warnings,
        plan=plan.to_json() | ({"search": search} if search else {}),
        stripped=stripped,
        source_bytes=work.notes.get("source_bytes") or _size(work.reference),
    )


def _search(
    work: Work, recipe: Port, planner: PrecisionPlanner, scratch: Path
) -> tuple[Plan, dict[str, Any] | None]:
    settings = work.settings
    if not planner.candidates:
        return planner.plan("auto", {}), None
    if not settings.samples and any(s.inputs for s in planner.draft.model.signatures.values()):
        raise Refused(
            "`precision: auto` needs samples: it chooses by how the model answers them. "
            "Set `samples` to a file of real rows."
        )
    calls = make_calls(SavedModel(recipe.source), settings.samples, settings.label, work.signatures)
    limits = Limits.of(settings, planner.source_precision, "auto")
    ranking = Ranking(planner, second_moments(planner.draft.model.checkpoint))
    return Search(recipe, ranking, limits, scratch).run(calls)


def _forget_stale_extras(work: Work, result: Path) -> None:
    """The source's manifest describes the source, and its warm-up may name other signatures."""
    extras = result / "assets.extra"
    (extras / "export.json").unlink(missing_ok=True)
    if work.signatures or not work.settings.warmup:
        (extras / "tf_serving_warmup_requests").unlink(missing_ok=True)


def _size(model: Path) -> int:
    paths = [path for part in _MODEL_PARTS for path in (model / part, *(model / part).rglob("*"))]
    return sum(path.stat().st_size for path in paths if path.is_file())

"""The port stage: the reference model becomes the folder to publish."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline.stages import formats
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.passes.builds import INT8_KERNELS, require_on_host, server_builds
from export_pipeline.transforms.precision.apply import apply_plan
from export_pipeline.transforms.precision.auto import Search
from export_pipeline.transforms.precision.int8.layers import find_layers
from export_pipeline.transforms.precision.int8.search import Int8Search, nothing_to_quantise
from export_pipeline.transforms.precision.plan import Plan
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.precision.port import Port
from export_pipeline.transforms.precision.ranking import Ranking
from export_pipeline.transforms.precisions import precision_named
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.samples.calls import make_calls
from export_pipeline.transforms.samples.slices import read_slices
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.writing import copy_folder
from export_pipeline.transforms.weights.inventory import second_moments
from export_pipeline.versions.manifest import MANIFEST, FileCheck


def port(work: Work, folder: Path) -> Work:
    settings = work.settings
    if settings.to_train_on:
        return formats.write_result(work, folder)
    if isinstance(settings.samples, str):  # A misspelt column should not cost a whole port.
        read_slices(settings.samples, settings.slices, settings.encoding)
    recipe = port_of(work)
    planner, changes = recipe.prepare()
    if precision_named(work.precision).is_calibrated:
        plan, search = _calibrate(work, recipe, planner, folder / "trial")
    elif precision_named(work.precision).is_searched:
        plan, search = _search(work, recipe, planner, folder / "trial")
    else:
        plan, search = planner.plan(work.precision, _as_the_source_stores(work)), None
    result = folder / "model"
    checksums = apply_plan(planner.draft, plan, result)
    (result / MANIFEST).unlink(missing_ok=True)  # It describes the source.
    if work.carried:
        copy_folder(work.carried, result)
    records = {
        "search": search,
        "optimized": changes.get("optimize"),
        "server_builds": server_builds(planner.draft.model),
    }
    return replace(work, result=result).with_notes(
        *plan.warnings,
        plan=plan.to_json() | {key: record for key, record in records.items() if record},
        files={
            name: FileCheck(bytes=(result / name).stat().st_size, sha256=checksum)
            for name, checksum in checksums.items()
        },
        stripped=[*work.notes.get("stripped", []), *changes.get("strip", [])],
        source_bytes=work.source_bytes(recipe.source),
    )


def port_of(work: Work) -> Port:
    assert work.reference
    settings, kept = work.settings, work.source_precision
    return Port(
        work.reference,
        work.precision,
        [*settings.keep_float32, *(kept.keep_float32 if kept else ())],
        work.signatures,
        settings.device,
        settings.strip_control_dependencies,
        optimize=settings.optimize,
        xla=settings.server.xla,
        will_be_run=settings.verify != "none",
    )


def needs_samples(work: Work) -> Refused:
    whose = ", which the source has," if work.source_precision else ""
    precision = work.precision or work.notes["plan"]["precision"]
    return Refused(
        f"Precision {precision}{whose} needs samples: generated inputs cannot show what it costs "
        "on real ones. Set `samples` to a file of real rows."
    )


def _as_the_source_stores(work: Work) -> dict[str, tuple[str, str]] | None:
    if not (kept := work.source_precision):
        return None
    return {key: (storage, "as the source has it") for key, storage in kept.storage.items()}


def _search(
    work: Work, recipe: Port, planner: PrecisionPlanner, scratch: Path
) -> tuple[Plan, dict[str, Any] | None]:
    settings = work.settings
    if not planner.candidates:
        return planner.plan(recipe.precision, {}), None
    if not settings.samples and any(s.inputs for s in planner.draft.model.signatures.values()):
        raise needs_samples(work)
    limits = Limits.of(settings, planner.source_precision, recipe.precision)
    ranking = Ranking(planner, second_moments(planner.draft.model.checkpoint))
    return Search(recipe, ranking, limits, scratch).run(_calls(work, recipe))


def _calibrate(
    work: Work, recipe: Port, planner: PrecisionPlanner, scratch: Path
) -> tuple[Plan, dict[str, Any] | None]:
    require_on_host(
        set(INT8_KERNELS.values()), "Precision mixed_int8 needs", "use `precision: int8`"
    )
    if not (found := find_layers(planner)).layers:
        raise nothing_to_quantise(found.left)
    if not work.settings.samples:
        raise needs_samples(work)
    limits = Limits.of(work.settings, None, recipe.precision)
    return Int8Search(recipe, limits, scratch).run(planner, found, _calls(work, recipe))


def _calls(work: Work, recipe: Port) -> Sequence[Call]:
    settings, source = work.settings, SavedModel(recipe.source)
    return make_calls(source, settings.samples, settings.label, work.signatures, settings.encoding)

"""The verify stage: the gate, and then the warm-up requests."""

import json
from dataclasses import replace
from pathlib import Path

from export_pipeline.stages import formats
from export_pipeline.stages.port import needs_samples, port_of
from export_pipeline.stages.release import release
from export_pipeline.stages.serving import changes_kernels, check_serving
from export_pipeline.stages.warmup import warm_up, warm_up_failure
from export_pipeline.stages.work import Notes, RefusedWithNotes, Work
from export_pipeline.transforms.addresses import ServerAddress
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.gate.check import Live, Trial, check
from export_pipeline.transforms.gate.diverged import diverged_weights
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.remote import check_server
from export_pipeline.transforms.gate.report import Report
from export_pipeline.transforms.gate.rounding import rounded_signatures
from export_pipeline.transforms.precision.blame import blame
from export_pipeline.transforms.precision.detect import precision_of
from export_pipeline.transforms.precisions import precision_named
from export_pipeline.transforms.runtime.remote import RemoteModel
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.text import listing

_MOST_FAILURES_SHOWN = 8
_MOST_TENSORS_BLAMED = 5
_SERVED_PRECISION = "float16"  # A server does not tell.


def verify(work: Work, folder: Path) -> Work:
    """Sets notes["gate"], or raises `Refused` with the figures."""
    assert work.result
    settings = work.settings
    is_served = not settings.to_train_on
    if settings.verify == "none":
        report = Report("none")
    elif model := work.result if is_served else formats.reload_result(work, folder):
        report = _gate(work, model)
    else:
        report = Report(settings.verify, loaders=["checkpoint"])
    work = _with_report(work, report, folder)
    return warm_up(check_serving(work)) if is_served else work


def verify_existing(work: Work, folder: Path) -> Work:
    """The gate for a result that some other run made. It writes nothing there."""
    assert work.reference
    assert work.result
    result = SavedModel(work.result)
    plan = {
        "source_precision": precision_of(SavedModel(work.reference)),
        "precision": work.settings.precision or precision_of(result),
    }
    work = work.with_notes(plan=plan)
    if work.settings.verify == "none":
        return work.with_notes(gate=Report("none").to_json())
    report = _gate(work, result.folder)
    if failure := warm_up_failure(work):
        report.failures.append(failure)
        raise _refusal(work, result.folder, report)
    return release(check_serving(_with_report(work, report, folder)), folder)


def verify_server(work: Work, address: ServerAddress, folder: Path) -> Work:
    """The gate for a model on a running server, which may round as another machine does."""
    assert work.reference
    settings, source_precision = work.settings, precision_of(SavedModel(work.reference))
    precision = settings.precision or _SERVED_PRECISION
    limits = _across_kernels(Limits.of(settings, None, precision), source_precision)
    with RemoteModel(address) as server:
        if settings.verify == "none":
            return work.with_notes(gate=Report("none").to_json())
        report = check_server(_trial(work, work.reference, limits), server)
    if report.failures:
        lines = _first_failures(report)
        if report.answers_differ and not settings.precision:
            lines.append(f"The limits are those of {precision}; --precision names the one served.")
        notes = _notes(report)
        notes["gate"] |= {"failures": report.failures, "served_version": server.version}
        raise RefusedWithNotes("\n  ".join([f"The gate refused {address}:", *lines]), notes)
    work = _with_report(work, report, folder)
    work = work.with_notes(gate=work.notes["gate"] | {"served_version": server.version})
    return release(work, folder)


def _with_report(work: Work, report: Report, folder: Path) -> Work:
    work = work.with_notes(*report.warnings, **_notes(report))
    if not (work.settings.label and report.verdicts):
        return work
    return replace(work, scores=report.labelled.scores.save(folder / "scores.npz"))


def _notes(report: Report) -> Notes:
    notes = Notes(gate=report.to_json())
    if quality := report.labelled.quality():
        notes["quality"] = quality
    return notes


def _gate(work: Work, result: Path) -> Report:
    assert work.reference
    settings, plan = work.settings, work.notes.get("plan", {})
    source_precision, precision = plan.get("source_precision"), plan.get("precision")
    _refuse_diverged(result, settings.allow_nan)
    rounded = rounded_signatures(work.reference, result, work.signatures) if precision else set()
    # A source that is partly narrow already still changes if other parts of it are narrowed.
    changes = precision == source_precision != "float32" and (plan.get("ops") or rounded)
    limits = Limits.of(settings, None if changes else source_precision, precision)
    if changes_kernels(work):
        limits = _across_kernels(limits, source_precision)
    live = None
    if work.live_answers and work.traced:
        live = Live(work.traced, work.live_answers, limits.for_tracing(source_precision))
    unvouched = needs_samples(work) if precision_named(precision).needs_samples else None
    if settings.to_train_on:  # Its weights are exact, and nothing serves it.
        rounded = set()
    elif unvouched and not rounded and "tensors" not in plan and precision != source_precision:
        rounded = set(SavedModel(result).signatures)  # Another tool's rounding may leave no mark.
    trial = _trial(work, result, limits)
    report = check(replace(trial, live=live, rounded=rounded, needs_samples=unvouched))
    if report.failures:
        raise _refusal(work, result, report)
    return report


def _trial(work: Work, result: Path, limits: Limits) -> Trial:
    assert work.reference
    settings = work.settings
    return Trial(
        work.reference,
        result,
        limits,
        settings.samples,
        settings.label,
        work.signatures,
        compares=settings.verify == "outputs",
        soft_placement=bool(settings.device),
        encoding=settings.encoding,
        xla=settings.server.xla,
    )


def _across_kernels(limits: Limits, source_precision: str | None) -> Limits:
    """Other kernels add in another order."""
    fusing = Limits().for_tracing(source_precision).default_error
    return replace(limits, default_error=max(limits.default_error, fusing))


def _refuse_diverged(result: Path, allowed: list[str]) -> None:
    if found := dict(diverged_weights(result, allowed)):
        raise Refused(
            f"{sum(found.values()):,} values of {listing(found)} are NaN or infinite, as after "
            "training that diverged. Export an earlier checkpoint or, if they are meant, set "
            f"`allow_nan: {json.dumps(list(found))}`."
        )


def _first_failures(report: Report) -> list[str]:
    shown, hidden = report.failures[:_MOST_FAILURES_SHOWN], report.failures[_MOST_FAILURES_SHOWN:]
    return [*shown, f"And {len(hidden)} more."] if hidden else shown


def _refusal(work: Work, result: Path, report: Report) -> Refused:
    assert work.reference
    lines = _first_failures(report)
    plan = work.notes.get("plan", {})
    overflows = precision_named(plan.get("precision")).compute == "float16" and any(
        verdict.new_non_finite for verdict in report.verdicts.values()
    )
    blamed = []
    if report.answers_differ and not overflows:
        folded = port_of(work).prepare()[0].draft if plan.get("optimized") else None
        blamed = blame(work.reference, result, folded)
    blamed = [(path, error) for path, error in blamed[:_MOST_TENSORS_BLAMED] if error]
    if blamed:
        worst = ", ".join(f"{path} ({error:.2g})" for path, error in blamed)
        lines.append(f"The tensors most to blame, by relative error: {worst}.")
    if overflows:
        lines.append(
            "An activation has probably passed 65504, the largest float16. Try `mixed_bfloat16`, "
            "which has float32's range, or name that layer in `keep_float32`."
        )
    elif report.answers_differ and plan.get("tensors"):
        lines.append("Try `keep_float32`, a wider precision, or `precision: auto`.")
    if report.answers_differ and not work.settings.samples:
        lines.append("The inputs were generated; `samples` would judge it on real ones.")
    blame_notes = [{"path": path, "error": error} for path, error in blamed]
    notes = _notes(report)
    notes["gate"] |= {"failures": report.failures, "blame": blame_notes}
    return RefusedWithNotes("\n  ".join(["The gate refused the result:", *lines]), notes)

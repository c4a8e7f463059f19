"""How two models' outputs differ on the same samples."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.inspection.contents import Contents
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.compare import Verdict, compare
from export_pipeline.transforms.gate.limits import EXACT, Limits
from export_pipeline.transforms.gate.quality.catalogue import METRICS
from export_pipeline.transforms.gate.report import Report
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.samples.calls import make_calls
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.savedmodel.model import SavedModel

_ONLY_MEASURE = Limits(
    default_error=math.inf,
    default_agreement=0,
    quality={metric: {"worse_than_source": math.inf} for metric in METRICS},
)


def compare_answers(
    a: Contents, b: Contents, samples: str, label: str | None, encoding: str | None
) -> dict[str, Any]:
    """Runs the signatures that both models have and that the samples fit, as Serving would."""
    with tempfile.TemporaryDirectory(prefix="diff-") as scratch:
        old, new = _runnable(a, Path(scratch, "a")), _runnable(b, Path(scratch, "b"))
        shared = {name: name for name in old.signatures if name in new.signatures}
        if not shared:
            return _document([], Verdict(failures=["The two have no signature in common."]))
        planned = make_calls(
            old, storage.fetch_rows(samples, Path(scratch)), label, shared, encoding
        )
        calls = [call for call in planned if not call.generated]
        before, complaints = _answers(old, shared, calls)
        for signature, complaint in complaints.items():
            raise ExportError(f"{a.location} cannot answer {signature} on {samples}: {complaint}")
        after, complaints = _answers(new, shared, calls)
    both = [call for call in calls if call.signature not in complaints]
    verdict = compare(both, [before[c] for c in both], [after[c] for c in both], _ONLY_MEASURE)
    verdict.failures += [f"B cannot answer {name}: {why}" for name, why in complaints.items()]
    return _document(calls, verdict)


def _runnable(contents: Contents, folder: Path) -> SavedModel:
    if contents.saved_model:
        return contents.saved_model
    if not contents.keras_config:
        raise ExportError(
            f"{contents.location} has no signature to run samples through. Export it first, or "
            "leave out --samples."
        )
    return SavedModel(contents.source.to_saved_model(folder))


def _answers(
    model: SavedModel, signatures: dict[str, str], calls: Sequence[Call]
) -> tuple[dict[Call, Arrays], dict[str, LoaderError]]:
    """The answer to each call that has one, and by signature why the others have none."""
    with ModelRunner.source(model.folder, signatures) as subject:
        outcomes = dict(zip(calls, subject.answer(calls), strict=True))
    return (
        {call: got for call, got in outcomes.items() if not isinstance(got, LoaderError)},
        {call.signature: got for call, got in outcomes.items() if isinstance(got, LoaderError)},
    )


def _document(calls: list[Call], verdict: Verdict) -> dict[str, Any]:
    figures = [
        {
            "signature": figure.signature,
            "output": figure.output,
            "error": figure.error,
            "agreement": figure.agreement,
            "same": (figure.error or 0) <= EXACT and figure.agreement in (None, 1),
        }
        for figure in verdict.figures
    ]
    return {
        "same": not verdict.failures and all(figure["same"] for figure in figures),
        "rows": Report("outputs", calls).to_json()["rows"],
        "figures": figures,
        "failures": verdict.failures,
        "accuracy": verdict.accuracy,
    }

"""The measure stage: figures that only the report shows."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline.stages.handover import hand_over
from export_pipeline.stages.port import port_of
from export_pipeline.stages.serving import server_setup
from export_pipeline.stages.work import Work
from export_pipeline.transforms.checkpoint.statistics import Chunks, histogram, stream_statistics
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.precision.survey import for_each, relative_error
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.weights.inventory import inventory
from export_pipeline.transforms.weights.names import in_natural_order, readable_names

_MOST_HISTOGRAMS = 8
_MOST_BINS = 48


def measure(work: Work, folder: Path, with_tensors: bool = True) -> Work:
    """Notes `figures`: the hand-over, each tensor's name and error, and the largest histograms.

    Only a page shows the tensors' figures, for which the weights are read twice more.
    """
    figures, gate = {}, work.notes.get("gate", {})
    has_passed = gate.get("loaders") and "failures" not in gate
    if work.result and has_passed and not work.settings.to_train_on:
        with contextlib.suppress(ExportError):
            setup = replace(server_setup(work.settings), xla=True, batching=False)
            figures["handover"] = hand_over(SavedModel(work.result), work.settings.name, setup)
    if with_tensors:
        figures |= _tensor_figures(work)
    return work.with_notes(figures=figures)


def _tensor_figures(work: Work) -> dict[str, Any]:
    planned = work.notes.get("plan", {}).get("tensors")
    if not (planned and work.reference and work.result):
        return {}
    # The port's own draft also has the values of the constants that it turned into weights.
    draft = port_of(work).prepare()[0].draft
    source, result = draft.model.checkpoint, SavedModel(work.result).checkpoint
    assert result
    names = {tensor["key"]: tensor["path"] for tensor in planned}
    names |= readable_names(inventory(source)) if source else {}
    sizes = {
        tensor["key"]: tensor["source_bytes"]
        for tensor in sorted(planned, key=lambda tensor: in_natural_order(tensor["path"]))
        if result.tensors[tensor["key"]].dtype.is_floating
    }
    errors = for_each(
        "measuring", sizes, lambda k: relative_error(draft.chunks(k), result.chunks(k))
    )
    largest = sorted(sizes, key=lambda key: -sizes[key])[:_MOST_HISTOGRAMS]
    histograms = (_histogram(names[key], functools.partial(draft.chunks, key)) for key in largest)
    errors = {key: errors[key] for key in sizes}
    return {"names": names, "errors": errors, "histograms": list(filter(None, histograms))}


def _histogram(name: str, chunks: Callable[[], Chunks]) -> dict[str, Any] | None:
    figures = stream_statistics(chunks(), ())
    low, high = figures["min"], figures["max"]
    if low == high:  # One value, or none that is finite.
        return None
    bins = min(2 * math.isqrt(figures["count"]), _MOST_BINS)
    return {"name": name, "min": low, "max": high, "counts": histogram(chunks(), low, high, bins)}

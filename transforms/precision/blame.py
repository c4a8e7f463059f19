"""Which weights a port changed most."""

from pathlib import Path

from export_pipeline.transforms.checkpoint.names import object_path
from export_pipeline.transforms.precision.survey import for_each, relative_error
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.model import SavedModel


def blame(source: Path, result: Path, folded: Draft | None = None) -> list[tuple[str, float]]:
    """The path and the relative RMS error of each float weight that differs, worst first.

    If `optimize` scaled weights, `folded` has them as they were before rounding.
    """
    before, after = SavedModel(source).checkpoint, SavedModel(result).checkpoint
    if not before or not after:
        return []
    sizes = {
        key: tensor.stored_bytes
        for key, tensor in after.tensors.items()
        if (old := before.tensors.get(key))
        and old.shape == tensor.shape
        and (old.dtype.is_floating and tensor.dtype.is_floating)
    }
    scaled = (
        {key: folded for key, w in folded.weights.items() if w.scale is not None} if folded else {}
    )
    errors = for_each(
        "comparing",
        sizes,
        lambda k: relative_error(scaled.get(k, before).chunks(k), after.chunks(k)),
    )
    changed = [(object_path(key), error) for key, error in errors.items() if error]
    return sorted(changed, key=lambda pair: -pair[1] if pair[1] == pair[1] else -float("inf"))

"""The passes of `optimize`, in the order in which they run."""

from collections.abc import Callable, Iterable

from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.passes.builds import LAYER_NORM, host_has
from export_pipeline.transforms.passes.contract import Changes
from export_pipeline.transforms.passes.optimize import layer_norm
from export_pipeline.transforms.passes.optimize.affine import fold_affines
from export_pipeline.transforms.passes.optimize.calls import inline_calls, skip_copies
from export_pipeline.transforms.passes.optimize.editor import Editor, editors
from export_pipeline.transforms.passes.optimize.folding import fold_constants
from export_pipeline.transforms.passes.optimize.padding import merge_padding
from export_pipeline.transforms.passes.optimize.products import delay_reshapes, flatten_products
from export_pipeline.transforms.passes.optimize.tiling import tile_constants
from export_pipeline.transforms.passes.optimize.unused import drop_unused_weights
from export_pipeline.transforms.savedmodel.draft import Draft


def optimize(draft: Draft, keep: Iterable[str], for_cpu: bool, may_round: bool) -> Changes:
    """`for_cpu` allows kernels that only oneDNN has, and `may_round` changes to narrow weights."""
    counts = {"calls inlined": inline_calls(draft)}
    every = editors(draft, Patterns(keep))

    def each(run: Callable[[Editor], int]) -> int:
        return sum(map(run, every))

    each(skip_copies)
    if for_cpu and host_has(LAYER_NORM):
        counts["layer norms fused"] = each(layer_norm.fuse_layer_norms)
    counts["products flattened"] = each(flatten_products)
    counts["reshapes delayed"] = each(delay_reshapes)
    counts["scales and shifts folded"] = fold_affines(every, may_round)
    counts["paddings merged"] = each(merge_padding)
    counts["constants folded"] = each(fold_constants)
    counts["constants tiled"] = each(tile_constants)
    for editor in every:
        editor.finish()
    counts["weights folded away"] = len(drop_unused_weights(draft))
    return [{"change": change, "count": count} for change, count in counts.items() if count]

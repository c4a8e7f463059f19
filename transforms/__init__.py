"""The model library: tracing, graph passes, checkpoints, precision and weights.

The names below are public. They work on live objects, and TensorFlow is imported on first use.
"""

from typing import TYPE_CHECKING

from export_pipeline.transforms.lazy import lazy_attributes

if TYPE_CHECKING:
    from export_pipeline.transforms.checkpoint.statistics import (
        weight_statistics as weight_statistics,
    )
    from export_pipeline.transforms.live.blend import blend_weights as blend_weights
    from export_pipeline.transforms.live.compare import compare_modules as compare_modules
    from export_pipeline.transforms.live.device import switch_device as switch_device
    from export_pipeline.transforms.live.finetune import finetune as finetune
    from export_pipeline.transforms.live.optimizers import (
        optimizer_preconditioner as optimizer_preconditioner,
    )
    from export_pipeline.transforms.live.parity import assert_parity as assert_parity
    from export_pipeline.transforms.live.policy import switch_precision as switch_precision
    from export_pipeline.transforms.live.predict import predict as predict
    from export_pipeline.transforms.live.transfer import transfer_weights as transfer_weights
    from export_pipeline.transforms.live.vocabulary import remap_vocabulary as remap_vocabulary
    from export_pipeline.transforms.tracing.module import (
        trace_and_update_module as trace_and_update_module,
    )

_HOMES = {
    "assert_parity": "live.parity",
    "blend_weights": "live.blend",
    "compare_modules": "live.compare",
    "finetune": "live.finetune",
    "optimizer_preconditioner": "live.optimizers",
    "predict": "live.predict",
    "remap_vocabulary": "live.vocabulary",
    "switch_device": "live.device",
    "switch_precision": "live.policy",
    "trace_and_update_module": "tracing.module",
    "transfer_weights": "live.transfer",
    "weight_statistics": "checkpoint.statistics",
}
__all__ = list(_HOMES)
__getattr__ = lazy_attributes(__name__, _HOMES)

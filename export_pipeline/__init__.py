"""Publishes any TensorFlow model as a smaller, verified, versioned SavedModel."""

from typing import TYPE_CHECKING

from export_pipeline.transforms.errors import ExportError as ExportError
from export_pipeline.transforms.lazy import lazy_attributes

if TYPE_CHECKING:
    from export_pipeline.api import export as export
    from export_pipeline.api import run as run
    from export_pipeline.pipeline.beam_transforms import ExportModels as ExportModels

__version__ = "0.1.0"
__all__ = ["ExportError", "ExportModels", "export", "run"]
__getattr__ = lazy_attributes(
    __name__, {"ExportModels": "pipeline.beam_transforms", "export": "api", "run": "api"}
)

"""Numbered versions that a live server can trust, on local disk or in a bucket."""

from export_pipeline.versions.ledger import Hold
from export_pipeline.versions.manifest import Manifest
from export_pipeline.versions.serving_config import write_models_config
from export_pipeline.versions.store import Overtaken, VersionStore
from export_pipeline.versions.version import Version

__all__ = ["Hold", "Manifest", "Overtaken", "Version", "VersionStore", "write_models_config"]

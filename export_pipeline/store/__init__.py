"""Numbered versions that a live server can trust, on local disk or in a bucket."""

from export_pipeline.store.ledger import Hold
from export_pipeline.store.manifest import Manifest
from export_pipeline.store.serving_config import write_models_config
from export_pipeline.store.store import VersionStore
from export_pipeline.store.version import Version

__all__ = ["Hold", "Manifest", "Version", "VersionStore", "write_models_config"]

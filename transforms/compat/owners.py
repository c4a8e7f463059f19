"""Finds the object that a captured tensor belongs to."""

import gc
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat import tf_private


def owner_of(tensor: tf.Tensor) -> Any:
    """The variable, resource, dataset or asset that holds this very tensor, or None.

    Variables and tables are known to their handles, so only the rest cost a search of the heap.
    """
    parent = getattr(tensor, "_parent_trackable", None)
    if parent and held_tensor(owner := parent()) is tensor:
        return owner
    if parent and owner is None:
        return None
    return next((found for found in _holders(tensor) if held_tensor(found) is tensor), None)


def held_tensor(holder: Any) -> tf.Tensor | None:
    """The tensor that a function captures when it uses `holder`."""
    if isinstance(holder, tf_private.BaseResourceVariable):
        return vars(holder).get("_handle")
    if isinstance(holder, tf_private.resource.CapturableResource):
        return holder._resource_handle
    if isinstance(holder, tf.saved_model.Asset):
        return holder.asset_path
    return holder._variant_tensor if isinstance(holder, tf.data.Dataset) else None


def _holders(tensor: tf.Tensor) -> Iterator[Any]:
    direct = gc.get_referrers(tensor)
    yield from direct
    yield from gc.get_referrers(*(found for found in direct if isinstance(found, dict)))

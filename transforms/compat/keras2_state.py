"""Restores a Keras 2 model from the weights of a `.keras` file, whichever version wrote them.

A layer's place in the file is the way by which a walk over the model's attributes first met it.
That walk changed in 2.14 and in 2.15, and each version reads only its own files.
"""

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import tf_keras
from tf_keras.src.saving import saving_lib, serialization_lib
from tf_keras.src.utils.generic_utils import to_snake_case

from export_pipeline.transforms.compat.keras_types import is_keras


class _Layout(NamedTuple):
    descending: bool
    counts_twice: bool
    """Whether a layer with weights takes two numbers: dense, dense_2, dense_4."""


_LAYOUTS = (_Layout(True, False), _Layout(False, False), _Layout(False, True))
"""From 2.15 on; 2.14; before that."""


def model_from(config: dict[str, Any], is_json: bool) -> Any:
    """`to_json` writes another dialect than a `.keras` file holds."""
    if is_json:
        return tf_keras.models.model_from_json(json.dumps(config))
    with serialization_lib.ObjectSharingScope():
        return serialization_lib.deserialize_keras_object(config)


def restore(model: Any, weights: Path, assets: Path) -> None:
    with h5py.File(weights, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        stored = {name.rpartition("/vars/")[0] for name in names if "/vars/" in name}
        walks = [dict(_walk(model, (), layout, set())) for layout in _LAYOUTS]
        for path, owner in max(walks, key=lambda walk: len(stored & walk.keys())).items():
            if not is_keras(owner, "Metric"):
                owner.load_own_variables(file.get(f"{path}/vars", {}))
            if hasattr(owner, "load_assets"):
                owner.load_assets(str(assets / path))


def _walk(
    owner: Any, path: tuple[str, ...], layout: _Layout, seen: set[int]
) -> Iterator[tuple[str, Any]]:
    seen.add(id(owner))
    yield "/".join(path), owner
    attributes = dict(saving_lib._walk_trackable(owner))
    for name in sorted(attributes, reverse=layout.descending):
        value = attributes[name]
        if saving_lib._is_keras_trackable(value):
            if id(value) not in seen:
                yield from _walk(value, (*path, name), layout, seen)
        elif isinstance(value, list | tuple | set | dict):
            counts: collections.Counter[str] = collections.Counter()
            items = value.values() if isinstance(value, dict) else value
            for item in filter(saving_lib._is_keras_trackable, items):
                kind, is_new = to_snake_case(type(item).__name__), id(item) not in seen
                if is_new:
                    step = f"{kind}_{counts[kind]}" if counts[kind] else kind
                    yield from _walk(item, (*path, name, step), layout, seen)
                if layout.counts_twice:
                    counts[kind] += 2 if name == "layers" and item.weights else 1
                else:
                    counts[kind] += is_new

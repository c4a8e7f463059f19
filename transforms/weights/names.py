"""What to call a stored tensor when showing it to people."""

import collections
import re
from collections.abc import Mapping

import natsort

from export_pipeline.transforms.checkpoint.decoder import DECODER
from export_pipeline.transforms.checkpoint.names import object_path
from export_pipeline.transforms.weights.inventory import Weight

in_natural_order = natsort.natsort_keygen(lambda name: name.split("/"))
"""A sort key that puts `layer_2` before `layer_10`."""


def readable_names(weights: Mapping[str, Weight]) -> dict[str, str]:
    """By key: the variable's own name where that says more than its path, and else the path."""
    uses = collections.Counter(weight.name for weight in weights.values())
    paths = {key: own_path(weight) for key, weight in weights.items()}
    return {
        key: weight.name
        if uses[weight.name] == 1 and _says_more(weight.name, paths[key])
        else paths[key]
        for key, weight in weights.items()
    }


def own_path(weight: Weight) -> str:
    """Its best object path, never that of the helper which widens it in a port of ours."""
    return next((path for path in weight.paths if DECODER not in path), object_path(weight.key))


def _says_more(name: str, path: str) -> bool:
    """`dense/kernel` says more than `variables/0`; `kernel` says less than `encoder/kernel`."""
    if not name or re.fullmatch(r"(.*/)?Variable(_\d+)?", name) or path.endswith(f"/{name}"):
        return False
    return "/" in name or path.rpartition("/")[2].isdigit()

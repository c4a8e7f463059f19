"""Which tensor of one model is which of another."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from export_pipeline.inspection.architecture import renamed_layers
from export_pipeline.inspection.contents import Contents, Stored
from export_pipeline.transforms.weights.inventory import Weight
from export_pipeline.transforms.weights.matching import Rules, match

_Spelling = Callable[[Stored], str]


def pair_tensors(a: Contents, b: Contents) -> dict[str, str]:
    """B's key for each key of A that has one: by path, by key, as a restore would, by name."""
    pairs: dict[str, str] = {}

    def left_over() -> tuple[list[Stored], list[Stored]]:
        taken = set(pairs.values())
        ours = [tensor for tensor in a.tensors if tensor.key not in pairs]
        return ours, [tensor for tensor in b.tensors if tensor.key not in taken]

    def pair_by(*spellings: _Spelling) -> None:
        ours, theirs = map(_unique, left_over(), spellings)
        pairs.update({key: theirs[text] for text, key in ours.items() if text in theirs})

    pair_by(functools.partial(_path_after, renamed_layers(a, b)), attrgetter("path"))
    pair_by(attrgetter("key"), attrgetter("key"))
    ours, theirs = map(_weights, left_over())
    if ours and theirs:
        pairs.update(match(ours, ours.keys(), theirs, Rules()).pairs)
    pair_by(attrgetter("name"), _name_without_model)
    pair_by(_name_without_model, attrgetter("name"))
    return pairs


def _path_after(renamed: Mapping[str, str], tensor: Stored) -> str:
    """An HDF5 file's paths hold the names of layers, which Keras numbers as it makes them."""
    if tensor.path == tensor.key:
        return tensor.path
    return "/".join(renamed.get(step, step) for step in tensor.path.split("/"))


def _name_without_model(tensor: Stored) -> str:
    """A Keras file's `dense/kernel` is `sequential/dense/kernel` in a SavedModel."""
    return tensor.name.partition("/")[2] if tensor.name.count("/") > 1 else tensor.name


def _unique(tensors: list[Stored], spell: _Spelling) -> dict[str, str]:
    uses = collections.Counter(map(spell, tensors))
    return {spell(tensor): tensor.key for tensor in tensors if uses[spell(tensor)] == 1}


def _weights(tensors: Iterable[Stored]) -> dict[str, Weight]:
    return {t.key: Weight(t.key, (t.path,), t.name) for t in tensors if t.role != "optimizer"}

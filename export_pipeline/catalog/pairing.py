"""Which tensor of one model is which of another."""

import collections
from collections.abc import Callable, Iterable, Mapping

from export_pipeline.catalog.architecture import renamed_layers
from export_pipeline.catalog.contents import Contents, Stored
from export_pipeline.transforms.weights.inventory import Weight
from export_pipeline.transforms.weights.matching import Rules, match


def pair_tensors(a: Contents, b: Contents) -> dict[str, str]:
    """B's key for each key of A that has one: by path, else by key, else as a restore would."""
    pairs: dict[str, str] = {}
    layers = renamed_layers(a, b)

    def left_over() -> tuple[list[Stored], list[Stored]]:
        taken = set(pairs.values())
        return [t for t in a.tensors if t.key not in pairs], [
            t for t in b.tensors if t.key not in taken
        ]

    def pair_by(of_a: Callable[[Stored], str], of_b: Callable[[Stored], str]) -> None:
        ours, theirs = (_unique(*side) for side in zip(left_over(), (of_a, of_b), strict=True))
        pairs.update({key: theirs[text] for text, key in ours.items() if text in theirs})

    pair_by(lambda tensor: _as_in_b(tensor, layers), lambda tensor: tensor.path)
    pair_by(lambda tensor: tensor.key, lambda tensor: tensor.key)
    ours, theirs = map(_weights, left_over())
    if ours and theirs:
        pairs.update(match(ours, ours.keys(), theirs, Rules()).pairs)
    return pairs


def _as_in_b(tensor: Stored, layers: Mapping[str, str]) -> str:
    """An HDF5 file's paths hold the names of layers, which Keras numbers as it makes them."""
    if tensor.path == tensor.key:
        return tensor.path
    return "/".join(layers.get(step, step) for step in tensor.path.split("/"))


def _unique(tensors: list[Stored], spell: Callable[[Stored], str]) -> dict[str, str]:
    uses = collections.Counter(map(spell, tensors))
    return {spell(tensor): tensor.key for tensor in tensors if uses[spell(tensor)] == 1}


def _weights(tensors: Iterable[Stored]) -> dict[str, Weight]:
    return {t.key: Weight(t.key, (t.path,), t.name) for t in tensors if t.role != "optimizer"}

"""Pairs a variable that one side holds whole with the other side's shards of it.

A checkpoint stores a `ShardedVariable` as one tensor, and a traced model as `table/0`, `table/1`.
"""

import collections
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.weights.editable import EditableWeights
from export_pipeline.transforms.weights.inventory import Weight
from export_pipeline.transforms.weights.matching import Matching, Rules, match
from export_pipeline.transforms.weights.values import Value


class Joined:
    """A model's weights and values, with each full run of shards among `loose` as one."""

    def __init__(self, editable: EditableWeights, loose: Collection[Weight]) -> None:
        self.weights, self.values = dict(editable.weights), dict(editable.values)
        self.shards: dict[str, dict[str, Value]] = {}
        for path, run in _runs(loose, editable.values).items():
            name = re.sub(r"/part_0$", "", run[0].name)
            self.shards[path] = {weight.key: editable.values[weight.key] for weight in run}
            self.weights[path] = Weight(path, (path,), name)
            self.values[path] = _concatenated(list(self.shards[path].values()))
            for weight in run:
                del self.weights[weight.key]


def match_shards(
    model: EditableWeights, stored: EditableWeights, rules: Rules
) -> tuple[Matching, Joined]:
    """As `match`. The pairs name keys of the view of `stored` that is returned with them."""
    plain = match(model.weights, model.needed, stored.weights, rules)
    ours, theirs = Joined(model, plain.missing), Joined(stored, plain.unused)
    if plain.missing and (ours.shards or theirs.shards):
        needed = (model.needed & ours.weights.keys()) | ours.shards.keys()
        joined = match(ours.weights, needed, theirs.weights, rules)
        pairs = {key: other for key, other in joined.pairs.items() if key not in ours.shards}
        for key in ours.shards.keys() & joined.pairs.keys():
            pairs |= _cut(theirs, joined.pairs[key], ours.shards[key])
        if not joined.missing:
            return replace(joined, pairs=pairs), theirs
    return plain, Joined(stored, ())


def _runs(weights: Collection[Weight], values: Mapping[str, Value]) -> dict[str, list[Weight]]:
    """By their parent's path: weights numbered from 0 that differ only in their number of rows."""
    children: dict[str, dict[str, Weight]] = collections.defaultdict(dict)
    for weight in weights:
        if weight.paths and values[weight.key].shape:
            parent, _, number = weight.paths[0].rpartition("/")
            children[parent][number] = weight
    return {
        parent: [held[str(number)] for number in range(len(held))]
        for parent, held in children.items()
        if parent and held.keys() == set(map(str, range(len(held))))
        if len({(values[w.key].dtype, values[w.key].shape[1:]) for w in held.values()}) == 1
    }


def _concatenated(parts: list[Value]) -> Value:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Value(parts[0].dtype, shape, lambda: itertools.chain(*(p.blocks() for p in parts)))


def _cut(stored: Joined, key: str, shards: Mapping[str, Value]) -> dict[str, str]:
    """Adds a piece of `key` for each shard, and returns the piece's key by the shard's."""
    whole, start = stored.values[key], 0
    shape = _concatenated(list(shards.values())).shape
    if whole.shape != shape:
        raise ExportError(
            f"The shards of {stored.weights[key].label} make up {list(shape)} in the model, and it "
            f"is stored as {list(whole.shape)}. List it under `ignore`, or build the model to fit."
        )
    pairs = {}
    for shard, value in shards.items():
        pairs[shard] = piece = f"{key}[{start}:]"
        stored.weights[piece] = stored.weights[key]
        stored.values[piece] = _piece(whole, start, value.shape)
        start += math.prod(value.shape)
    return pairs


def _piece(whole: Value, start: int, shape: tuple[int, ...]) -> Value:
    def chunks() -> Iterator[np.ndarray]:
        at, stop = 0, start + math.prod(shape)
        for block in whole.blocks():  # To the end, where the checksum is checked.
            if start < at + block.size and at < stop:
                yield block[max(0, start - at) : stop - at]
            at += block.size

    return Value(whole.dtype, shape, chunks)

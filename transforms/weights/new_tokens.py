"""Checks that a token beyond the old vocabulary's size reads its own row.

A graph that clips ids, or takes them modulo the old size, answers rightly for every kept token. So
the rows of one new token and one kept token are swapped, in a copy of the remapped model: wherever
the kept token notices that, the new one has to.
"""

import itertools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.gate.measures import is_float, widened
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoadedModel, LoaderError
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.samples.generated.examples import example_features
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.weights.editable import EditableWeights
from export_pipeline.transforms.weights.tokens import Change
from export_pipeline.transforms.weights.values import moved_rows

_Pair = tuple[int, int]
"""The places of the new token and of the kept one."""


def stray_token(
    remapped: Path, change: Change, rows: Mapping[str, tuple[int, int]], calls: Sequence[Call]
) -> str | None:
    """A new token that never reaches its row. `rows` has each key's axis and first token's row."""
    # A model may fold case or strip punctuation, and so never see any other token.
    plain = np.array([token.isalnum() and token == token.lower() for token in change.new])
    beyond = np.arange(len(change.new)) >= len(change.old)
    new, kept = (np.flatnonzero(x) for x in (beyond & (change.mapping < 0), change.mapping >= 0))
    if not new.size:
        return None
    new, kept = (x[plain[x]] if plain[x].any() else x for x in (new, kept))
    pair = int(new[-1]), int(kept[len(kept) // 2])
    words = [change.new[place] for place in pair]
    folder = remapped.with_name("swapped")
    swaps = _write_swapped(EditableWeights(remapped), rows, pair, folder)
    numbers = [*swaps.values()]
    if all(map(is_integer, words)):
        numbers.append((int(words[0]), int(words[1])))
    try:
        with ModelRunner.source(remapped) as real, ModelRunner.source(folder) as swapped:
            models = real.load("cpp"), swapped.load("cpp")
            for name, call in {call.signature: call for call in calls}.items():
                parses = example_features(real.model, name) is not None
                texts = words if plain[pair[0]] else words[1:] * 2
                for requests in _readings(call.inputs, texts, numbers, parses):
                    if _only_kept_notices(models, name, requests, swaps):
                        return words[0]
    finally:
        shutil.rmtree(folder)
    return None


def _write_swapped(
    editable: EditableWeights, rows: Mapping[str, tuple[int, int]], pair: _Pair, folder: Path
) -> dict[int, _Pair]:
    """Returns the two rows, for each number of rows that a variable has."""
    swaps = {}
    for key, (axis, offset) in rows.items():
        order = np.arange(editable.values[key].shape[axis])
        swaps[len(order)] = new, kept = offset + pair[0], offset + pair[1]
        order[[new, kept]] = kept, new
        editable.values[key] = moved_rows(editable.values[key], order, axis, 0.0)
    editable.write(folder)
    return swaps


def _readings(
    inputs: Arrays, words: Sequence[str], numbers: Sequence[_Pair], parses: bool
) -> Iterator[list[Arrays]]:
    """A request for each of the two tokens: in the text, and then in each integer input."""
    yield [
        {name: with_words(x, itertools.repeat(word), parses) for name, x in inputs.items()}
        for word in words
    ]
    for pair, (name, values) in itertools.product(numbers, inputs.items()):
        if values.dtype.kind in "iu" and max(pair) <= np.iinfo(values.dtype).max:
            yield [inputs | {name: np.full_like(values, number)} for number in pair]


def _only_kept_notices(
    models: Sequence[LoadedModel], signature: str, requests: list[Arrays], swaps: dict[int, _Pair]
) -> bool:
    try:
        answers = [[model.run(signature, request) for model in models] for request in requests]
    except LoaderError:
        return False
    new, kept = (
        any(_differs(real[name], swapped[name], swaps) for name in real)
        for real, swapped in answers
    )
    return kept and not new


def _differs(real: np.ndarray, swapped: np.ndarray, swaps: dict[int, _Pair]) -> bool:
    """Leaves out the two columns of an output layer, which are swapped whatever was asked."""
    if real.shape != swapped.shape or not is_float(real):
        return False
    if real.ndim and real.shape[-1] in swaps:
        real, swapped = (np.delete(x, swaps[x.shape[-1]], -1) for x in (real, swapped))
    return not np.allclose(widened(real), widened(swapped), 1e-5, 1e-8, equal_nan=True)


def is_integer(token: str) -> bool:
    """Whether an int64 input could carry the token itself."""
    return token.isdecimal() and len(token) < 19


def with_words(values: np.ndarray, words: Iterator[str], parses: bool) -> np.ndarray:
    if values.dtype != object:
        return values
    texts = [_example_with(text, words) if parses else next(words).encode() for text in values.flat]
    return np.array(texts, object).reshape(values.shape)


def _example_with(serialized: bytes, words: Iterator[str]) -> bytes:
    example = tf.train.Example.FromString(serialized)
    for _, feature in sorted(example.features.feature.items()):
        for position in range(len(feature.bytes_list.value)):
            feature.bytes_list.value[position] = next(words).encode()
    return example.SerializeToString()

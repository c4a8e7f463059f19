"""Ways to make up the values of one input, from the most telling to the most harmless."""

import base64
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from export_pipeline.transforms.samples.generated.usage import InputUsage

Shape = tuple[int, ...]
Draw = Callable[[np.random.Generator, Shape], NDArray[Any]]

_WORDS = [b"the", b"a", b"is", b"not", b"very", b"good", b"bad", b"red", b"city", b"1", b"20"]
_UNKNOWN_SHARE = 0.1
_IMAGE_DECODERS = {"DecodeImage", "DecodeJpeg", "DecodePng"}


def ladder(
    name: str, dtype: tf.DType, usage: InputUsage, vocabularies: list[list[Any]]
) -> list[Draw]:
    """The draws to try, in order. The last two are those that most models accept."""
    if dtype == tf.string:
        texts = _text_ladder(usage, vocabularies)
        return list(map(_in_base64, texts)) if "DecodeBase64" in usage.ops else texts
    draws: list[Draw] = [_mask] if "mask" in name.lower() and not usage.sizes else []
    if dtype == tf.bool:
        return [*draws, _ids(2), _filled(0), _filled(1)]
    if vocabularies:
        draws += [_keys(vocabularies, unknown=0), _keys(vocabularies)]
    most = dtype.max + 1 if dtype.is_integer else 2**24
    draws += [_ids(min(size, most)) for size in usage.sizes]
    if not dtype.is_integer:
        return [*draws, _normal, _fractions, _filled(1)]
    draws.append(_ids(256 if dtype == tf.uint8 else 8))
    return [*draws, _ids(5, first=1), _ids(2), _filled(0), _filled(1)]


def _text_ladder(usage: InputUsage, vocabularies: list[list[Any]]) -> list[Draw]:
    numbers = _each(lambda random: b"%d" % random.integers(1, 8))
    if usage.ops & _IMAGE_DECODERS:
        return [_each(_picture)]
    if usage.csv_fields:
        return [_each(lambda random: b",".join(numbers(random, (usage.csv_fields,))))]
    if "StringToNumber" in usage.ops:
        return [numbers]
    words = vocabularies or [_WORDS]
    draws = [_keys(words, unknown=b"unheard-of"), _keys(words)]
    if usage.ops & {"StringSplit", "StringSplitV2"}:
        draws = [*map(_sentences, draws), *draws]
    return [*draws, numbers]


def _normal(random: np.random.Generator, shape: Shape) -> NDArray[Any]:
    return random.standard_normal(shape)


def _fractions(random: np.random.Generator, shape: Shape) -> NDArray[Any]:
    return random.uniform(0.05, 0.95, shape)


def _filled(value: int) -> Draw:
    return lambda _, shape: np.full(shape, value)


def _ids(end: int, first: int = 0) -> Draw:
    def draw(random: np.random.Generator, shape: Shape) -> NDArray[Any]:
        ids = random.integers(first, end, shape)
        # The ends of a table are where an index goes wrong, and they show if the range is too wide.
        if ids.size > 2:
            ids.flat[0], ids.flat[-1] = first, end - 1
        return ids

    return draw


def _mask(random: np.random.Generator, shape: Shape) -> NDArray[Any]:
    """Ones and then padding, with at least one 1 in each row."""
    if not shape:
        return np.ones(())
    return np.arange(shape[-1]) <= random.integers(0, max(shape[-1], 1), (*shape[:-1], 1))


def _keys(vocabularies: Sequence[Sequence[Any]], unknown: Any = None) -> Draw:
    def pick(random: np.random.Generator) -> Any:
        if unknown is not None and random.random() < _UNKNOWN_SHARE:
            return unknown
        keys = vocabularies[int(random.integers(len(vocabularies)))]
        return keys[int(random.integers(len(keys)))]

    return _each(pick)


def _sentences(words: Draw) -> Draw:
    return _each(lambda random: b" ".join(words(random, (int(random.integers(1, 9)),))))


def _in_base64(texts: Draw) -> Draw:
    return _each(lambda random: base64.urlsafe_b64encode(texts(random, (1,))[0]))


def _picture(random: np.random.Generator) -> bytes:
    return _pictures()[random.integers(len(_pictures()))]


@functools.cache
def _pictures() -> list[bytes]:
    """Every one of TensorFlow's image decoders reads PNG."""
    pixels = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8)
    return [tf.io.encode_png(picture).numpy() for picture in pixels]


def _each(pick: Callable[[np.random.Generator], Any]) -> Draw:
    def draw(random: np.random.Generator, shape: Shape) -> NDArray[Any]:
        return np.array([pick(random) for _ in range(math.prod(shape))], object).reshape(shape)

    return draw

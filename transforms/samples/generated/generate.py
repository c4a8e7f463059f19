"""Seeded inputs for a signature that has no samples.

The graph suggests values (`usage`), and the model decides: shapes and values are tried, from the
most telling down, until it accepts them. Then each input is raised again as far as it will go.
"""

import itertools
import math
import operator
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from export_pipeline.transforms.runtime.loaders import LoaderError, TimedOut
from export_pipeline.transforms.samples.generated import draws, examples
from export_pipeline.transforms.samples.generated.draws import Draw, Shape
from export_pipeline.transforms.samples.generated.layouts import Layout, layouts
from export_pipeline.transforms.samples.generated.usage import InputUsage, InputUsages
from export_pipeline.transforms.samples.generated.vocabulary import Vocabularies
from export_pipeline.transforms.samples.records import serialized_example
from export_pipeline.transforms.savedmodel.endpoints import Arrays, Endpoint, as_array

_LENGTHS = (8, 1, 2, 3, 4, 32, 64, 128, 224)
_BATCHES = (None, 1, 2, 3, 4, 8)
_RANKS = (1, 2, 0, 3, 4)
_MOST_FORMS = 150
_MOST_TIMEOUTS = 6
_MOST_HINTED_SIZES = 12
_MOST_VALUES = 1 << 24
_VALUES_IN_A_BATCH = 1 << 16
_CALLS_OF_A_FIXED_SIZE = 8
_SHIFTS = {"100 times as large": (100, 0), "around 100": (1, 100), "around 10,000": (1, 10_000)}
_FEWEST_SHIFTED_ROWS = 3
_ENDLESS = "they keep one of its loops from ending"

Slot = tuple[str, str]
"""Something to draw values for: an input, and the name of a feature inside it or ''."""


@dataclass(frozen=True)
class Recipe:
    layout: Layout
    batch: int | None
    """None for batches of several sizes."""
    length: int
    rank: int
    rungs: Mapping[Slot, int] = field(default_factory=dict)
    """For each slot, which draw of its ladder to use."""
    size: int = 1
    offset: int = 0
    """Amounts, as against ids and masks, are multiplied by `size` and moved by this."""

    def values_in(self, batch: int) -> int:
        shapes, _ = self.layout.arrange(batch, self.length, self.rank)
        return sum(map(math.prod, shapes.values()))

    def batches(self) -> list[int]:
        row = self.values_in(1)
        if self.batch or row == self.values_in(2):
            return [self.batch or 1] * _CALLS_OF_A_FIXED_SIZE
        # Small inputs get over 100 rows, so that one unlucky row leaves an agreement above 0.99.
        rows = min(max(_VALUES_IN_A_BATCH // max(row, 1), 2), 32)
        return [rows, 1, 2 * rows, rows]


@dataclass(frozen=True)
class Requests:
    """Those of a recipe that the model has accepted."""

    maker: "_Maker"
    recipe: Recipe

    def plain(self) -> list[Arrays]:
        return list(self.maker.requests(self.recipe))

    def shifted(self) -> Iterator[tuple[str, Arrays]]:
        """A few rows at each of several sizes and offsets, if the inputs hold any amounts."""
        rows = itertools.accumulate(self.recipe.batches())
        calls = 1 + sum(so_far < _FEWEST_SHIFTED_ROWS for so_far in rows)
        for shift, (size, offset) in _SHIFTS.items() if self.maker.amounts else ():
            requests = self.maker.requests(replace(self.recipe, size=size, offset=offset))
            yield from ((shift, request) for request in itertools.islice(requests, calls))


def generate(
    usages: InputUsages,
    inputs: Mapping[str, Endpoint],
    ask: Callable[[Arrays], Arrays | LoaderError],
) -> Requests:
    """Requests that `ask` answers, if possible without NaNs. Raises its first complaint if none."""
    maker = _Maker(usages, inputs)
    return Requests(maker, _Search(maker, ask).run())


class _Maker:
    """Turns a recipe into requests. The same recipe always gives the same ones."""

    def __init__(self, usages: InputUsages, inputs: Mapping[str, Endpoint]) -> None:
        self.inputs = inputs
        self.ladders: dict[Slot, list[Draw]] = {}
        self.amounts: set[Slot] = set()
        self._features: dict[str, dict[str, examples.Parsed]] = {}
        vocabularies = Vocabularies(usages)

        def add(slot: Slot, dtype: tf.DType, usage: InputUsage) -> None:
            has_keys = usage.tables and (dtype == tf.string or dtype.is_integer)
            keys = vocabularies.keys(usage.tables, dtype) if has_keys else []
            self.ladders[slot] = draws.ladder(slot[1] or slot[0], dtype, usage, keys)
            is_count = dtype in (tf.int32, tf.int64) and "MatMul" in usage.ops
            is_key = usage.sizes or keys or "mask" in (slot[1] or slot[0]).lower()
            if (dtype.is_floating or is_count) and not is_key:
                self.amounts.add(slot)

        for name, endpoint in inputs.items():
            usage = usages.of_input(endpoint)
            self._features[name] = examples.parsed_features(usages, usage.parsers)
            for feature, parsed in self._features[name].items():
                add((name, feature), tf.as_dtype(parsed.feature.dtype), usages.of(parsed.values))
            if not self._features[name]:
                add((name, ""), endpoint.dtype, usage)

    def form(self, recipe: Recipe) -> object:
        """Equal for recipes that differ only in sizes that this signature does not use."""
        features = (p.feature for parsed in self._features.values() for p in parsed.values())
        length = recipe.length if any(feature.shape is None for feature in features) else 0
        shapes, indices = recipe.layout.arrange(recipe.batch or 5, recipe.length, recipe.rank)
        return length, tuple(shapes.items()), tuple(indices), recipe.batch is None

    def requests(self, recipe: Recipe) -> Iterator[Arrays]:
        for number, batch in enumerate(recipe.batches()):
            shapes, indices = recipe.layout.arrange(batch, recipe.length, recipe.rank)
            arrays = {name: self._values(recipe, name, s, number) for name, s in shapes.items()}
            arrays |= indices
            yield {name: as_array(arrays[name], e.dtype) for name, e in self.inputs.items()}

    def _values(self, recipe: Recipe, name: str, shape: Shape, number: int) -> NDArray[Any]:
        if not self._features[name]:
            return self._draw(recipe, (name, ""), shape, number)
        count, columns = math.prod(shape), {}
        for key, (feature, _) in self._features[name].items():
            row = (recipe.length,) if feature.shape is None else feature.shape
            drawn = self._draw(recipe, (name, key), (count, math.prod(row)), number)
            columns[key] = drawn.astype(feature.dtype)
        rows = ({key: column[row] for key, column in columns.items()} for row in range(count))
        return np.array([serialized_example(row) for row in rows], object).reshape(shape)

    def _draw(self, recipe: Recipe, slot: Slot, shape: Shape, number: int) -> NDArray[Any]:
        random = np.random.default_rng([zlib.crc32(repr(slot).encode()), number])
        values = np.asarray(self.ladders[slot][recipe.rungs[slot]](random, shape))
        return np.asarray(values * recipe.size + recipe.offset) if slot in self.amounts else values


class _Search:
    def __init__(self, maker: _Maker, ask: Callable[[Arrays], Arrays | LoaderError]) -> None:
        self._maker, self._ask = maker, ask
        self._complaints: list[LoaderError] = []
        self._timeouts = 0

    def run(self) -> Recipe:
        fallback = None
        for form in itertools.islice(self._forms(), _MOST_FORMS):
            # An image that is too small for its network gives NaNs; another batch size would too.
            if fallback and replace(form, length=0) != replace(fallback, length=0, rungs={}):
                continue
            for rung in (0, -2, -1):
                rungs = {slot: rung % len(ladder) for slot, ladder in self._maker.ladders.items()}
                recipe = replace(form, rungs=rungs)
                if telling := self._is_telling(recipe):
                    return self._raised(recipe)
                if telling is not None:
                    fallback = fallback or recipe
        if fallback:
            return fallback
        if self._timeouts:
            raise TimedOut(_ENDLESS)
        raise self._complaints[0] if self._complaints else LoaderError("they would be too large")

    def _is_telling(self, recipe: Recipe) -> bool | None:
        """Whether the answers hold values and no NaN; None if the model rejects a request."""
        has_values = False
        for request in self._maker.requests(recipe):
            if isinstance(answer := self._ask(request), LoaderError):
                self._complaints.append(answer)
                self._timeouts += isinstance(answer, TimedOut)
                if self._timeouts >= _MOST_TIMEOUTS:
                    raise TimedOut(_ENDLESS)
                return None
            if any(np.any(values != values) for values in answer.values()):  # Only NaN does.
                return False
            has_values = has_values or any(values.size for values in answer.values())
        return has_values

    def _raised(self, recipe: Recipe) -> Recipe:
        for slot, rung in dict(recipe.rungs).items():
            better = (replace(recipe, rungs={**recipe.rungs, slot: r}) for r in range(rung))
            recipe = next(filter(self._is_telling, better), recipe)
        return recipe

    def _forms(self) -> Iterator[Recipe]:
        """Recipes without rungs: the usual sizes, and those that the model's complaints name."""
        inputs = self._maker.inputs
        ranks = _RANKS if any(endpoint.shape is None for endpoint in inputs.values()) else (1,)
        axes: list[Sequence[Any]] = [layouts(inputs), _BATCHES, _LENGTHS, ranks]
        # Every axis leaves its first choice before any is exhausted.
        points = sorted(itertools.product(*(range(len(axis)) for axis in axes)), key=sum)
        choices = (map(operator.getitem, axes, point) for point in points)
        pending = list(itertools.starmap(Recipe, choices))
        tried, hinted = set(), set[int]()
        while pending:
            recipe = pending.pop(0)
            if recipe.values_in(recipe.batch or 2) > _MOST_VALUES:
                continue
            if (form := self._maker.form(recipe)) in tried:
                continue
            tried.add(form)
            yield recipe
            for size in _sizes_in(self._complaints[-1]) if self._complaints else ():
                if size not in hinted and len(hinted) < _MOST_HINTED_SIZES:
                    hinted.add(size)
                    pending[1:1] = [replace(recipe, length=size), replace(recipe, batch=size)]


def _sizes_in(complaint: LoaderError) -> list[int]:
    """`Incompatible shapes: [32,8] vs. [100]` suggests 32, 8 and 100."""
    numbers = map(int, re.findall(r"(?<![\w./:-])\d{1,5}(?![\w/]|\.\d)", str(complaint)))
    return [number for number in numbers if number > 1]

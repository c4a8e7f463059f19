"""Works out what `images` leaves open: the input, the size, the scale and the deciding output."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.class_names import top_classes
from export_pipeline.transforms.gate.measures import Array, is_float
from export_pipeline.transforms.gate.producers import producers_of
from export_pipeline.transforms.images.signature import Head, ImageInput
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.samples.calls import input_specs
from export_pipeline.transforms.samples.feeds import read_batches
from export_pipeline.transforms.samples.files import CLASS_NAME, SampleFiles
from export_pipeline.transforms.samples.generated.usage import InputUsages
from export_pipeline.transforms.samples.images import FOLDER, IMAGE, ImageTable, are_images
from export_pipeline.transforms.samples.pixels import PLAIN, SCALES, Recipe, layout_of
from export_pipeline.transforms.samples.specs import BadValue, dtype_text
from export_pipeline.transforms.savedmodel.endpoints import Arrays, endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.shapes import shape_text
from export_pipeline.transforms.text import listing, suggestion

_USUAL_SIDE = 224
_MOST_TRIED = 48
_BATCH = 16
_PRODUCTS = ("Conv", "Depthwise", "MatMul", "_Fused")


def leaves_pixels_unscaled(model: SavedModel, signature: str) -> bool:
    """Whether an input reaches the weights as it comes, so that the graph shows no scale."""
    usages, inputs = InputUsages(model), endpoints(model.signatures[signature].inputs).values()
    return any(op.startswith(_PRODUCTS) for one in inputs for op in usages.of_input(one).ops)


class Chooser:
    """Asks the one signature that `runner` has."""

    def __init__(self, runner: ModelRunner, given: Mapping[str, Any]) -> None:
        ((self._name, own),) = runner.signatures.items()
        self._runner, self._given = runner, given
        self._inputs = input_specs(endpoints(runner.model.signatures[own].inputs))
        self.takes = self._input()
        self.recipe = replace(Recipe.of(given), size=self._size())
        if self.recipe.scale not in self._scales():
            raise ExportError(
                f"`images`: the scale {self.recipe.scale} does not suit {self._described()}. "
                f"The choices are {listing(self._scales())}."
            )

    def head(self, names: Sequence[str], kinds: Mapping[str, str]) -> Head | None:
        """Of several that fit, such as logits and their softmax, all must decide alike."""
        noise = np.random.default_rng(0).integers(0, 256, (8, 2, 2, 3), np.uint8)
        answer = self._answer(self.recipe, [tf.io.encode_png(image).numpy() for image in noise])
        widths = {n: math.prod(a.shape[1:]) for n, a in answer.items() if is_float(a)}
        if named := self._given.get("output"):
            if named not in widths:
                raise ExportError(
                    f"`images`: {named!r} holds no scores. {suggestion(named, widths)}"
                )
            widths = {named: widths[named]}
        producers, heads = producers_of(self._runner.model, self._runner.signatures), []
        for output, width in widths.items():
            if not names or len(names) == max(width, 2):
                is_logit = producers[self._name, output].ops == {"product"}
                is_logit = kinds[output] == "logits" if output in kinds else is_logit
                heads.append(Head(output, width == 1, 0 if is_logit else 0.5))
        decisions = {tuple(top_classes(answer[h.output], h.threshold)) for h in heads}
        if not names:
            return heads[0] if len(decisions) == 1 else None
        if CLASS_NAME in answer:
            raise ExportError(f"The model has an output {CLASS_NAME!r}. Remove `class_names`.")
        if not heads:
            has = ", ".join(f"{output!r} has {width:,}" for output, width in widths.items())
            raise ExportError(
                f"`class_names` has {len(names):,} names, and no output has as many scores: "
                f"{has or 'none holds floats'}. List every class once, in the order of the scores."
            )
        if len(decisions) > 1:
            raise ExportError(
                f"`class_names` fits the outputs {listing(h.output for h in heads)}. Choose one: "
                f"`images: {{output: {heads[0].output}}}`."
            )
        return heads[0]

    def scale(
        self, samples: SampleFiles | None, label: str | None, head: Head | None
    ) -> tuple[str, str | None]:
        """The scale, and the reason for it if there is one."""
        if "scale" in self._given:
            return self.recipe.scale, "as set"
        if len(self._scales()) == 1:
            return PLAIN, "as the input holds whole numbers"
        if samples and not are_images(samples.files):
            return self._by_range(samples, label)
        if samples and head and label and label.lower() == FOLDER:
            return self._by_accuracy(ImageTable(samples), head)
        return PLAIN, None

    def _by_range(self, samples: SampleFiles, label: str | None) -> tuple[str, str | None]:
        with contextlib.suppress(ExportError):  # The gate says what is wrong with the samples.
            pixels = next(read_batches(samples, self._inputs, label)).inputs
            low, high = (float(end(pixels[self.takes.name])) for end in (np.min, np.max))
            for name in self._scales():
                if SCALES[name].holds(low, high):
                    return name, "going by the range of the samples"
        return PLAIN, None

    def _by_accuracy(self, table: ImageTable, head: Head) -> tuple[str, str | None]:
        step = math.ceil(len(table.files) / _MOST_TRIED)
        files, labels = [], []
        for row in table.good_rows([IMAGE]):
            if (row.line - 1) % step == 0 and row.values[FOLDER]:
                try:
                    self.recipe.row(row.values[IMAGE], self.takes.spec)
                except BadValue as problem:
                    raise table.error(row.line, problem) from None
                files.append(row.values[IMAGE])
                labels.append(table.classes[row.values[FOLDER]])
        if not files:
            return PLAIN, None

        @functools.cache
        def right(scale: str) -> Array:
            scores = self._answer(replace(self.recipe, scale=scale), files)[head.output]
            return np.asarray(top_classes(scores, head.threshold) == labels)

        def beats(scale: str, other: str) -> bool:
            """By a sign test or, as a few samples can show no more, by having no fault."""
            won, lost = (right(scale) > right(other)).sum(), (right(scale) < right(other)).sum()
            return bool(won - lost > 2 * math.sqrt(won + lost) or (won and right(scale).all()))

        others = [name for name in self._scales() if name != PLAIN]
        better = (name for name in others if not right(PLAIN).all() and beats(name, PLAIN))
        best = max(better, key=lambda name: right(name).sum(), default=PLAIN)
        why = f"which gets {right(best).sum()} of {len(files)} samples right"
        is_shown = best != PLAIN or right(PLAIN).all() or all(beats(PLAIN, n) for n in others)
        return best, why if is_shown else None

    def _answer(self, recipe: Recipe, files: Sequence[bytes]) -> Arrays:
        parts = list(self._answers(recipe, files))
        alike = (n for n in parts[0] if len({n in p and p[n].shape[1:] for p in parts}) == 1)
        return {name: np.concatenate([part[name] for part in parts]) for name in alike}

    def _answers(self, recipe: Recipe, files: Sequence[bytes]) -> Iterator[Arrays]:
        """Of the outputs that have an entry for each image."""
        size = self.takes.batch or _BATCH
        for start in range(0, len(files), size):
            some = list(files[start : start + size])
            filled = some + some[-1:] * ((self.takes.batch or 0) - len(some))
            answer = self._runner.attempt(Call(self._name, self.takes.request(recipe, filled)))
            if isinstance(answer, LoaderError):
                raise ExportError(
                    f"`images`: {self._name} fails on images of size {list(recipe.size or ())}: "
                    f"{answer} If that is open, set `images: {{size: [HEIGHT, WIDTH]}}`."
                )
            yield {n: a[: len(some)] for n, a in answer.items() if a.shape[:1] == (len(filled),)}

    def _input(self) -> ImageInput:
        for name, spec in self._inputs.items():
            if len(self._inputs) == 1 and (layout := layout_of(spec)):
                return ImageInput(name, spec, layout)
        raise ExportError(
            "`images` needs a signature with one input, a batch of images with 1 or 3 channels. "
            f"{self._name} takes {self._described()}. Remove `images`, or choose another "
            "serving_default with `signatures`."
        )

    def _size(self) -> list[int]:
        sides = zip(self.takes.layout.size, self._given.get("size") or (None, None), strict=True)
        size = [fixed or given or _USUAL_SIDE for fixed, given in sides]
        if size != list(self._given.get("size") or size):
            raise ExportError(f"`images`: `size` does not fit {self._described()}. Leave it out.")
        return size

    def _scales(self) -> list[str]:
        if self.takes.spec.dtype.kind in "iu":
            return [PLAIN]
        return [name for name in SCALES if len(SCALES[name].mean) <= self.takes.layout.channels]

    def _described(self) -> str:
        specs = self._inputs.items()
        inputs = (f"{n!r}, {dtype_text(s.dtype)} {shape_text(s.shape)}" for n, s in specs)
        return "; ".join(inputs) or "nothing"

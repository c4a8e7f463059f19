"""A transform and a model as the signatures of one SavedModel."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.tft_bundle import raw
from export_pipeline.transforms.tft_bundle.join import join
from export_pipeline.transforms.tft_bundle.raw import RawFeature
from export_pipeline.transforms.tft_bundle.transform import Features, Transform
from export_pipeline.transforms.tracing import naming

EXAMPLES_INPUT = "examples"


class Chain:
    """Raw features, through the transform, and then through one signature of a model, if any."""

    def __init__(
        self, transform: Transform, signature: Any = None, label: str | None = None
    ) -> None:
        """Without a signature it gives every output of the transform that needs no `label`."""
        self.transform, self._signature = transform, signature
        if signature is None:
            self.links = {}
            self.outputs = [
                n for n in sorted(transform.outputs) if label not in transform.needs([n])
            ]
        else:
            self.links = join(transform.outputs, signature.structured_input_signature[1])
            self.outputs = sorted({link.output for link in self.links.values()})
        needed = transform.needs(self.outputs)
        self.features = {name: RawFeature(name, transform.inputs[name]) for name in needed}
        fixed = [link.spec.shape[0] for link in self.links.values() if link.is_batched]
        self.batch = next(filter(None, fixed), None)

    @property
    def answers_in_numbers(self) -> bool:
        """Whether there is a model, and it names no classes."""
        outputs = self._signature.outputs if self._signature else ()
        return bool(outputs) and all(output.dtype != tf.string for output in outputs)

    def functions(self) -> tuple[Any, Any]:
        """To be saved: one that takes raw features by name, and one that takes tf.Examples."""
        pruned = self.transform.pruned(self.outputs)
        specs = {name: feature.spec(self.batch) for name, feature in self.features.items()}

        @tf.function(input_signature=[specs], autograph=False)
        def plain(features: Features) -> Features:
            return self.finish(pruned(raw.from_plain(self.features, features)))

        @tf.function(
            input_signature=[tf.TensorSpec([self.batch], tf.string, EXAMPLES_INPUT)],
            autograph=False,
        )
        def parsing(examples: tf.Tensor) -> Features:
            return self.finish(pruned(raw.from_examples(self.features, examples)))

        return plain, parsing

    def references(self) -> tuple[Callable[[Features], Features], Callable[[Features], Features]]:
        """What those two must answer: the whole transform as it was saved, and then the model."""

        def plain(request: Features) -> Features:
            tensors = {n: tf.constant(request[n], f.dtype) for n, f in self.features.items()}
            rows = len(next(iter(tensors.values())))
            return self._one_after_the_other(raw.from_plain(self.features, tensors), rows)

        def parsing(request: Features) -> Features:
            examples = request[EXAMPLES_INPUT]
            given = raw.from_examples(self.features, examples)
            return self._one_after_the_other(given, len(examples))

        return plain, parsing

    def _one_after_the_other(self, given: Features, rows: int) -> Features:
        transform = self.transform
        try:
            others = transform.inputs.keys() - given.keys()
            fillers = {n: RawFeature(n, transform.inputs[n]).filler(rows) for n in others}
            transformed = transform.whole({**fillers, **given})
        except (tf.errors.OpError, ValueError):  # It checks a feature that the bundle does without.
            transformed = transform.pruned(self.outputs)(given)
        answer = self.finish(transformed)
        parts = tf.nest.flatten(answer, expand_composites=True)
        return dict(zip(naming.output_names(answer, "The bundle"), parts, strict=True))

    def finish(self, transformed: Features) -> Mapping[str, Any]:
        if self._signature is None:
            return {name: transformed[name] for name in self.outputs}
        return self._signature(
            **{name: link.value(transformed) for name, link in self.links.items()}
        )

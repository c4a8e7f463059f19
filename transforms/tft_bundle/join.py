"""Pairs a transform's outputs with a signature's inputs, by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.table import find_column
from export_pipeline.transforms.shapes import shape_text, sizes_of
from export_pipeline.transforms.text import listing, suggestion
from export_pipeline.transforms.tracing import naming


@dataclass(frozen=True)
class Link:
    """Where one input of the model comes from."""

    output: str
    part: int
    """Which of a sparse or ragged output's tensors; 0 for a dense one."""
    spec: tf.TensorSpec
    is_batched: bool
    """Whether its first axis counts the rows."""

    def value(self, transformed: Mapping[str, Any]) -> tf.Tensor:
        tensor = tf.nest.flatten(transformed[self.output], expand_composites=True)[self.part]
        ranks = (tensor.shape.rank, self.spec.shape.rank)
        if None not in ranks and ranks[0] != ranks[1]:
            tensor = tensor[..., None] if ranks[0] < ranks[1] else tf.squeeze(tensor, -1)
        return tf.ensure_shape(tensor, self.spec.shape)


def join(outputs: Mapping[str, Any], inputs: Mapping[str, tf.TensorSpec]) -> dict[str, Link]:
    """Nothing is cast, and the only change of shape is between [batch] and [batch, 1]."""
    offered: dict[str, tuple[str, int, tf.Tensor]] = {}
    for name, output in outputs.items():
        parts = tf.nest.flatten(output, expand_composites=True)
        ours = naming.input_specs({name: tf.type_spec_from_value(output)}, "The transform")
        # We call a sparse tensor's parts `x.indices` and so on; TensorFlow, `x`, `x_1` and `x_2`.
        for index, (our_name, part) in enumerate(zip(ours, parts, strict=True)):
            for part_name in {our_name, f"{name}_{index}" if index else name}:
                if part_name == name or part_name not in outputs:
                    offered[part_name] = (name, index, part)
    links = {}
    for name, spec in inputs.items():
        if (found := find_column(name, offered)) is None:
            hint = suggestion(name, [output for output in outputs if output not in inputs])
            raise ExportError(
                f"The model wants the feature {name!r}, which the transform does not give. "
                f"It gives {listing(sorted(outputs), 30)}. "
                + (hint if hint.endswith("?") else "Return it from the preprocessing function.")
            )
        output, index, part = offered[found]
        _check(name, outputs[output], part, spec)
        links[name] = Link(output, index, spec, part is outputs[output] and bool(spec.shape.rank))
    return links


def _check(name: str, output: Any, part: tf.Tensor, spec: tf.TensorSpec) -> None:
    shapes = [part.shape, part.shape.concatenate([1])]
    if part.shape.rank and part.shape.rank > 1 and part.shape[-1] == 1:
        shapes.append(part.shape[:-1])
    fits = any(spec.shape.is_compatible_with(shape) for shape in shapes)
    if fits and part.dtype == spec.dtype:
        return
    if part is not output:
        fault, advice = "kind", "Make it dense there, with tf.sparse.to_dense or to_tensor"
    elif part.dtype != spec.dtype:
        fault, advice = "dtype", f"Convert it to {spec.dtype.name} there"
    else:
        fault, advice = "shape", "Reshape it there"
    given = _described(output) + " (sparse or ragged)" * (part is not output)
    raise ExportError(
        f"The feature {name!r} has the wrong {fault}: the model wants {_described(spec)}, and the "
        f"preprocessing function gives {given}. {advice}, or change the model's input."
    )


def _described(value: Any) -> str:
    return f"{value.dtype.name} {shape_text(sizes_of(value.shape))}"

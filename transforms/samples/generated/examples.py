"""The features that a `tf.Example` signature reads, taken from its parse op."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import Place, Use
from export_pipeline.transforms.samples.generated.usage import InputUsages
from export_pipeline.transforms.samples.specs import Feature
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel


class Parsed(NamedTuple):
    """A feature, and the tensor in which its values leave the parse op."""

    feature: Feature
    values: Place


def example_features(
    model: SavedModel, signature: str, usages: InputUsages | None = None
) -> dict[str, Feature] | None:
    """The features of a signature whose one input is parsed as `tf.Example`s; else None."""
    inputs = list(endpoints(model.signatures[signature].inputs).values())
    if len(inputs) != 1 or inputs[0].dtype != tf.string:
        return None
    usages = usages or InputUsages(model)
    parsed = parsed_features(usages, usages.of_input(inputs[0]).parsers)
    return {name: one.feature for name, one in parsed.items()} or None


def parsed_features(usages: InputUsages, parsers: list[Use]) -> dict[str, Parsed]:
    """By name, every feature that these parse ops read."""
    found: dict[str, Parsed] = {}
    for parser in parsers:
        found |= dict(_features(usages, parser))
    return dict(sorted(found.items()))


def _features(usages: InputUsages, parser: Use) -> Iterator[tuple[str, Parsed]]:
    body, node, _ = parser
    inputs = list(zip(body.input_slots(node), body.inputs(node), strict=True))

    def constants(argument: str) -> list[NDArray[Any] | None]:
        return [usages.constant(Place(body, ref)) for s, ref in inputs if s.argument == argument]

    shapes = [ops.shape_of(shape) for shape in ops.attr(node, "dense_shapes").list.shape]
    defaults = constants("dense_defaults")
    for kind in ("dense", "sparse", "ragged"):
        # The three versions of the op hold their keys as attributes, as scalars or as one vector.
        keys = list(ops.attr(node, f"{kind}_keys").list.s)
        keys += [key for k in constants(f"{kind}_keys") if k is not None for key in k.flat]
        slots = enumerate(body.output_slots(node))
        outputs = [(n, slot.dtype) for n, slot in slots if slot.argument == f"{kind}_values"]
        for position, (key, (output, dtype)) in enumerate(zip(keys, outputs, strict=False)):
            shape, required = None, False
            if kind == "dense":
                shape, default = shapes[position], defaults[position]
                required = shape is not None and default is not None and not default.size
            feature = Feature(np.dtype(dtype.as_numpy_dtype), shape, required)
            yield key.decode(), Parsed(feature, Place(body, Ref(node.name, output)))

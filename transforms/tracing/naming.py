"""Names a function's inputs and outputs, and splits sparse and ragged ones into dense parts."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat.tf_private import leaves_with_paths
from export_pipeline.transforms.errors import ExportError


def input_specs(
    arguments: Mapping[str, Any], what: str, given: Mapping[tuple[Any, ...], str] | None = None
) -> dict[str, tf.TensorSpec]:
    """The dense inputs by name, in the order in which the function takes them.

    `arguments` are nests of specs by argument name; `given` names specs by their path in that.
    """
    leaves = [
        ((argument, *path), spec)
        for argument, nest in arguments.items()
        for path, spec in leaves_with_paths(nest)
        if isinstance(spec, tf.TypeSpec)
    ]
    own = [(given or {}).get(path) or getattr(spec, "name", None) for path, spec in leaves]
    # The keys of a dict are names enough, unless two arguments have the same key.
    short = [
        name or _joined(path[1:] if path[1:] and isinstance(path[1], str) else path)
        for name, (path, _) in zip(own, leaves, strict=True)
    ]
    counts = collections.Counter(short)
    names = [
        name if given_name or counts[name] == 1 else _joined(path)
        for name, given_name, (path, _) in zip(short, own, leaves, strict=True)
    ]
    return _dense_parts(zip(names, (spec for _, spec in leaves), strict=True), what, "input")


def output_names(outputs: Any, what: str) -> list[str]:
    """The names of the dense outputs, in the order in which the function gives them."""
    prefix = "" if isinstance(outputs, Mapping) or hasattr(outputs, "_fields") else "output_"
    named = [
        (prefix + ".".join(map(str, path or [0])), value)
        for path, value in leaves_with_paths(outputs)
        if value is not None and not isinstance(value, tf.Operation)
    ]
    if not named:
        raise ExportError(f"{what} returns no tensor. Return a tensor, or a dict of them.")
    specs = [(n, v if isinstance(v, tf.TypeSpec) else tf.type_spec_from_value(v)) for n, v in named]
    return list(_dense_parts(specs, what, "output"))


def with_name(spec: Any, name: str | None = None) -> Any:
    """Only a dense tensor's spec has a name."""
    return tf.TensorSpec(spec.shape, spec.dtype, name) if isinstance(spec, tf.TensorSpec) else spec


def _joined(path: Sequence[Any]) -> str:
    steps = (f"_{step}" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps)[1:]


def _dense_parts(
    specs: Iterable[tuple[str, tf.TypeSpec]], what: str, kind: str
) -> dict[str, tf.TensorSpec]:
    dense: dict[str, tf.TensorSpec] = {}
    for name, spec in specs:
        parts = tf.nest.flatten(spec, expand_composites=True)
        for suffix, part in zip(_suffixes(spec, len(parts)), parts, strict=True):
            if not isinstance(part, tf.TensorSpec) or part.dtype in (tf.resource, tf.variant):
                raise ExportError(
                    f"{what} has the {kind} {name!r}, a {type(spec).__name__}, which cannot "
                    "be sent over a wire. Use dense, sparse or ragged tensors."
                )
            if name + suffix in dense:
                raise ExportError(f"{what} has two {kind}s named {name + suffix!r}. Rename one.")
            dense[name + suffix] = tf.TensorSpec(part.shape, part.dtype)
    return dense


def _suffixes(spec: tf.TypeSpec, count: int) -> list[str]:
    if isinstance(spec, tf.SparseTensorSpec):
        return [".indices", ".values", ".dense_shape"]
    if isinstance(spec, tf.RaggedTensorSpec) and count > 1:
        levels = [f"_{level}" for level in range(count - 1)] if count > 2 else [""]
        return [".values", *(f".row_splits{level}" for level in levels)]
    return [f".component_{number}" for number in range(count)] if count > 1 else [""] * count

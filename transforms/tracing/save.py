"""Saves what a builder returned, with every variable, table and file that its signatures use."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.passes.devices import place
from export_pipeline.transforms.passes.strip import Dropped
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.output_names import OutputNames
from export_pipeline.transforms.tracing import finishing
from export_pipeline.transforms.tracing.editable import Editable, shaped_as
from export_pipeline.transforms.tracing.endpoints import (
    TracedSignature,
    trace_endpoints,
    with_output_names,
)
from export_pipeline.transforms.tracing.skeleton import Skeleton
from export_pipeline.transforms.tracing.state import Bound, CapturedState, refuse_unservable
from export_pipeline.transforms.tracing.summaries import without_summaries
from export_pipeline.transforms.user_code.functions import users_code
from export_pipeline.transforms.user_code.recording import recording


@dataclass(frozen=True)
class Traced:
    model: SavedModel

    functions: dict[str, TracedSignature]
    """By signature: the live functions, from a dict of arrays to a dict of tensors."""

    tracked: dict[str, list[Any]]
    """JSON: the variables, tables, lifted constants and assets."""

    asset_paths: list[str]
    """Where the assets were copied from."""

    warnings: tuple[str, ...]

    stripped: list[Dropped]


def save_traced(
    built: Any,
    folder: Path,
    signatures: Mapping[str, str] | None = None,
    *,
    device: str | None = None,
    keep_gradients: bool = False,
    output_names: OutputNames = None,
    strip_summaries: bool = False,
) -> Traced:
    """Writes a SavedModel into `folder`. No function of `built` is run.

    `signatures` maps new names to those of `built`. `device` and `output_names` are the config's
    keys. Custom gradients matter only to training.
    """
    with recording(tf.Module()) as made:
        endpoints = trace_endpoints(built, signatures)
    endpoints = with_output_names(endpoints, output_names) if output_names else endpoints
    stripped: list[Dropped] = []
    for name, endpoint in dict(endpoints).items() if strip_summaries else ():
        concrete, dropped = without_summaries(endpoint.concrete)
        endpoints[name] = replace(endpoint, concrete=concrete)
        stripped += [each for each in dropped if each not in stripped]
    editables = {f"Signature {n!r}": Editable.of(e.concrete) for n, e in endpoints.items()}
    refuse_unservable(editables)
    state = CapturedState()
    with users_code("Gathering the model's state"), _quietly():
        bound = state.bind(editables).values()
        functions = dict(zip(endpoints, map(_dense, bound, endpoints.values()), strict=True))
        skeleton = Skeleton(built, state)
    del made  # Held until here: a table made while tracing may have no other holder.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=keep_gradients)
    # AutoGraph is slow to convert TensorFlow's own wrappers, and only gradients could need it.
    save = tf.saved_model.save
    save = save if keep_gradients else tf.autograph.experimental.do_not_convert(save)
    with users_code("Saving the model"), _quietly():
        save(skeleton.root, str(folder), functions, options)

    model = SavedModel(folder)
    finishing.name_inputs(model, {name: endpoint.inputs for name, endpoint in endpoints.items()})
    finishing.name_anonymous_tables(model)
    finishing.forget_paths(model, state.assets.by_path)
    place(model, device)
    model.file.write_bytes(model.proto.SerializeToString(deterministic=True))
    (folder / "fingerprint.pb").unlink(missing_ok=True)

    paths = list(dict.fromkeys(map(os.path.abspath, state.assets.by_path)))
    files = dict.fromkeys(asset.filename for asset in model.assets)
    warnings = tuple(dict.fromkeys(w for endpoint in endpoints.values() for w in endpoint.warnings))
    tracked = skeleton.tracked | {"assets": list(files)}
    return Traced(model, endpoints, tracked, paths, warnings, stripped)


def _dense(function: Bound, endpoint: TracedSignature) -> Any:
    """A concrete function from named dense tensors to named dense tensors."""
    names = finishing.provisional_names(endpoint.inputs)

    @tf.function(autograph=False)
    def serve(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = function([inputs[names[name]] for name in endpoint.inputs])
        return dict(zip(endpoint.outputs, shaped_as(endpoint.concrete, outputs), strict=True))

    specs = {
        names[n]: tf.TensorSpec(s.shape, s.dtype, names[n]) for n, s in endpoint.inputs.items()
    }
    return serve.get_concrete_function(**specs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """TensorFlow's advice on retracing and on gradients is about our wrappers, not the model."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)

"""Whether TensorFlow Serving can run a model as it stands."""

from collections.abc import Iterator

import tensorflow as tf

from export_pipeline.inspection.contents import Contents
from export_pipeline.transforms.passes import servable
from export_pipeline.transforms.passes.hosts import gpu_needs
from export_pipeline.transforms.passes.xla import compiled_functions, ops_for_xla, xla_advice
from export_pipeline.transforms.savedmodel.model import SERVE, SavedModel
from export_pipeline.transforms.sources import keras_config


def serving_problems(contents: Contents) -> list[str]:
    """Each reason why it cannot, with the next step."""
    if contents.saved_model:
        return [*servable.problems(contents.saved_model), *_loading(contents, contents.saved_model)]
    if contents.keras_config:
        return list(_keras(contents.keras_config))
    if contents.program:
        return ["Serving loads only SavedModels. Export this checkpoint with `signatures`."]
    return ["These are weights without a graph. Restore them into a builder's model to export it."]


def _loading(contents: Contents, model: SavedModel) -> Iterator[str]:
    if set(model.tags) != {SERVE}:
        yield f"Its graph is tagged {', '.join(model.tags)}, not {SERVE}. An export retags it."
    if not model.signatures:
        yield "It has no signatures. Load it in a builder, and return the functions to serve."
    for name, file in contents.assets.items():
        if not file.exists():
            yield f"The asset {name!r} is missing. Copy the model again, whole."
    for device in filter(_is_elsewhere, contents.devices):
        yield f"It is pinned to {device}, which no server has. An export clears the pins."
    yield from gpu_needs(model, model.signatures)
    yield from (xla_advice(*need) for need in ops_for_xla(model).items())
    if compiled_functions(model.program, model.reach()) and not ops_for_xla(model):
        yield (
            "It is marked for XLA, which the stock server has off. An export removes the marks; "
            "or start the server with --xla_cpu_compilation_enabled=true."
        )


def _is_elsewhere(device: str) -> bool:
    try:
        spec = tf.DeviceSpec.from_string(device)
    except ValueError:
        return True
    return spec.job not in (None, "localhost") or bool(spec.replica or spec.task)


def _keras(config: keras_config.Config) -> Iterator[str]:
    yield "Serving loads only SavedModels. An export makes one of this Keras file."
    config = {key: part for key, part in config.items() if key != "compile_config"}
    if foreign := keras_config.foreign_objects(config):
        yield f"The code of {', '.join(foreign)} is not in the file, so export it from a builder."
    if lambdas := keras_config.lambda_layers(config):
        yield f"Its Lambda layers ({', '.join(lambdas)}) hold code, and need trust_lambda_layers."

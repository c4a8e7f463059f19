"""TensorFlow Serving's `models.config`, for the models in one output folder."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator
from typing import Any

from export_pipeline.storage import Missing, absolute, is_remote, join, read_bytes, write_bytes
from export_pipeline.storage.locations import AnyLocation, version_number
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.storage.schemes import backend_for
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.saved_model import MODEL_FILES

MODELS_CONFIG = "models.config"


def write_models_config(output: AnyLocation, names: Iterable[str]) -> str | None:
    """Adds these models to `output`/models.config, atomically. Returns its location, if any.

    Other models stay listed, and policies and labels that were added by hand stay too. A model
    with no SavedModel version is left out: one missing base path stops a server's poll of them all.
    """
    from google.protobuf import text_format

    output = absolute(output)
    location = join(output, MODELS_CONFIG)
    with _one_at_a_time(output):
        config = _read(location)
        before = config.SerializeToString()
        models = {model.name: model for model in config.model_config_list.config}
        for name in names:
            if name not in models:
                models[name] = config.model_config_list.config.add(
                    name=name, model_platform="tensorflow"
                )
            models[name].base_path = join(output, name)
        ours = [name for name, model in models.items() if model.base_path == join(output, name)]
        servable = in_parallel(lambda name: _is_servable(join(output, name)), ours)
        for name, is_servable in zip(ours, servable, strict=True):
            if not is_servable:
                config.model_config_list.config.remove(models[name])
        if not (before or config.model_config_list.config):
            return None
        if config.SerializeToString() != before:
            write_bytes(location, text_format.MessageToString(config, as_utf8=True).encode())
    return location


def _is_servable(model_dir: str) -> bool:
    children = backend_for(model_dir).children
    versions = [name for name in children(model_dir) if version_number(name) is not None]
    return any(set(MODEL_FILES) & set(children(join(model_dir, name))) for name in versions[::-1])


def _read(location: str) -> Any:
    # Unlike Serving's other protos, these do not import TensorFlow.
    from google.protobuf import text_format
    from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

    try:
        return text_format.Parse(read_bytes(location).decode("utf-8-sig"), ModelServerConfig())
    except Missing:
        return ModelServerConfig()
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise ExportError(
            f"{location} is not a ModelServerConfig, and was left as it is: {error}. "
            "Mend or delete it, and run again."
        ) from error


@contextlib.contextmanager
def _one_at_a_time(output: str) -> Iterator[None]:
    """Where the folder can be locked, keeps two runs from dropping each other's new models."""
    with contextlib.ExitStack() as stack:
        if not is_remote(output):
            with contextlib.suppress(OSError):
                folder = os.open(output, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield

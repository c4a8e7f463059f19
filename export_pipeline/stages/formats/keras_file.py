"""`format: keras`: one `.keras` file, with the optimizer's state."""

import json
import marshal
import zipfile
from pathlib import Path
from types import CodeType
from typing import Any
from unittest import mock

from export_pipeline.stages.loading import load_source
from export_pipeline.stages.work import Work
from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.errors import ExportError, Refused, brief
from export_pipeline.transforms.live import policy
from export_pipeline.transforms.sources.keras_model import KERAS_FILE, PINNED
from export_pipeline.transforms.weights import training

NEEDS_GRAPH = True


def check(built: Any) -> None:
    if not is_keras(built, "Model"):
        raise ExportError(
            "`format: keras` needs a Keras model: a .keras or .h5 file, or a builder that returns "
            "one. For anything else, `format: checkpoint` keeps the weights to train on."
        )


def write(work: Work, result: Path) -> tuple[str, list[str]]:
    model = load_source(work.settings) if work.training else None
    check(model)
    assert work.training
    training.restore_object(model, work.training)
    source_precision = policy.policy_of(model)
    if work.settings.precision not in (None, source_precision):
        model = policy.switch_precision(model, work.settings.precision)
    _save(model, result / KERAS_FILE)
    return source_precision, []


def reload(work: Work, result: Path, folder: Path) -> Any:
    try:
        like = load_source(work.settings)
        return policy.load_like(like, result / KERAS_FILE, with_optimizer=True)
    except (ValueError, TypeError, OSError) as error:
        raise Refused(f"Keras cannot load the result: {brief(error)}") from error


def _save(model: Any, file: Path) -> None:
    dumps = marshal.dumps  # Keras stores a lambda as bytecode, which names its file.
    with mock.patch("marshal.dumps", lambda code, *more: dumps(_without_folder(code), *more)):
        model.save(str(file))
    # A float32 model's config cannot say which layers a later switch must leave alone.
    with zipfile.ZipFile(file, "a") as archive:
        if pinned := policy.pinned_layers(model):
            archive.comment = json.dumps({PINNED: pinned}).encode()


def _without_folder(code: Any) -> Any:
    if not isinstance(code, CodeType):
        return code
    inner = tuple(map(_without_folder, code.co_consts))
    return code.replace(co_filename=Path(code.co_filename).name, co_consts=inner)

"""Loads a Keras file with the Keras that wrote it, and runs no code from it unless trusted."""

import importlib
import os
import platform
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import h5py

from export_pipeline.transforms.compat import keras_hooks
from export_pipeline.transforms.errors import ExportError, Refused, brief
from export_pipeline.transforms.sources import keras_config, keras_lambdas
from export_pipeline.transforms.sources.keras_archive import WEIGHTS, KerasArchive, read_archive
from export_pipeline.transforms.sources.keras_layout import loadable
from export_pipeline.transforms.sources.keras_state import LostState, finish_state, reading_state
from export_pipeline.transforms.sources.keras_upgrades import upgraded

_USE_A_BUILDER = (
    "Write a builder that loads the file with its `custom_objects`, and give that as the source: "
    "file.py:function."
)
_REBUILD = (
    "Write a builder (file.py:function) that makes the model from its code and calls load_weights "
    "on this file. Or, where the model still loads, export it as a SavedModel and give that."
)
_BUILT_IN = {"Model", "Functional", "Sequential", "TensorFlowOpLayer", "InstanceMethod"}
_LAYER_WEIGHT = re.compile(r"layers/(?!.*(metrics|optimizer)).*/vars/\d+")


def load_keras(
    path: str | os.PathLike[str],
    trust_lambda_layers: bool = False,
    with_optimizer: bool = False,
    weights: Path | None = None,
) -> Any:
    """Returns the model in a file, or the one that JSON and its `weights` make.

    With `with_optimizer` the model comes compiled, unless its optimizer, loss or metrics cannot be
    restored here; then it has no optimizer.
    """
    archive = read_archive(Path(path), weights)
    uncompiled = {key: part for key, part in archive.config.items() if key != "compile_config"}
    _refuse_code(archive.path, uncompiled, trust_lambda_layers)
    library = importlib.import_module(archive.library)
    compiled = with_optimizer and not (
        weights
        or keras_config.foreign_objects(archive.config)
        or keras_config.lambda_layers(archive.config)
    )
    for restore_optimizer in (True, False) if compiled else (False,):
        try:
            return _load(archive, library, restore_optimizer, trust_lambda_layers)
        except Exception as error:  # Keras raises every kind.
            failure = error
    raise _explain(archive, uncompiled, library, failure) from failure


def _refuse_code(path: Path, config: dict[str, Any], trust_lambda_layers: bool) -> None:
    """Keras's safe mode has gaps, so the config is read first."""
    if foreign := keras_config.foreign_objects(config):
        raise _needs_custom_code(path, foreign)
    if layers := keras_lambdas.from_another_python(config):
        raise ExportError(
            f"{path} has Lambda layers ({', '.join(layers)}) whose bytecode is from another "
            f"version of Python, and Python {platform.python_version()} cannot run it. {_REBUILD}"
        )
    if not trust_lambda_layers and (layers := keras_config.lambda_layers(config)):
        raise ExportError(
            f"{path} has Lambda layers ({', '.join(layers)}), and loading them runs Python code "
            "from the file. If you trust it, set trust_lambda_layers: true (--trust_lambda_layers)."
        )
    if reads := keras_config.outside_reads(config):
        raise ExportError(
            f"{path} reaches outside itself: {'; '.join(reads)}. If you trust it, load it in a "
            "builder and give that as the source: file.py:function."
        )


def _load(archive: KerasArchive, library: Any, compiled: bool, trusted: bool) -> Any:
    config = upgraded(archive.config, library, archive.is_hdf5)
    if not compiled:
        config.pop("compile_config", None)
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),  # Advice on writing layers, for their author.
        keras_hooks.safe_mode(archive.library, not trusted),
        keras_hooks.lambda_globals(archive.library, keras_lambdas.usual_globals(library)),
        keras_hooks.whole_hdf5_config(),
        reading_state(library),
    ):
        file = loadable(archive, config, Path(folder))
        if archive.library == "keras" or archive.is_hdf5:
            model = library.models.load_model(str(file), compile=compiled, safe_mode=not trusted)
        else:
            from export_pipeline.transforms.compat import keras2_state

            model = keras2_state.model_from(config, is_json=archive.weights != archive.path)
            keras2_state.restore(model, file / WEIGHTS, file / "assets")
        if not archive.is_hdf5 and archive.weights != archive.path:
            _refuse_spare_weights(file / WEIGHTS, model)
    finish_state(model, config)
    return model


def _refuse_spare_weights(weights: Path, model: Any) -> None:
    """Keras passes over the weights of layers that the model lacks."""
    names: list[str] = []
    with h5py.File(weights, "r") as file:
        file.visit(names.append)
    if (count := len([*filter(_LAYER_WEIGHT.fullmatch, names)])) > len(model.weights):
        raise ValueError(f"the model has {len(model.weights)} weights, and the file {count}")


def _explain(
    archive: KerasArchive, config: dict[str, Any], library: Any, error: Exception
) -> ExportError:
    path = archive.path
    if isinstance(error, LostState):
        return Refused(
            f"{path} cannot be read back as it was saved: {error}. Export the model from where it "
            "was adapted, or from a builder (file.py:function) that adapts it again."
        )
    if isinstance(error, ExportError):
        return error
    layers = [config, *keras_config.layers_in(upgraded(config, library, archive.is_hdf5))]
    if unknown := [str(x.get("class_name")) for x in layers if not _knows(library, x)]:
        return _needs_custom_code(path, list(dict.fromkeys(unknown)))
    if missing := keras_lambdas.missing_globals(config, library):
        return ExportError(
            f"{path} has Lambda layers that use {', '.join(missing)}, which the file does not "
            f"hold. {_REBUILD}"
        )
    hint = f"Does it use custom layers or functions? {_USE_A_BUILDER}"
    if archive.weights != path:
        hint = f"Does {archive.weights.name} hold the weights of this very architecture?"
    return ExportError(
        f"{path}, written by Keras {archive.keras_version}, does not load: {brief(error)}\n{hint}"
    )


def _knows(library: Any, layer: dict[str, Any]) -> bool:
    """A module that is named has been found to be Keras's own."""
    name = str(layer.get("class_name"))
    is_built_in = name in _BUILT_IN or name.endswith("OpLambda") or hasattr(library.layers, name)
    return is_built_in or bool(layer.get("module"))


def _needs_custom_code(path: Path, names: list[str]) -> ExportError:
    return ExportError(
        f"{path} uses custom layers or functions whose code is not in the file: "
        f"{', '.join(names)}. {_USE_A_BUILDER}"
    )

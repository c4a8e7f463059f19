"""Loads `.keras` and `.h5` files from Keras 2 and 3, without running code from them."""

import importlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from export_pipeline.transforms.errors import ExportError, brief
from export_pipeline.transforms.sources import keras_config
from export_pipeline.transforms.sources.keras_archive import KerasArchive, read_archive

_USE_A_BUILDER = (
    "Write a builder that loads the file with its `custom_objects`, and give that as the source: "
    "file.py:function."
)
_BUILT_IN = {"Model", "Functional", "Sequential", "TensorFlowOpLayer"}


def load_keras(
    path: str | os.PathLike[str], trust_lambda_layers: bool = False, with_optimizer: bool = False
) -> Any:
    """Returns the model in a file, from Keras 3 if it can load it as written, else from tf_keras.

    With `with_optimizer` the model comes compiled, unless its optimizer, loss or metrics cannot be
    restored here; then it has no optimizer.
    """
    archive = read_archive(Path(path))
    model_config = {key: part for key, part in archive.config.items() if key != "compile_config"}
    _refuse_code(archive.path, model_config, trust_lambda_layers)
    compiled = with_optimizer and not (
        keras_config.foreign_objects(archive.config) or keras_config.lambda_layers(archive.config)
    )
    failures: dict[str, Exception] = {}
    for restore_optimizer in (True, False) if compiled else (False,):
        for library in _libraries(archive):
            try:
                return _load(archive, library, restore_optimizer, trust_lambda_layers)
            except Exception as error:  # Keras raises every kind.
                failures[library] = error
    raise _explain(archive, failures) from next(iter(failures.values()))


def _refuse_code(path: Path, config: dict[str, Any], trust_lambda_layers: bool) -> None:
    """Keras's safe mode does not cover tf_keras's HDF5 loader, so the config is read first."""
    if foreign := keras_config.foreign_objects(config):
        raise _needs_custom_code(path, foreign)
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


def _libraries(archive: KerasArchive) -> tuple[str, ...]:
    if archive.is_from_keras_3:
        return ("keras",)
    if keras_config.means_otherwise_in_keras_3(archive.config):
        return ("tf_keras",)
    return ("keras", "tf_keras")


def _load(archive: KerasArchive, library: str, compiled: bool, trusted: bool) -> Any:
    config = archive.config
    if not archive.is_from_keras_3:
        config = keras_config.mended(config, for_keras_3=library == "keras")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Advice on writing layers, for the model's author.
        file = archive.loadable(config, Path(folder))
        load_model = importlib.import_module(library).models.load_model
        return load_model(str(file), compile=compiled, safe_mode=not trusted)


def _explain(archive: KerasArchive, failures: dict[str, Exception]) -> ExportError:
    libraries = [importlib.import_module(library) for library in failures]
    unknown = [
        name
        for name in keras_config.layer_classes(archive.config)
        if name not in _BUILT_IN
        and not name.endswith("OpLambda")
        and not any(_knows(library, name) for library in libraries)
    ]
    if unknown:
        return _needs_custom_code(archive.path, unknown)
    causes = "".join(f"\n  {name}: {brief(error)}" for name, error in failures.items())
    return ExportError(
        f"{archive.path}, written by Keras {archive.keras_version}, does not load:{causes}\n"
        f"Does it use custom layers or functions? {_USE_A_BUILDER}"
    )


def _knows(library: Any, name: str) -> bool:
    is_operation = hasattr(getattr(library, "ops", None), name.lower())
    return is_operation or hasattr(library.layers, name)


def _needs_custom_code(path: Path, names: list[str]) -> ExportError:
    return ExportError(
        f"{path} uses custom layers or functions whose code is not in the file: "
        f"{', '.join(names)}. {_USE_A_BUILDER}"
    )

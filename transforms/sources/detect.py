"""Tells which model a path names, by its content and without importing TensorFlow."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from export_pipeline.transforms.checkpoint.lfs import refuse_lfs_pointer
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources import checkpoint, keras_model, mlflow
from export_pipeline.transforms.sources.archive import ArchiveSource
from export_pipeline.transforms.sources.frozen_graph import FrozenGraph
from export_pipeline.transforms.sources.keras_json import KerasJsonSource
from export_pipeline.transforms.sources.saved_model import SavedModelSource
from export_pipeline.transforms.sources.source import Source, versions_in
from export_pipeline.transforms.sources.transform_output import TransformOutput
from export_pipeline.transforms.text import closest


class Kind(Protocol):
    """A subclass of `Source`, or a module for a layout that only points to another kind."""

    def recognise(self, path: Path) -> Source | None: ...


KINDS: tuple[Kind, ...] = (
    SavedModelSource,
    TransformOutput,
    mlflow,
    ArchiveSource,
    keras_model.KerasSource,
    checkpoint.CheckpointSource,
    KerasJsonSource,
    FrozenGraph,
)
"""The first that recognises a path has it."""

_MODEL_SUFFIXES = (*keras_model.SUFFIXES, ".pb", ".zip", ".tar", ".tar.gz", ".tgz")
_EXPECTED = (
    "A source is a SavedModel, a folder of versions, a .keras or .h5 file, Keras JSON beside its "
    "weights, a tf.Transform output, a checkpoint, a frozen graph, an MLflow model, a zip or tar "
    "archive of any of these, or a builder written as file.py:function."
)


def detect(path: str | Path) -> Source:
    """Returns the model at `path`; in a folder of versions or checkpoints, the newest."""
    try:
        source = _recognise(Path(path) if isinstance(path, str) else path)
        for file in source.files:
            _refuse_pointer(file)
    except OSError as error:
        raise ExportError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    return source


def history(path: Path) -> list[Path]:
    """The checkpoints or versions in a folder, oldest first; or else the model that it is."""
    if SavedModelSource.recognise(path):
        return [path]
    return checkpoint.checkpoints_in(path) or versions_in(path) or [path]


def oldest_first(paths: Sequence[Path]) -> list[Path]:
    """Checkpoints of one numbered series in their order; anything else as it is listed."""
    folder = paths[0].parent
    numbered = (p.parent == folder and checkpoint.step_of(p.name) for p in paths)
    if not (all(numbered) and all(map(checkpoint.is_prefix, paths))):
        return list(paths)
    places = {path: place for place, path in enumerate(checkpoint.checkpoints_in(folder))}
    return sorted(paths, key=lambda path: (places.get(path, -1), checkpoint.step_of(path.name)))


def _recognise(path: Path) -> Source:
    for kind in KINDS:
        if source := kind.recognise(path):
            return source
    if versions := versions_in(path):
        return _recognise(versions[-1])
    if (path / keras_model.KERAS_FILE).is_file():
        return _recognise(path / keras_model.KERAS_FILE)
    raise ExportError(_why_no_model(path))


def _why_no_model(path: Path) -> str:
    children = sorted(path.iterdir()) if path.is_dir() else []
    if (path / "variables").is_dir():
        return f"{path} has variables, but its saved_model.pb is missing."
    for file in (*children, *checkpoint.files_of(path), *[path] * path.is_file()):
        if part := checkpoint.PART.fullmatch(file.name):
            index = file.parent / f"{part[1]}.index"
            return f"{index} is missing, and a checkpoint cannot be read without it."
    if path.is_file():
        return _why_no_model_file(path)
    if path.is_dir():
        problem = "holds no model"
        named = [child for child in children if child.name.endswith(_MODEL_SUFFIXES)]
        close = named or list(filter(SavedModelSource.recognise, children))
    else:
        problem = "does not exist"
        siblings = {p.name for p in path.parent.iterdir()} if path.parent.is_dir() else set()
        name = closest(path.name, siblings - {path.name})
        close = [path.parent / name] if name else []
    return f"{path} {problem}. {f'Did you mean {close[0]}?' if close else _EXPECTED}"


def _why_no_model_file(file: Path) -> str:
    _refuse_pointer(file)
    if file.name.endswith(".py"):
        return f"{file} is Python code. Name the builder in it: {file}:FUNCTION."
    if not file.stat().st_size:
        return f"{file} is empty. Copy or save the model again."
    if file.name.endswith(keras_model.SUFFIXES):
        return f"{file} is neither a zip nor an HDF5 file. Copy or save it again."
    return f"{file} is not a model that can be read. {_EXPECTED}"


def _refuse_pointer(file: Path) -> None:
    """A bucket's files are looked at once they have been fetched."""
    if isinstance(file, os.PathLike) and file.stat().st_size < 1024:
        refuse_lfs_pointer(file)
        if file.read_bytes().startswith(b"/annex/objects/"):
            raise ExportError(f"{file} is a git-annex pointer, not the file. Run `git annex get`.")

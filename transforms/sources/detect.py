"""Tells what kind of model a path holds, by its content and without importing TensorFlow."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from export_pipeline.transforms.checkpoint.lfs import refuse_lfs_pointer
from export_pipeline.transforms.errors import ExportError

Kind = Literal["savedmodel", "keras", "checkpoint", "transform"]

_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_CHECKPOINT_PART = re.compile(r"(.+)\.(index|meta|data-\d{5}-of-\d{5})")
_EXPECTED = (
    "A source is a SavedModel, a folder of versions, a .keras or .h5 file, a tf.Transform output, "
    "a checkpoint, or a builder written as file.py:function."
)


@dataclass(frozen=True)
class Source:
    """A model on disk."""

    kind: Kind
    path: Path
    """A SavedModel's or tf.Transform output's folder, a Keras file, or a checkpoint's prefix."""

    files: tuple[Path, ...]
    """The files that decide its content, sorted."""

    @property
    def saved_model(self) -> Path:
        """The SavedModel of a source of the kind `savedmodel` or `transform`."""
        return self.path / "transform_fn" if self.kind == "transform" else self.path


def detect(path: str | os.PathLike[str]) -> Source:
    """Returns the model at `path`; in a folder of versions or checkpoints, the newest."""
    try:
        source = _recognise(Path(path))
        for file in source.files:
            _refuse_pointer(file)
    except OSError as error:
        raise ExportError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    return source


def checkpoints_in(folder: str | os.PathLike[str]) -> list[Path]:
    """The prefixes of the checkpoints in `folder`, oldest first by the step in their names."""
    folder = Path(folder)
    prefixes = [file.with_suffix("") for file in folder.glob("*.index") if file.is_file()]
    latest = _latest_in_state_file(folder)
    return sorted(prefixes, key=lambda path: (_step(path.name), path.name == latest, path.name))


def archive_format(file: Path) -> Literal["zip", "hdf5"] | None:
    """Which of the two containers that Keras writes `file` is, if either."""
    with file.open("rb") as stream:
        if stream.read(4) == b"PK\x03\x04":
            return "zip"
        for offset in (0, 512, 1024, 2048):  # HDF5 allows a block of the user's own in front.
            stream.seek(offset)
            if stream.read(8) == b"\x89HDF\r\n\x1a\n":
                return "hdf5"
    return None


def _recognise(path: Path) -> Source:
    # A prefix wins over a folder of the same name only when that folder is no SavedModel.
    if _is_saved_model(path):
        return Source("savedmodel", path, _saved_model_files(path))
    if Path(f"{path}.index").is_file():
        return Source("checkpoint", path, _checkpoint_files(path))
    if path.is_dir():
        return _in_folder(path)
    if path.is_file():
        return _in_file(path)
    if path.parent.is_dir() and _checkpoint_files(path):
        raise ExportError(f"{path}.index is missing, and a checkpoint cannot be read without it.")
    siblings = [child.name for child in path.parent.iterdir()] if path.parent.is_dir() else []
    close = difflib.get_close_matches(path.name, set(siblings) - {path.name}, n=1)
    hint = f"Did you mean {path.with_name(close[0])}?" if close else _EXPECTED
    raise ExportError(f"{path} does not exist. {hint}")


def _in_folder(folder: Path) -> Source:
    if _is_saved_model(folder / "transform_fn"):
        files = _saved_model_files(folder / "transform_fn") + _files_under(
            folder / "transformed_metadata", folder / "metadata"
        )
        return Source("transform", folder, tuple(sorted(files)))
    if (folder / "config.json").is_file() and (folder / "model.weights.h5").is_file():
        return Source("keras", folder, _files_under(folder))
    if checkpoints := checkpoints_in(folder):
        return _recognise(checkpoints[-1])
    children = sorted(folder.iterdir())
    if versions := [c for c in children if re.fullmatch("[0-9]+", c.name) and c.is_dir()]:
        return _recognise(max(versions, key=lambda version: int(version.name)))
    if (folder / "model.keras").is_file():
        return _in_file(folder / "model.keras")
    if (folder / "variables").is_dir():
        raise ExportError(f"{folder} has variables, but its saved_model.pb is missing.")
    for child in children:
        if part := _CHECKPOINT_PART.fullmatch(child.name):
            return _recognise(child.with_name(part[1]))
    inside = [c for c in children if c.suffix in (".keras", ".h5", ".hdf5") or _is_saved_model(c)]
    hint = f"Did you mean {inside[0]}?" if inside else _EXPECTED
    raise ExportError(f"{folder} holds no model. {hint}")


def _in_file(file: Path) -> Source:
    _refuse_pointer(file)
    if file.name in (*_GRAPH_FILES, "checkpoint") and not archive_format(file):
        return _recognise(file.parent)
    if archive_format(file):
        return Source("keras", file, (file,))
    if part := _CHECKPOINT_PART.fullmatch(file.name):
        return _recognise(file.with_name(part[1]))
    if file.suffix == ".py":
        raise ExportError(f"{file} is Python code. Name the builder in it: {file}:FUNCTION.")
    if not file.stat().st_size:
        raise ExportError(f"{file} is empty. Copy or save the model again.")
    if file.suffix in (".keras", ".h5", ".hdf5"):
        raise ExportError(f"{file} is neither a zip nor an HDF5 file. Copy or save it again.")
    raise ExportError(f"{file} is not a model that can be read. {_EXPECTED}")


def _is_saved_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _GRAPH_FILES)


def _saved_model_files(folder: Path) -> tuple[Path, ...]:
    parts = (*_GRAPH_FILES, "variables", "assets", "assets.extra")
    return _files_under(*(folder / part for part in parts))


def _checkpoint_files(prefix: Path) -> tuple[Path, ...]:
    parts = (_CHECKPOINT_PART.fullmatch(file.name) for file in prefix.parent.iterdir())
    return tuple(sorted(prefix.parent / p[0] for p in parts if p and p[1] == prefix.name))


def _files_under(*paths: Path, parents: frozenset[Path] = frozenset()) -> tuple[Path, ...]:
    """Follows links, as the loaders do, but not in circles."""
    files: list[Path] = []
    for path in paths:
        if path.is_file():
            files.append(path)
        elif path.is_dir() and path.resolve() not in parents:
            files += _files_under(*path.iterdir(), parents=parents | {path.resolve()})
    return tuple(sorted(files))


def _refuse_pointer(file: Path) -> None:
    if file.stat().st_size < 1024:
        refuse_lfs_pointer(file)
        if file.read_bytes().startswith(b"/annex/objects/"):
            raise ExportError(f"{file} is a git-annex pointer, not the file. Run `git annex get`.")


def _step(name: str) -> list[int]:
    """`ckpt-12` counts by its end; `cp-0012.ckpt` and `weights.12-0.35` by all their numbers."""
    return [int(n) for n in re.findall(r"-([0-9]+)$", name) or re.findall("[0-9]+", name)]


def _latest_in_state_file(folder: Path) -> str | None:
    state = folder / "checkpoint"
    text = state.read_text(errors="replace") if state.is_file() else ""
    match = re.search(r'^model_checkpoint_path: *"(?:.*[/\\])?(.*)"', text, re.MULTILINE)
    return match[1] if match else None

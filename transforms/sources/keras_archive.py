"""Reads the config out of a Keras file, and refuses files that are damaged or unbounded."""

import contextlib
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import h5py

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.expansion import as_damage, check_expansion
from export_pipeline.transforms.sources.keras_config import Config, objects_in, settings_of
from export_pipeline.transforms.sources.keras_model import archive_format

MAX_CONFIG_BYTES = 256 * 2**20
WEIGHTS = "model.weights.h5"


class WeightsOnly(ExportError):
    """An HDF5 file that is sound, but has weights and no model."""


@dataclass(frozen=True)
class KerasArchive:
    """A model's config and weights that passed their checks."""

    path: Path
    weights: Path
    """`path` itself, unless that is JSON."""
    is_hdf5: bool
    """Whether the weights are laid out as in an `.h5` file, and not as in a `.keras` file."""
    config: Config
    keras_version: str

    @property
    def library(self) -> str:
        """The package that goes on from the Keras that wrote it. Keras Core 0.1 became Keras 3."""
        return "tf_keras" if self.keras_version.startswith(("1.", "2.")) else "keras"


def read_archive(path: Path, weights: Path | None = None) -> KerasArchive:
    """Checks a Keras file, or JSON and its `weights`. It imports no Keras and runs nothing."""
    with as_damage(path):
        if weights:
            return _read_json(path, weights)
        if path.is_dir():
            return _read_folder(path)
        return _read_hdf5(path) if archive_format(path) == "hdf5" else _read_zip(path)


def is_weights_only(path: Path) -> bool:
    """Whether it is an HDF5 file that holds no model."""
    with contextlib.suppress(OSError), h5py.File(path, "r") as file:
        return "model_config" not in file.attrs
    return False


def _read_json(path: Path, weights: Path) -> KerasArchive:
    _check_config_size(path, path.name, path.stat().st_size)
    with as_damage(weights):
        _check_hdf5(weights, weights, weights.stat().st_size)
        with h5py.File(weights, "r") as file:
            is_hdf5 = "model_weights" in file or any("layer_names" in key for key in file.attrs)
    config = _parse(path.read_bytes())
    return KerasArchive(path, weights, is_hdf5, config, _version(config, config))


def _read_folder(path: Path) -> KerasArchive:
    _check_hdf5(path / WEIGHTS, path, (path / WEIGHTS).stat().st_size)
    for file in path.glob("*.json"):
        _check_config_size(path, file.name, file.stat().st_size)
    config, notes = _parse((path / "config.json").read_bytes()), path / "metadata.json"
    metadata = _parse(notes.read_bytes()) if notes.is_file() else {}
    return KerasArchive(path, path, False, config, _version(metadata, config))


def _read_zip(path: Path) -> KerasArchive:
    size = path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        check_expansion(path, sum(entry.file_size for entry in entries), size, len(entries))
        names = archive.namelist()
        if "config.json" not in names or WEIGHTS not in names:
            raise ExportError(
                f"{path} is a zip file, but not a Keras model: it lacks config.json or {WEIGHTS}. "
                "If a model lies inside, unpack it first."
            )
        for entry in entries:
            steps = entry.filename.replace("\\", "/").split("/")
            if not steps[0] or ".." in steps:
                raise ExportError(f"{path} has an entry that leaves its folder: {entry.filename}.")
            if entry.filename.endswith(".json"):
                _check_config_size(path, entry.filename, entry.file_size)
        if damaged := archive.testzip():
            raise ExportError(f"{path}: the checksum of {damaged} is wrong. Copy the file again.")
        with archive.open(WEIGHTS) as weights:
            _check_hdf5(weights, path, size)
        metadata = _parse(archive.read("metadata.json")) if "metadata.json" in names else {}
        config = _parse(archive.read("config.json"))
    return KerasArchive(path, path, False, config, _version(metadata, config))


def _read_hdf5(path: Path) -> KerasArchive:
    _check_hdf5(path, path, path.stat().st_size)
    with h5py.File(path, "r") as file:
        metadata = dict(file.attrs)
    if "model_config" not in metadata:
        raise WeightsOnly(
            f"{path} holds only weights, and no model. Give the model's JSON beside it as the "
            "source, or a builder (file.py:function) that makes the model and calls load_weights."
        )
    _check_config_size(path, "model_config", len(metadata["model_config"]))
    config = _parse(metadata["model_config"])
    return KerasArchive(path, path, True, config, _version(metadata, config))


def _version(metadata: dict[str, Any], config: Config) -> str:
    """Where none is recorded, an input's shape tells: Keras 3 has it under another key."""
    if version := metadata.get("keras_version"):
        return version.decode() if isinstance(version, bytes) else str(version)
    return "3.x" if any("batch_shape" in settings_of(x) for x in objects_in(config)) else "2.x"


def _check_config_size(path: Path, name: str, size: int) -> None:
    if size > MAX_CONFIG_BYTES:
        raise ExportError(f"{path}: {name} is over the limit of {MAX_CONFIG_BYTES >> 20} MB.")


def _parse(text: str | bytes) -> dict[str, Any]:
    parsed = json.loads(text)
    if not isinstance(parsed, dict):
        raise ValueError("its config is not a JSON object")
    return parsed


def _check_hdf5(content: Path | IO[bytes], path: Path, size: int) -> None:
    """HDF5 can declare arrays that it does not store, and can store them in other files."""
    declared: list[int] = []
    with h5py.File(content, "r") as file:

        def is_outside(name: str, link: Any) -> str | None:
            if isinstance(link, h5py.ExternalLink):
                return name
            if isinstance(link, h5py.HardLink) and isinstance(item := file[name], h5py.Dataset):
                declared.append(item.nbytes if item.shape is not None else 0)
                return name if item.external or item.is_virtual else None
            return None

        if outside := file.visititems_links(is_outside):
            raise ExportError(f"{path}: {outside} points into another file, which is not followed.")
    check_expansion(path, sum(declared), size, len(declared))

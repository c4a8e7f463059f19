"""Lays a Keras file out on disk as today's Keras would have written it."""

import json
import shutil
import zipfile
from pathlib import Path

import h5py

from export_pipeline.transforms.sources.expansion import as_damage
from export_pipeline.transforms.sources.keras_archive import WEIGHTS, KerasArchive
from export_pipeline.transforms.sources.keras_config import Config
from export_pipeline.transforms.sources.keras_model import archive_format

_OLD_LAYERS = "_layer_checkpoint_dependencies"
"""What Keras called a model's `layers` before 2.15."""


def loadable(archive: KerasArchive, config: Config, folder: Path) -> Path:
    """The model with `config` as its config: a whole-model HDF5 file, or an unzipped `.keras`."""
    if not archive.is_hdf5:
        unpack(archive.weights, folder)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "metadata.json").touch()  # Keras reads assets only beside three other files.
        return folder
    target = folder / "model.h5"
    if archive.weights == archive.path and config == archive.config:
        target.symlink_to(archive.path.absolute())
        return target
    shutil.copyfile(archive.weights, target)
    with h5py.File(target, "r+") as file:
        file.attrs["model_config"] = json.dumps(config)
        if "layer_names" in file.attrs or "layer_names0" in file.attrs:  # Weights alone.
            layers = list(file)
            file.create_group("model_weights").attrs.update(file.attrs)
            for layer in layers:
                file.move(layer, f"model_weights/{layer}")
    return target


def unpack(path: Path, folder: Path) -> None:
    """Puts the weights and assets of a `.keras` or `.weights.h5` file in `folder`."""
    (folder / "assets").mkdir(parents=True)
    with as_damage(path):
        if path.is_dir() or archive_format(path) == "hdf5":
            _copy(path, folder)
        else:
            _extract(path, folder)
        with h5py.File(folder / WEIGHTS, "r+") as file:
            names: list[str] = []
            file.visit(names.append)
            for name in names:
                if name.endswith("/vars") and name != _renamed(name):
                    file.move(name, _renamed(name))


def _copy(path: Path, folder: Path) -> None:
    shutil.copyfile(path / WEIGHTS if path.is_dir() else path, folder / WEIGHTS)
    for file in filter(Path.is_file, (path / "assets").rglob("*")):
        shutil.copyfile(file, _place(file.relative_to(path).as_posix(), folder))


def _extract(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name == WEIGHTS or (name.startswith("assets") and not name.endswith(("/", "\\"))):
                with archive.open(name) as entry, _place(name, folder).open("wb") as copy:
                    shutil.copyfileobj(entry, copy)


def _place(name: str, folder: Path) -> Path:
    file = folder / _renamed(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _renamed(name: str) -> str:
    """On Windows, Keras joined the steps with backslashes."""
    return name.replace("\\", "/").replace(_OLD_LAYERS, "layers")

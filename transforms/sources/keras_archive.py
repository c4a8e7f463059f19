"""Reads the config out of a Keras file, and refuses files that are damaged or unbounded."""

import contextlib
import json
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import h5py

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.keras_model import archive_format

MAX_ENTRIES = 100_000
MAX_CONFIG_BYTES = 256 * 2**20
MAX_EXPANSION = 200
"""How many times its own size a file may expand to. Real weights expand less than twice."""
FREE_BYTES = 64 * 2**20
"""What any file may expand to."""

_WEIGHTS = "model.weights.h5"
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, ValueError, KeyError)


class WeightsOnly(ExportError):
    """An HDF5 file that is sound, but has weights and no model."""


@dataclass(frozen=True)
class KerasArchive:
    """A `.keras` file (zipped or not) or a whole-model HDF5 file that passed its checks."""

    path: Path
    is_hdf5: bool
    config: dict[str, Any]
    keras_version: str

    @property
    def is_from_keras_3(self) -> bool:
        return not self.keras_version.startswith(("0.", "1.", "2."))

    def loadable(self, config: dict[str, Any], folder: Path) -> Path:
        """This file with `config` in it, under the suffix by which Keras tells formats apart."""
        if self.path.is_dir():
            return self.path
        target = folder / ("model.h5" if self.is_hdf5 else "model.keras")
        target.unlink(missing_ok=True)
        if config == self.config:
            target.symlink_to(self.path.absolute())
        elif self.is_hdf5:
            shutil.copyfile(self.path, target)
            with h5py.File(target, "r+") as file:
                file.attrs["model_config"] = json.dumps(config)
        else:
            with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(target, "w") as new:
                new.writestr("config.json", json.dumps(config))
                for name in set(old.namelist()) - {"config.json"}:
                    with old.open(name) as entry, new.open(name, "w", force_zip64=True) as copy:
                        shutil.copyfileobj(entry, copy)
        return target


def read_archive(path: Path) -> KerasArchive:
    """Checks a Keras file and reads its config. It imports no Keras and runs nothing."""
    with _as_damage(path):
        if path.is_dir():
            _check_hdf5(path / _WEIGHTS, path, (path / _WEIGHTS).stat().st_size)
            return KerasArchive(path, False, _parse((path / "config.json").read_bytes()), "3")
        return _read_hdf5(path) if archive_format(path) == "hdf5" else _read_zip(path)


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except _DAMAGE as error:
        raise ExportError(f"{path} is damaged or cut short ({error}). Copy it again.") from error


def _read_zip(path: Path) -> KerasArchive:
    size = path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        _check_expansion(path, sum(entry.file_size for entry in entries), size, len(entries))
        names = archive.namelist()
        if "config.json" not in names or _WEIGHTS not in names:
            raise ExportError(
                f"{path} is a zip file, but not a Keras model: it lacks config.json or {_WEIGHTS}. "
                "If a model lies inside, unpack it first."
            )
        for entry in entries:
            if entry.filename.startswith("/") or ".." in Path(entry.filename).parts:
                raise ExportError(f"{path} has an entry that leaves its folder: {entry.filename}.")
            if entry.filename.endswith(".json") and entry.file_size > MAX_CONFIG_BYTES:
                raise ExportError(
                    f"{path}: {entry.filename} is over the limit of {MAX_CONFIG_BYTES >> 20} MB."
                )
        if damaged := archive.testzip():
            raise ExportError(f"{path}: the checksum of {damaged} is wrong. Copy the file again.")
        with archive.open(_WEIGHTS) as weights:
            _check_hdf5(weights, path, size)
        metadata = _parse(archive.read("metadata.json")) if "metadata.json" in names else {}
        config = _parse(archive.read("config.json"))
    return KerasArchive(path, False, config, str(metadata.get("keras_version", "3")))


def _read_hdf5(path: Path) -> KerasArchive:
    _check_hdf5(path, path, path.stat().st_size)
    with h5py.File(path, "r") as file:
        config, version = file.attrs.get("model_config"), file.attrs.get("keras_version", "2.")
    if config is None:
        raise WeightsOnly(
            f"{path} holds only weights, and no model. Write a builder that makes the model and "
            "calls load_weights on this file, and give that as the source: file.py:function."
        )
    version = version.decode() if isinstance(version, bytes) else str(version)
    return KerasArchive(path, True, _parse(config), version)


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
    _check_expansion(path, sum(declared), size, len(declared))


def _check_expansion(path: Path, expanded: int, size: int, entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise ExportError(f"{path} has {entries:,} entries; the limit is {MAX_ENTRIES:,}.")
    if expanded > max(FREE_BYTES, MAX_EXPANSION * size):
        raise ExportError(
            f"{path} would expand from {size:,} to {expanded:,} bytes; the limit is "
            f"{MAX_EXPANSION} times its size. If it is a real model, save it without compression."
        )

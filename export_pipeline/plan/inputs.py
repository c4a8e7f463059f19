"""The files behind an export's settings, and digests of their content."""

import contextlib
import functools
import glob
import os
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.config import paths
from export_pipeline.config.fields import Location
from export_pipeline.config.settings import Settings
from export_pipeline.storage.local import DISK
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.hashing import digest
from export_pipeline.transforms.progress import Progress
from export_pipeline.transforms.sources.detect import checkpoints_in, detect

Stamp = tuple[int, ...]
"""Changes whenever a local file is written to: unlike its mtime, its ctime cannot be set back."""


def stamp(file: Path) -> Stamp:
    found = file.stat()
    return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Inputs:
    """What one export's settings name, as it is now."""

    def __init__(self, settings: Settings, only: Container[str] | None = None) -> None:
        self._settings = settings
        self._files: dict[str, list[Path]] = {}
        self._objects: dict[str, dict[str, str]] = {}
        for location, find in _locations(settings):
            if only is not None and location not in only:
                continue
            if storage.is_remote(location):
                newest_only = location == settings.source
                self._objects[location] = storage.content_ids(location, newest_only=newest_only)
            else:
                files = find(location) or _everything_at(location)
                self._files[location] = sorted({*self._files.get(location, []), *files})

    def local_files(self, *locations: str) -> list[Path]:
        """The files on this machine behind these locations, or behind all."""
        chosen = locations or self._files
        return sorted({file for location in chosen for file in self._files.get(location, [])})

    def stamps(self) -> dict[str, str]:
        """For each location, a cheap text that changes when anything there is written to."""
        local = {
            location: [(str(file), stamp(file)) for file in files]
            for location, files in self._files.items()
        }
        return {location: digest(found) for location, found in (local | self._objects).items()}

    def content(self, location: str, checksums: "Checksums", *, named: bool) -> Any:
        """A model may be renamed freely. Other files' names can matter, as a suffix does."""
        if location in self._objects:
            found = self._objects[location]
        else:
            files = self._files[location]
            found = dict(zip(map(str, files), checksums.of(files), strict=True))
        shared = len(_common_start(list(found), whole_names=named))
        return [(name[shared:], content) for name, content in found.items()]


class Checksums:
    """Reads each file once a run, however many exports name it."""

    def __init__(self) -> None:
        self._known: dict[tuple[Path, Stamp], str] = {}

    def of(self, files: Sequence[Path]) -> list[str]:
        states = [(file, stamp(file)) for file in files]
        new = [state for state in states if state not in self._known]
        progress = Progress("reading", sum(file.stat().st_size for file, _ in new))

        def read(state: tuple[Path, Stamp]) -> None:
            self._known[state] = storage.checksum(state[0], progress.advance)

        if new:
            in_parallel(read, new)
        return [self._known[state] for state in states]


def module_file(name: str, import_path: Sequence[str]) -> Path | None:
    """Where a child would find `package.module`, worked out without importing any of it."""
    search: list[str] | None = [str(Path.cwd()), *import_path, *sys.path]
    origin = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, search) if search else None
        if spec is None:
            return None
        origin, folders = spec.origin, spec.submodule_search_locations
        # A namespace package's own list would look itself up on `sys.path` again.
        search = [str(Path(folder, part)) for folder in search or []] if folders is not None else []
    return Path(origin) if origin else None


def _common_start(names: list[str], *, whole_names: bool) -> str:
    start = os.path.commonprefix(names)  # noqa: RUF071 (a checkpoint's prefix is no folder)
    return start[: start.rfind("/") + 1] if whole_names else start


def _locations(settings: Settings) -> Iterator[tuple[str, Callable[[str], Sequence[Path]]]]:
    """Each location, with a way to find the local files that count there."""
    if isinstance(settings.source, Location):
        yield settings.source, _detected
        settings = settings.model_copy(update={"source": None})
    for step in settings.weights:
        find: Callable[[str], Sequence[Path]] = _everything_at
        if step.average:
            find = functools.partial(_last_checkpoints, last=step.average.last)
        elif step.restore or step.blend:
            find = _model_files
        yield from ((location, find) for location in step.locations())
    for location in settings.model_copy(update={"weights": []}).locations():
        yield location, _everything_at


def _model_files(location: str) -> Sequence[Path]:
    """In a training folder, logs and older checkpoints come and go without changing anything."""
    with contextlib.suppress(ExportError):  # Then all that is there counts.
        return [file for match in paths.matches(location) for file in _detected(match)]
    return ()


def _detected(location: str) -> Sequence[Path]:
    """The files of a model, and the file by which it was named, such as `checkpoint`."""
    return [*detect(location).files, *filter(Path.is_file, [Path(location)])]


def _last_checkpoints(location: str, last: int | None) -> Sequence[Path]:
    if not Path(location).is_dir():
        return _model_files(location)
    prefixes = checkpoints_in(location)[-(last or 0) :]
    return [file for prefix in prefixes for file in detect(prefix).files]


def _everything_at(location: str) -> list[Path]:
    """The files of a file, a folder, a glob or a checkpoint prefix."""
    found = paths.matches(location)
    for prefix in paths.as_sources(found) or [location]:
        if Path(f"{prefix}.index").is_file():
            found += glob.glob(f"{glob.escape(prefix)}.*")  # noqa: PTH207
    if not found:
        raise ExportError(f"{location} does not exist. Check the path.")
    files = [Path(match) for match in found if Path(match).is_file()]
    for folder in filter(Path.is_dir, map(Path, found)):
        files += [folder / name for name in DISK.files(str(folder)) if "__pycache__/" not in name]
    return files

"""Resolves what an export's settings name into exact files, once."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.config.fields import Location
from export_pipeline.config.settings import Settings
from export_pipeline.config.steps import Average, Blend, Restore, WeightStep
from export_pipeline.storage.files import content_id
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms.errors import ExportError, rewritten
from export_pipeline.transforms.hashing import text_digest
from export_pipeline.transforms.progress import Progress
from export_pipeline.transforms.samples.label import Label
from export_pipeline.transforms.sources.archive import ArchiveSource
from export_pipeline.transforms.sources.checkpoint import checkpoints_in
from export_pipeline.transforms.sources.detect import detect, history, oldest_first
from export_pipeline.transforms.sources.links import refuse_outside_links
from export_pipeline.transforms.sources.saved_model import SavedModelSource
from export_pipeline.transforms.sources.source import Source
from export_pipeline.transforms.sources.transform_output import find_transform
from export_pipeline.versions.scratch import private_folder

FILES = "files"
"""The kind of an input that is no model: data, a vocabulary or code."""
SAMPLES = "samples"

Stamp = tuple[int, ...]
"""Changes whenever a local file is written to: unlike its mtime, its ctime cannot be set back."""


def stamp(file: Path) -> Stamp:
    found = file.stat()
    return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


@dataclass(frozen=True)
class Input:
    """One model, or the files of one location, as planning found them."""

    kind: str
    path: Location
    """Names just this: a version and not its folder, a prefix and not a training folder."""
    files: dict[str, str]
    """For each file, a cheap text that changes when it is written to."""

    def files_now(self) -> dict[str, str]:
        """A version or checkpoint that has been saved beside a model changes nothing."""
        try:
            if self.kind == FILES:
                return _stamped(_files(self.path))
            if self.kind == SAMPLES:
                return _stamped(storage.row_files_at(self.path))
            return _stamped(detect(storage.path_at(self.path)).files)
        except (ExportError, OSError):  # It has gone, or is being saved anew.
            return _stamped(filter(lambda file: file.is_file(), map(storage.path_at, self.files)))


class Inputs:
    """What one export reads. Its key, the copies to workers and its stages all go by this.

    Attributes:
        records: by the location that the user wrote.
        settings: as stages get them, with each record's path in place of that location.
    """

    def __init__(self, settings: Settings) -> None:
        self.records: dict[str, list[Input]] = {}
        self._held: dict[str, dict[str, str]] = {}
        self._checksums: dict[str, str] = {}
        exact: dict[str, Any] = {}
        if isinstance(settings.source, Location):
            exact["source"] = self._model(settings.source, is_source=True)
        if isinstance(settings.baseline, Location):
            exact["baseline"] = self._model(settings.baseline)
        if settings.label and settings.slices:
            exact["label"] = Label(settings.label, settings.slices)
        if settings.samples:
            exact["samples"] = settings.map_samples(self._samples)
        if settings.weights:
            exact["weights"] = [self._step(entry) for entry in settings.weights]
        if (preprocess := settings.preprocess) and preprocess.from_:
            from_ = self._transform(preprocess.from_)
            exact["preprocess"] = preprocess.model_copy(update={"from_": from_})
        others = settings.model_copy(update=dict.fromkeys(exact)).map_locations(self._plain)
        self.settings = others.model_copy(update=exact)

    def local_files(self, locations: Iterable[str]) -> list[Path]:
        """The files on this machine behind these locations of the user's."""
        files = {file for at in locations for record in self.records[at] for file in record.files}
        return [Path(file) for file in sorted(files) if not storage.is_remote(file)]

    def settings_here(self, copy_of: Callable[[str], str]) -> Settings:
        """`settings` for a stage. Its samples are the files that were hashed, and no later ones."""
        here = self.settings.map_locations(copy_of)

        def listed(at: str) -> str:
            (record, *_) = (one for one in self.records[at] if one.kind == SAMPLES)
            return storage.rows_in_copy(at, record.files, copy_of(at))

        return here.model_copy(update={"samples": self.settings.map_samples(listed)})

    def fetch(self, path: str, folder: Path) -> Path:
        """Brings the files behind a path in `settings` to `folder`, if they are in a bucket."""
        records = (record for records in self.records.values() for record in records)
        files = {file for record in records if record.path == path for file in record.files}
        return storage.fetch(path, folder, in_parallel(storage.path_at, files))

    def check_archives(self) -> None:
        """Raises what a stage would. Only unpacking an archive shows what is wrong with it."""
        records = (record for records in self.records.values() for record in records)
        for path in sorted({one.path for one in records if one.kind == ArchiveSource.kind}):
            with private_folder() as folder:
                copy = self.fetch(path, folder)
                try:
                    detect(copy).unpacked(folder)
                except ExportError as error:
                    raise type(error)(str(error).replace(str(copy), path)) from error

    def changed(self, *, in_buckets_only: bool = False) -> list[str]:
        """The user's locations that have gained or lost files since they were resolved.

        Raises `Refused` if a file was rewritten, as stages may have read two states of it.
        """
        changed = set()
        for at, records in self.records.items():
            for record in records if storage.is_remote(at) or not in_buckets_only else ():
                now = record.files_now()
                for file, before in record.files.items():
                    if file in now and not self._is_same(file, before, now[file]):
                        raise rewritten(file)
                if now.keys() != record.files.keys():
                    changed.add(at)
        return sorted(changed)

    def _is_same(self, file: str, before: str, now: str) -> bool:
        """A new hard link or mode moves only the ctime, and then the content decides."""
        if before == now or storage.is_remote(file):
            return before == now
        is_untouched = before.rpartition(",")[0] == now.rpartition(",")[0]
        return is_untouched and self._checksums.get(file) in (None, storage.checksum(file))

    def content(self, location: str, checksums: "Checksums", *, named: bool, held: bool) -> Any:
        """A model may be renamed freely. Other files' names can matter, as a suffix does.

        With `held`, it is the content that a rollback hold is matched by.
        """
        found = {file: tag for one in self.records[location] for file, tag in one.files.items()}
        found |= self._held.get(location, {}) if held else {}
        if storage.is_remote(location):
            found = dict(sorted(found.items()))
        else:
            files = sorted(map(Path, found))
            found = dict(zip(map(str, files), checksums.of(files), strict=True))
            self._checksums |= found
        shared = len(_common_start(list(found), whole_names=named))
        return [(name[shared:], content) for name, content in found.items()]

    def _add(self, location: str, kind: str, path: object, files: Iterable[Path]) -> Location:
        record = Input(kind, Location(path), _stamped(files))
        self.records.setdefault(location, []).append(record)
        return record.path

    def _hold(self, location: str, files: Iterable[Path]) -> None:
        """Holds that users have stored also count some files around a model. Never change which."""
        if not (storage.is_remote(location) and location in self._held):  # Its first use decides.
            self._held.setdefault(location, {}).update(_stamped(files))

    def _plain(self, location: str) -> Location:
        return self._add(location, FILES, location, _files(location))

    def _samples(self, location: str) -> Location:
        return self._add(location, SAMPLES, location, storage.row_files_at(location))

    def _model(self, location: str, *, is_source: bool = False) -> Location:
        path = storage.path_at(location)
        model = detect(path)
        if is_source and model.saved_model and not storage.is_remote(location):
            refuse_outside_links(model.path, model.files)
        if storage.is_remote(location):
            is_version = is_source and model.kind == SavedModelSource.kind
            self._hold(location, storage.files_at(str(model.path) if is_version else location))
        elif path.is_file():
            self._hold(location, [path])
        return self._add(location, model.kind, model.path, model.files)

    def _transform(self, location: str) -> Location:
        found = find_transform(storage.path_at(location))
        output = found.path
        if not storage.is_remote(location):
            refuse_outside_links(output, found.files)
        self._hold(location, _files(location))
        return self._add(location, FILES, output, _files(str(output)))

    def _step(self, entry: WeightStep) -> WeightStep:
        exact: dict[str, Any]
        match step := entry.step:
            case Restore():
                exact = {"from_": self._model(step.from_)}
            case Blend() if step.with_:
                exact = {"with_": self._model(step.with_)}
            case Average():
                exact = {"from_": self._series(step.from_, step.last)}
            case _:
                return entry.map_locations(self._plain)
        return entry.model_copy(update={entry.kind: step.model_copy(update=exact)})

    def _series(self, locations: Sequence[str], last: int | None) -> list[Location]:
        """The `last` of the models at these locations, oldest first."""
        found: list[tuple[str, Source]] = []
        for location in locations:
            self.records.setdefault(location, [])
            models = _models_at(location, last)
            found += [(location, model) for model in models]
            path = storage.path_at(location)
            if storage.is_remote(location) or (path.is_dir() and not checkpoints_in(path)):
                self._hold(location, _files(location))
            else:
                self._hold(location, (file for model in models for file in model.files))
        order = oldest_first([model.path for _, model in found])
        if order != [model.path for _, model in found]:
            found.sort(key=lambda pair: order.index(pair[1].path))
        return [self._add(at, m.kind, m.path, m.files) for at, m in found[-(last or 0) :]]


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


class Glances(Checksums):
    """Stand-ins for checksums that take no time, as they cover only a few parts of each file."""

    def of(self, files: Sequence[Path]) -> list[str]:
        return list(map(_glance, files))


def _glance(file: Path) -> str:
    size = file.stat().st_size
    with file.open("rb") as stream:
        parts = (os.pread(stream.fileno(), 4096, size * n // 16) for n in range(16))
        return f"{size}:{text_digest(b''.join(parts))}"


def _common_start(names: list[str], *, whole_names: bool) -> str:
    start = os.path.commonprefix(names)  # noqa: RUF071 (a checkpoint's prefix is no folder)
    return start[: start.rfind("/") + 1] if whole_names else start


def _stamped(files: Iterable[Path]) -> dict[str, str]:
    return {str(f): content_id(f) if storage.is_remote(str(f)) else str(stamp(f)) for f in files}


def _files(location: str) -> list[Path]:
    """Python's bytecode comes and goes without changing anything."""
    files = storage.files_at(location)
    return [file for file in files if "/__pycache__/" not in str(file).removeprefix(location)]


def _models_at(location: str, last: int | None) -> list[Source]:
    """The `last` models in a folder, or all that a glob matches."""
    matches = sorted(storage.glob(location), key=lambda match: (len(match), match))
    if matches in ([], [storage.absolute(location)]):
        return [detect(path) for path in history(storage.path_at(location))[-(last or 0) :]]
    models = (detect(storage.path_at(match)) for match in matches)
    return list({model.path: model for model in models}.values())

"""Finds the files behind a location, by one algorithm for disks and buckets."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Self, cast

from wcmatch import fnmatch

from export_pipeline.storage.backend import Backend, Entry, Missing
from export_pipeline.storage.locations import AnyLocation, absolute, is_remote, split_url
from export_pipeline.storage.schemes import backend_for
from export_pipeline.transforms.samples.files import is_passed_over
from export_pipeline.transforms.sources import checkpoint
from export_pipeline.transforms.sources.source import files_under

WILDCARD = re.compile(r"[*?]|\[.+\]")


class _Listing:
    """Asks a bucket each question once. What lies in a listed folder needs no further request."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._stat, self._children = map(functools.cache, (backend.stat, backend.children))
        self._files: dict[str, Entry] = {}
        self._folders: dict[str, set[str]] = {}
        self._listed: tuple[str, ...] = ()

    def list_all(self, location: str) -> None:
        if not self.entry(location):
            for name, entry in self.backend.files(location).items():
                folder = location
                for part in name.split("/"):
                    self._folders.setdefault(folder, set()).add(part)
                    folder += f"/{part}"
                self._files[folder] = entry
        self._listed += (f"{location}/",)

    def entry(self, location: str) -> Entry | None:
        if location.startswith(self._listed):
            return self._files.get(location)
        return cast("Entry | None", self._stat(location))

    def children(self, location: str) -> list[str]:
        if f"{location}/".startswith(self._listed):
            return sorted(self._folders.get(location, ()))
        return cast("list[str]", self._children(location))


@dataclass(frozen=True)
class BucketPath:
    """A place in a bucket, with as much of `pathlib.Path` as finding files takes."""

    url: str
    listing: _Listing = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(f"{self.url}/{name}", self.listing)

    def __lt__(self, other: Self) -> bool:
        return self.url < other.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "BucketPath":
        is_top = not split_url(self.url)[2]
        return self if is_top else BucketPath(self.url.rpartition("/")[0], self.listing)

    def resolve(self) -> Self:
        return self

    def is_file(self) -> bool:
        return self.listing.entry(self.url) is not None

    def is_dir(self) -> bool:
        return bool(self.listing.children(self.url))

    def iterdir(self) -> Iterator["BucketPath"]:
        return (self / name for name in self.listing.children(self.url))

    def entry(self) -> Entry:
        if not (entry := self.listing.entry(self.url)):
            raise Missing(f"{self} does not exist.")
        return entry

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self.entry().size)

    def read_bytes(self) -> bytes:
        return self.listing.backend.read(self.url)

    @contextlib.contextmanager
    def open(self, _mode: str) -> Iterator[SimpleNamespace]:
        """Good for one `read`, of the file's first bytes."""
        first = functools.partial(self.listing.backend.read, self.url)
        yield SimpleNamespace(read=lambda size: first(size) if self.entry().size else b"")


def path_at(location: AnyLocation) -> Path:
    """A path for finding files. In a bucket, it sees what lies below it as one listing had it."""
    if not is_remote(location):
        return Path(location)
    path = _unlisted(absolute(location))
    path.listing.list_all(path.url)
    return cast("Path", path)


def glob(pattern: AnyLocation) -> list[str]:
    """The files and folders that a path or a glob names, sorted.

    As in a shell, `*` skips hidden names, and `**/` stands for any folders. Brackets in the name
    of something that exists are just brackets.
    """
    root, parts = split_pattern(absolute(pattern))
    start = cast("Path", _unlisted(root)) if is_remote(root) else Path(root or "/")
    return sorted({str(match) for match in _matches(start, parts)})


def files_at(location: AnyLocation) -> list[Path]:
    """The files of a file, a folder, a checkpoint prefix or a glob, sorted."""
    path = path_at(absolute(location))
    if checkpoint.is_prefix(path):
        found = [path, path.parent / f"{path.name}.index"]
    elif not (found := [path] if _exists(path) else list(map(path_at, glob(location)))):
        raise Missing(f"{location} does not exist. Check the path.")
    for index in [path for path in found if path.name.endswith(".index")]:
        start = index.name.removesuffix("index")
        found += [part for part in index.parent.iterdir() if part.name.startswith(start)]
    return sorted(set(files_under(*found)))


def row_files_at(location: AnyLocation) -> list[Path]:
    """`files_at`, without what is hidden in a folder, and without the markers that jobs leave."""
    folder = f"{absolute(location)}/"

    def inside(file: Path) -> str:
        return str(file)[os.path.commonprefix([folder, f"{file}/"]).rfind("/") + 1 :]  # noqa: RUF071

    if not (files := [file for file in files_at(location) if not is_passed_over(inside(file))]):
        raise Missing(f"{location} holds no files of rows, and no images. Check the path.")
    return files


def split_pattern(pattern: str) -> tuple[str, list[str]]:
    """Returns the folder above the first wildcard, and the names from there on."""
    parts = pattern.split("/")
    wild = (place for place, part in enumerate(parts) if WILDCARD.search(part))
    # A bucket's name is never a pattern.
    plain = max(next(wild, len(parts) - 1), 3 if is_remote(pattern) else 1)
    return "/".join(parts[:plain]), parts[plain:]


def _unlisted(url: str) -> BucketPath:
    return BucketPath(url, _Listing(backend_for(url)))


def _exists(path: Path) -> bool:
    if isinstance(path, BucketPath):
        return path.is_file() or path.is_dir()
    return os.path.exists(path)  # noqa: PTH110 (never raises)


def _matches(folder: Path, parts: list[str]) -> Iterator[Path]:
    if not parts:
        yield folder
        return
    part, rest = parts[0], parts[1:]
    if _exists(folder / part):
        yield from _matches(folder / part, rest)
        return
    is_local = not isinstance(folder, BucketPath)
    if not WILDCARD.search(part) or (is_local and not os.access(folder, os.R_OK)):
        return
    if is_deep := part == "**" and bool(rest):
        yield from _matches(folder, rest)
    for child in folder.iterdir() if folder.is_dir() else ():
        is_link = is_deep and is_local and child.is_symlink()  # It could lead in a circle.
        if fnmatch.fnmatch(child.name, part.replace("\\", r"\\")) and not is_link:
            yield from _matches(child, parts if is_deep else rest)

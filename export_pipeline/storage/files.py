"""Reading, writing, finding and fetching, the same for every kind of storage."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from export_pipeline.storage.backend import Advance, Missing, StorageError
from export_pipeline.storage.listing import (
    BucketPath,
    files_at,
    path_at,
    row_files_at,
    split_pattern,
)
from export_pipeline.storage.local import DISK
from export_pipeline.storage.locations import AnyLocation, absolute, is_remote, join
from export_pipeline.storage.parallel import Transfer
from export_pipeline.storage.schemes import backend_for
from export_pipeline.transforms.samples.files import SampleFiles
from export_pipeline.transforms.sources.detect import detect
from export_pipeline.transforms.sources.source import Source


def read_bytes(location: AnyLocation) -> bytes:
    """Returns a small file, or raises `Missing`."""
    location = absolute(location)
    return backend_for(location).read(location)


def write_bytes(location: AnyLocation, data: bytes) -> None:
    """Replaces a small file atomically, making its folder if need be."""
    location = absolute(location)
    backend_for(location).write(location, data)


def exists(location: AnyLocation) -> bool:
    """Whether there is a file here, or a folder with something in it."""
    location = absolute(location)
    backend = backend_for(location)
    return bool(backend.stat(location) or backend.children(location))


def remove_tree(location: AnyLocation) -> None:
    """Deletes a folder and all that is in it, if it is there."""
    location = absolute(location)
    backend_for(location).remove_tree(location)


def checksum(location: AnyLocation, advance: Advance = lambda _: None) -> str:
    """A file's SHA-256, streamed."""
    digest = hashlib.sha256()

    def take(chunk: bytes) -> None:
        digest.update(chunk)
        advance(len(chunk))

    backend_for(os.fspath(location)).download(os.fspath(location), take)
    return digest.hexdigest()


def upload(path: Path, location: AnyLocation) -> None:
    """Copies a local file or folder to `location`. Readers may see it half done."""
    location = absolute(location)
    backend = backend_for(location)
    if path.is_dir():
        targets = {path / name: join(location, name) for name in DISK.files(str(path))}
    elif path.is_file():
        targets = {path: location}
    else:
        raise Missing(f"{path} does not exist.")
    transfer = Transfer("uploading", sum(file.stat().st_size for file in targets))
    transfer.each(lambda file: backend.upload(file, targets[file], transfer.advance), targets)


def fetch(location: AnyLocation, folder: Path, files: Iterable[Path] | None = None) -> Path:
    """Brings a file, a folder, a checkpoint prefix or a glob to some place in `folder`.

    Returns the local path, prefix or glob that stands for it; a local one comes back as it is.
    `files` are those to bring, where they have been chosen already.
    """
    if not is_remote(location):
        return Path(location)
    location = absolute(location)
    root, named = _by_name(location, files)
    # Two locations that end in the same name must not meet.
    target = folder / hashlib.sha256(location.encode()).hexdigest()[:12]
    for name in named:
        if {"", ".", ".."} & set(name.split("/")):
            raise StorageError(f"{join(root, name)} cannot be the name of a local file. Rename it.")
    transfer = Transfer("downloading", sum(file.stat().st_size for file in named.values()))
    transfer.each(lambda name: _download(join(root, name), target / name, transfer.advance), named)
    return target / location.removeprefix(root).lstrip("/")


def fetch_source(location: AnyLocation, folder: Path) -> Source:
    """The model that a location names, unpacked on this machine. Only its own files come."""
    source = detect(path_at(location))
    if is_remote(location):
        source = detect(fetch(str(source.path), folder, source.files))
    return source.unpacked(folder)


def fetch_rows(location: AnyLocation, folder: Path) -> SampleFiles:
    """A file, a folder or a glob of rows, on this machine."""
    files = row_files_at(location)
    return rows_in_copy(location, map(str, files), fetch(location, folder, files))


def rows_in_copy(location: AnyLocation, files: Iterable[str], copy: AnyLocation) -> SampleFiles:
    """The `files` of a location, as they lie in a copy of it."""
    old, new = absolute(location), absolute(copy)
    end = len(os.path.commonprefix([old[::-1], new[::-1]]))  # noqa: RUF071
    before, after = old[: len(old) - end], new[: len(new) - end]
    return SampleFiles(copy, sorted(Path(after + file.removeprefix(before)) for file in files))


def content_id(file: Path) -> str:
    """Changes whenever a file's content does. In a bucket it is the server's own checksum."""
    tag = file.entry().tag if isinstance(file, BucketPath) else None
    return f"{file.stat().st_size}:{tag or checksum(str(file))}"


def content_ids(location: AnyLocation, files: Iterable[Path] | None = None) -> dict[str, str]:
    """The `content_id` of each file that `fetch` would bring."""
    _, named = _by_name(absolute(location), files)
    return {name: content_id(file) for name, file in named.items()}


def _download(location: str, path: Path, advance: Advance) -> None:
    with DISK.explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:

            def take(chunk: bytes) -> None:
                with DISK.explaining(path):  # Or a full disk would be blamed on the bucket.
                    file.write(chunk)
                advance(len(chunk))

            backend_for(location).download(location, take)


def _by_name(location: str, files: Iterable[Path] | None = None) -> tuple[str, dict[str, Path]]:
    """Returns a folder above `location`, and its files by their paths from that folder."""
    urls = {str(file): file for file in files or files_at(location)}
    if not urls:
        raise Missing(f"{location} holds no files. Check the path.")
    root, parts = split_pattern(location)
    if parts and all(url.startswith(location) for url in urls):  # Any brackets are just brackets.
        root = location.rpartition("/")[0]
    return root, {url.removeprefix(f"{root}/"): urls[url] for url in sorted(urls)}

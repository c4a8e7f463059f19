"""Reading, writing, finding and fetching, the same for every kind of storage."""

import fnmatch
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from export_pipeline.storage.backend import Advance, Entry, Missing, StorageError
from export_pipeline.storage.local import DISK
from export_pipeline.storage.locations import (
    AnyLocation,
    absolute,
    is_remote,
    join,
    split_url,
    version_number,
)
from export_pipeline.storage.parallel import Transfer
from export_pipeline.storage.schemes import backend_for

_WILDCARD = re.compile(r"[*?[]")
_CHECKPOINT_PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)")
MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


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


def glob(pattern: AnyLocation) -> list[str]:
    """The files and folders that match, sorted. As in a shell, `*` skips hidden names."""
    root, parts = _split_pattern(absolute(pattern))
    return sorted(set(_matches(root, parts)))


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


def fetch(location: AnyLocation, folder: Path, *, newest_only: bool = False) -> Path:
    """Brings a file, a folder, a checkpoint prefix or a glob to some place in `folder`.

    Returns the local path, prefix or glob that stands for it; a local one comes back as it is.
    With `newest_only`, a folder of SavedModel versions gives up only its newest.
    """
    if not is_remote(location):
        return Path(location)
    location = absolute(location)
    root, files = _named_by(location, newest_only)
    # Two locations that end in the same name must not meet.
    target = folder / hashlib.sha256(location.encode()).hexdigest()[:12]
    for name in files:
        if {"", ".", ".."} & set(name.split("/")):
            raise StorageError(f"{join(root, name)} cannot be the name of a local file. Rename it.")
    transfer = Transfer("downloading", sum(entry.size for entry in files.values()))
    transfer.each(lambda name: _download(join(root, name), target / name, transfer.advance), files)
    return target / location.removeprefix(root).lstrip("/")


def content_ids(location: AnyLocation, *, newest_only: bool = False) -> dict[str, str]:
    """For each file that `fetch` would bring, a text that changes whenever its content does.

    Nothing is downloaded: in a bucket these are the server's own checksums.
    """
    root, files = _named_by(absolute(location), newest_only)
    return {
        name: f"{entry.size}:{entry.tag or checksum(join(root, name))}"
        for name, entry in sorted(files.items())
    }


def _download(location: str, path: Path, advance: Advance) -> None:
    with DISK.explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:

            def take(chunk: bytes) -> None:
                with DISK.explaining(path):  # Or a full disk would be blamed on the bucket.
                    file.write(chunk)
                advance(len(chunk))

            backend_for(location).download(location, take)


def _named_by(location: str, newest_only: bool) -> tuple[str, dict[str, Entry]]:
    """Returns a folder above `location`, and the files that it means, relative to that folder."""
    backend = backend_for(location)
    whole_bucket = is_remote(location) and not split_url(location)[2]
    root = location if whole_bucket else location.rpartition("/")[0]
    found = _at_or_below(location, newest_only)
    if not found and not whole_bucket:
        siblings = (join(root, name) for name in backend.children(root or "/"))
        parts = [part for part in siblings if _is_checkpoint_part(part, location)]
        if not parts and _WILDCARD.search(location):
            root, parts = _split_pattern(location)[0], glob(location)
        found = {path: entry for part in parts for path, entry in _at_or_below(part).items()}
    if not found:
        raise Missing(f"{location} does not exist, or holds no files. Check the path.")
    return root, {path.removeprefix(f"{root}/"): entry for path, entry in found.items()}


def _is_checkpoint_part(location: str, prefix: str) -> bool:
    return location.startswith(prefix) and bool(_CHECKPOINT_PART.fullmatch(location, len(prefix)))


def _at_or_below(location: str, newest_only: bool = False) -> dict[str, Entry]:
    backend = backend_for(location)
    if entry := backend.stat(location):
        return {location: entry}
    if newest_only:
        location = newest_saved_model(location) or location
    return {join(location, name): entry for name, entry in backend.files(location).items()}


def newest_saved_model(location: str) -> str | None:
    """In a folder of versions, the highest that holds a SavedModel."""
    backend = backend_for(location)
    names = backend.children(location)
    if set(MODEL_FILES) & set(names):
        return None
    numbered = [(number, name) for name in names if (number := version_number(name)) is not None]
    for _, name in sorted(numbered, reverse=True):
        if set(MODEL_FILES) & set(backend.children(join(location, name))):
            return join(location, name)
    return None


def _split_pattern(pattern: str) -> tuple[str, list[str]]:
    """Returns the folder above the first wildcard, and the names from there on."""
    parts = pattern.split("/")
    plain = len(list(itertools.takewhile(lambda part: not _WILDCARD.search(part), parts[:-1])))
    plain = max(plain, 3 if is_remote(pattern) else 1)  # A bucket's name is never a pattern.
    return "/".join(parts[:plain]), parts[plain:]


def _matches(folder: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield folder
        return
    part, rest = parts[0], parts[1:]
    if part == "**":
        yield from _matches(folder, rest or ["*"])
        part, rest = "*", parts
    for name in backend_for(folder).children(folder or "/"):
        hidden = name.startswith(".") and not part.startswith(".")
        if name == part or (fnmatch.fnmatchcase(name, part) and not hidden):
            yield from _matches(f"{folder}/{name}", rest)

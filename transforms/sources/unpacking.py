"""Unpacks a zip, tar or compressed file as plain files: no link, device or mode is ever made."""

import bz2
import gzip
import io
import lzma
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.expansion import as_damage, check_expansion
from export_pipeline.transforms.traversal import reachable

ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_ADDED_BY_MACOS = re.compile(r"(^|/)(__MACOSX/|\._|\.DS_Store$)")
_TAR_MARK_AT = 257
_LONGEST_LINK = 4096


def is_packed(start: bytes) -> bool:
    """Goes by a file's first 512 bytes."""
    return start.startswith((*ZIP, *_COMPRESSIONS)) or _is_tar(start)


def unpack(archive: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    unpacker = _Unpacker(archive, folder)
    with as_damage(archive), archive.open("rb") as file:
        start = file.peek(tarfile.BLOCKSIZE)
        if start.startswith(ZIP):
            unpacker.zip(file)
        else:
            opener = next((o for mark, o in _COMPRESSIONS.items() if start.startswith(mark)), None)
            unpacker.stream(opener(file) if opener and not _is_tar(start) else file)
        unpacker.follow_links()


def _is_tar(start: bytes) -> bool:
    return start.startswith(b"ustar", _TAR_MARK_AT)


class _Bounded(io.RawIOBase):
    """Counts all that is decompressed, as tar reads a header of any size into memory."""

    def __init__(self, stream: IO[bytes], check: Callable[[int], None]) -> None:
        self._stream, self._check, self._count = stream, check, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._count += len(data)
        self._check(self._count)
        buffer[: len(data)] = data
        return len(data)


class _Unpacker:
    def __init__(self, archive: Path, folder: Path) -> None:
        self._archive, self._folder, self._size = archive, folder, archive.stat().st_size
        self._bytes = self._entries = 0
        self._links: dict[str, str] = {}

    def zip(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            self._count(sum(entry.file_size for entry in entries), len(entries))
            for entry, name in [(entry, self._name(entry.filename)) for entry in entries]:
                if entry.flag_bits & 1:
                    raise ExportError(f"{self._archive} has a password. Unpack it first.")
                with archive.open(entry) as content:
                    if stat.S_ISLNK(entry.external_attr >> 16):
                        target = content.read(_LONGEST_LINK).decode()
                        self._link(name, target, posixpath.dirname(name))
                    elif not entry.filename.endswith(("/", "\\")):
                        self._write(name, content)

    def stream(self, raw: IO[bytes]) -> None:
        """A tar, or one file that was compressed alone."""
        bounded = _Bounded(raw, lambda count: check_expansion(self._archive, count, self._size, 0))
        stream = io.BufferedReader(bounded, 1 << 20)
        if not _is_tar(stream.peek(tarfile.BLOCKSIZE)):
            self._write(self._archive.stem, stream)
            return
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for entry in archive:
                self._count(max(entry.size, 0), 1)
                name = self._name(entry.name)
                if entry.issym() or entry.islnk():
                    self._link(name, entry.linkname, posixpath.dirname(name) * entry.issym())
                elif entry.isreg() and (content := archive.extractfile(entry)):
                    self._write(name, content)
            # tarfile takes a damaged header for the end, and the checksum of the whole comes last.
            while archive.fileobj and (rest := archive.fileobj.read(1 << 20)):
                if rest.strip(b"\0"):
                    raise ValueError("it goes on after its last entry")

    def follow_links(self) -> None:
        """A link to a file becomes a copy. One to a folder would only show a model twice."""
        for name, first in self._links.items():
            chain = reachable([first], lambda n: [self._links[n]] if n in self._links else [])
            if (file := self._folder / list(chain)[-1]).is_file() and file != self._folder / name:
                self._count(file.stat().st_size, 0)
                with file.open("rb") as content:
                    self._write(name, content)

    def _count(self, size: int, entries: int) -> None:
        self._bytes, self._entries = self._bytes + size, self._entries + entries
        check_expansion(self._archive, self._bytes, self._size, self._entries)

    def _name(self, given: str) -> str:
        if not (name := _inside("", given)):
            raise ExportError(
                f"{self._archive} has an entry that leaves its folder: {given}. Pack it again, "
                "with paths that start in the model's folder."
            )
        return name

    def _link(self, name: str, target: str, start: str) -> None:
        if not (inside := _inside(start, target)):
            raise ExportError(
                f"{self._archive} has a link that leaves its folder: {name} leads to {target}. "
                "Pack it again with the file itself, as `tar --dereference` does."
            )
        self._links[name] = inside

    def _write(self, name: str, content: IO[bytes]) -> None:
        if not _ADDED_BY_MACOS.search(name):
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (self._folder / name).open("wb") as file:
                shutil.copyfileobj(content, file, 1 << 20)


def _inside(start: str, path: str) -> str | None:
    """Where `path` leads from the folder `start`, unless that is outside the archive."""
    path = path.replace("\\", "/")
    joined = posixpath.normpath(posixpath.join(start, path))
    is_outside = joined.partition("/")[0] in ("", "..") or re.match("[A-Za-z]:/", path)
    return None if is_outside else joined

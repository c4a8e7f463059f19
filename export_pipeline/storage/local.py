"""Local disk, with the syncs that make a write survive a power cut."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from export_pipeline.storage.backend import Advance, Backend, Entry, Missing, Sink, StorageError

_CHUNK = 1 << 20
_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_ADVICE = {
    errno.ENOSPC: "the disk is full (no space left on device). Free some space, and run again",
    errno.EDQUOT: "the disk quota is used up. Free some space, and run again",
    errno.EROFS: "the file system is read-only. Choose a folder that can be written to",
    errno.EACCES: "permission denied. The folder is read-only or closed to this user; "
    "change its permissions or choose another",
    errno.ENOTDIR: "a file stands where a folder is needed. Move it, or choose another path",
    errno.EEXIST: "a file stands where a folder is needed. Move it, or choose another path",
}


def _flush(descriptor: int) -> None:
    # On macOS, fsync leaves the bytes in the drive's cache. Not every file system has the cure.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flush(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Makes a folder and its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


@contextlib.contextmanager
def _draft(folder: Path, data: bytes) -> Iterator[Path]:
    path = folder / f".{uuid.uuid4().hex}.tmp"
    try:
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            _flush(file.fileno())
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def _copy_access(original: Path, draft: Path) -> None:
    """Whoever could read a file can read what replaces it, as far as this user may see to that."""
    with contextlib.suppress(FileNotFoundError):
        found = original.stat()
        for owner in ((-1, found.st_gid), (found.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(draft, *owner)
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            draft.chmod(stat.S_IMODE(found.st_mode))


def _raise_unless_absent(error: BaseException) -> None:
    if not isinstance(error, _ABSENT):
        raise error


class LocalDisk(Backend):
    def stat(self, location: str) -> Entry | None:
        with self.explaining(location), contextlib.suppress(*_ABSENT):
            found = Path(location).stat()
            if stat.S_ISREG(found.st_mode):
                return Entry(found.st_size, found.st_mtime)
        return None

    def children(self, location: str) -> list[str]:
        with self.explaining(location), contextlib.suppress(*_ABSENT):
            return sorted(path.name for path in Path(location).iterdir())
        return []

    def files(self, location: str) -> dict[str, Entry]:
        with self.explaining(location):
            walk = os.walk(location, onerror=_raise_unless_absent, followlinks=True)
            paths = sorted(Path(folder, name) for folder, _, names in walk for name in names)
        return {
            path.relative_to(location).as_posix(): entry
            for path in paths
            if (entry := self.stat(str(path)))
        }

    def read(self, location: str, size: int | None = None) -> bytes:
        with self.explaining(location), Path(location).open("rb") as file:
            return file.read(size)

    def write(self, location: str, data: bytes) -> None:
        path = Path(location)
        with self.explaining(location):
            make_folder(path.parent)
            with _draft(path.parent, data) as draft:
                _copy_access(path, draft)
                draft.replace(path)
            sync(path.parent)

    def update(self, location: str, change: Callable[[bytes], bytes]) -> bool:
        target = os.path.realpath(location)  # A link stays one.
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # The folder is missing, or cannot be locked.
                folder = os.open(Path(target).parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
            before = self.read(target) if self.stat(target) else b""
            if (after := change(before)) != before:
                self.write(target, after)
        return after != before

    def create(self, location: str, data: bytes, scratch: str) -> bool:
        path = Path(location)
        with self.explaining(location):
            make_folder(path.parent)
            make_folder(Path(scratch))
            try:
                with _draft(Path(scratch), data) as draft:
                    os.link(draft, path)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno in _NO_HARD_LINKS:
                    raise StorageError(
                        f"{location}: this file system has no hard links, which safe publishing "
                        "needs. For a mounted bucket, give its gs:// or s3:// address instead."
                    ) from error
                raise
            sync(path.parent)
        return True

    def download(self, location: str, sink: Sink) -> None:
        with self.explaining(location), Path(location).open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK):
                sink(chunk)

    def upload(self, path: Path, location: str, advance: Advance) -> None:
        self.copy(str(path), location, advance)

    def copy(self, location: str, target: str, advance: Advance) -> None:
        with self.explaining(location):
            source = Path(location).open("rb", buffering=0)  # noqa: SIM115
        with source, self.explaining(target):
            make_folder(Path(target).parent)
            with Path(target).open("wb") as copy:
                while chunk := source.read(_CHUNK):
                    advance(copy.write(chunk))

    def delete(self, location: str) -> None:
        with self.explaining(location), contextlib.suppress(*_ABSENT):
            Path(location).unlink()

    def remove_tree(self, location: str) -> None:
        path = Path(location)
        with self.explaining(location):
            if path.is_symlink() or not path.is_dir():
                self.delete(location)
            else:
                shutil.rmtree(path, onerror=lambda _, __, info: _raise_unless_absent(info[1]))

    def explain(self, error: Exception, location: str) -> StorageError | None:
        if isinstance(error, FileNotFoundError):
            return Missing(f"{location} does not exist.")
        if isinstance(error, OSError):
            return StorageError(f"{location}: {_ADVICE.get(error.errno or 0, error.strerror)}.")
        return None


DISK = LocalDisk()

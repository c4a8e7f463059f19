"""How a version comes into a server's sight and leaves it: where disks and buckets differ."""

import contextlib
import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path

from export_pipeline.storage import Missing, StorageError, is_remote, join
from export_pipeline.storage.backend import Advance
from export_pipeline.storage.local import DISK, make_folder, sync
from export_pipeline.storage.locations import version_number
from export_pipeline.storage.parallel import Transfer
from export_pipeline.storage.schemes import backend_for
from export_pipeline.transforms.sources.saved_model import MODEL_FILES
from export_pipeline.versions.ledger import RECORDS, Ledger
from export_pipeline.versions.manifest import MANIFEST
from export_pipeline.versions.workspaces import workspaces_in

_MARKERS = (*MODEL_FILES, "model.keras", "ckpt.index", MANIFEST)
TAKEN = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR)


def commit_marker(names: Collection[str]) -> str:
    """The file that comes last and goes first: without it, no one takes the rest for a model."""
    return next(name for name in _MARKERS if name in names)


class VersionFolder(ABC):
    """A model's base path, with its records and its writers' workspaces."""

    def __init__(self, model_dir: str) -> None:
        self.backend, self.model_dir = backend_for(model_dir), model_dir
        self.workspaces = workspaces_in(join(model_dir, RECORDS, "work"))
        self.ledger = Ledger(self.backend, model_dir)

    def numbered(self) -> list[tuple[int, str]]:
        """All that a server takes for a version, as number and name, lowest first."""
        names = self.backend.children(self.model_dir)
        return sorted((n, name) for name in names if (n := version_number(name)) is not None)

    def staged(self, workspace: str) -> str:
        return join(self.workspaces.path(workspace), "version")

    @abstractmethod
    def stage(self, file: Path, location: str, advance: Advance) -> None:
        """Puts a local file into a workspace, durably."""

    def complete(self, source: str, staged: str) -> None:  # noqa: B027 - only a disk needs it
        """Adds the source's empty folders, where there are such things, and makes all durable."""

    @abstractmethod
    def revoke(self, staged: str, names: Collection[str]) -> None:
        """Makes sure that no one installs a staged folder from now on."""

    @abstractmethod
    def install(self, staged: str, tags: Mapping[str, str], path: str) -> bool:
        """Turns a staged folder into a version, unless it is gone; many may try at once.

        Returns whether the version now stands.
        """

    @abstractmethod
    def withdraw(self, path: str, workspace: str) -> None:
        """Deletes a version, such that it never loads in part."""

    def clear_remains(self, path: str) -> None:  # noqa: B027 - only a bucket has any
        """Deletes what an `install` or a `withdraw` that was cut short left in a server's sight."""


class LocalVersionFolder(VersionFolder):
    """One rename each way, so nothing is ever seen half done."""

    def stage(self, file: Path, location: str, advance: Advance) -> None:
        target = Path(location)
        with DISK.explaining(self.model_dir):
            make_folder(target.parent)
            if _linked(file, target):
                sync(target)
                advance(target.stat().st_size)
            else:
                DISK.copy(str(file), location, advance)

    def complete(self, source: str, staged: str) -> None:
        with DISK.explaining(self.model_dir):
            for folder, _, _ in os.walk(source):
                (staged / Path(folder).relative_to(source)).mkdir(parents=True, exist_ok=True)
            for path in [*Path(staged).rglob("*"), Path(staged), Path(staged).parent]:
                sync(path)

    def revoke(self, staged: str, names: Collection[str]) -> None:
        with DISK.explaining(self.model_dir), contextlib.suppress(FileNotFoundError):
            Path(staged).rename(f"{staged}-revoked")

    def install(self, staged: str, tags: Mapping[str, str], path: str) -> bool:
        with DISK.explaining(path):
            try:
                Path(staged).rename(path)
            except FileNotFoundError:
                if not DISK.stat(join(path, commit_marker(tags))):
                    return False
            except OSError as error:
                if error.errno in TAKEN:  # By another tool, which makes no claims.
                    return False
                raise
            sync(Path(self.model_dir))
        return True

    def withdraw(self, path: str, workspace: str) -> None:
        with DISK.explaining(path), contextlib.suppress(FileNotFoundError):
            make_folder(Path(self.workspaces.path(workspace)))
            Path(path).rename(self.staged(workspace))
            sync(Path(self.model_dir))


def _linked(file: Path, target: Path) -> bool:
    """Hard-links a file, if the result is just what a copy would be."""
    target.touch()
    theirs, fresh = file.lstat(), target.stat()
    target.unlink()
    # A file that has other names might be rewritten through them; a private one cannot be served.
    if (theirs.st_nlink, theirs.st_mode, theirs.st_gid) != (1, fresh.st_mode, fresh.st_gid):
        return False
    try:
        os.link(file, target)
    except OSError:
        return False
    return True


class BucketVersionFolder(VersionFolder):
    """A bucket has no rename: files are copied on the server, the commit marker last."""

    def stage(self, file: Path, location: str, advance: Advance) -> None:
        self.backend.upload(file, location, advance)

    def revoke(self, staged: str, names: Collection[str]) -> None:
        self.backend.delete(join(staged, commit_marker(names)))

    def install(self, staged: str, tags: Mapping[str, str], path: str) -> bool:
        marker = commit_marker(tags)
        if self.backend.stat(join(path, marker)):
            return True
        files = self.backend.files(staged)
        transfer = Transfer("publishing", sum(entry.size for entry in files.values()))

        def copy(name: str) -> None:
            self.backend.copy(join(staged, name), join(path, name), transfer.advance)

        # Staged files vanish once someone else has finished, so the marker tells how it ended.
        with contextlib.suppress(Missing):
            if files.keys() == tags.keys():
                transfer.each(copy, files.keys() - {marker})
                copy(marker)
                self._note_tags(tags, path)
                return True
        return self.backend.stat(join(path, marker)) is not None

    def _note_tags(self, staged: Mapping[str, str], path: str) -> None:
        """Under a customer's key a copy gets a new tag, and a check would have to download it."""
        with contextlib.suppress(StorageError):  # The version stands.
            tags = {name: entry.tag for name, entry in self.backend.files(path).items()}
            if tags != staged:
                self.ledger.note_tags(int(path.rpartition("/")[2]), tags, path)

    def withdraw(self, path: str, workspace: str) -> None:
        self._wipe(path)

    def clear_remains(self, path: str) -> None:
        self._wipe(path)
        self.backend.abort_uploads(path)

    def _wipe(self, path: str) -> None:
        for marker in _MARKERS:
            self.backend.delete(join(path, marker))
        self.backend.remove_tree(path)
        self.backend.delete(path)


def version_folder(model_dir: str) -> VersionFolder:
    kind = BucketVersionFolder if is_remote(model_dir) else LocalVersionFolder
    return kind(model_dir)

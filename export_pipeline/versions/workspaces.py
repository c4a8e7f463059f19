"""Folders in which writers work, and how to tell a live writer's from what a crash left.

A workspace `TASK.RANDOM/` has a lease, `TASK.RANDOM.lease`, which is made first and removed last.
The task says what must be finished if the writer dies.
"""

import contextlib
import fcntl
import os
import re
import socket
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import time

from export_pipeline.storage import Missing, StorageError, Unreachable, is_remote, join
from export_pipeline.storage.local import DISK, make_folder
from export_pipeline.storage.schemes import backend_for
from export_pipeline.versions.documents import Damaged, Document
from export_pipeline.versions.ledger import RECORDS, short_name

RENEW_SECONDS = 15.0
EXPIRE_SECONDS = 180.0
_LEASE = ".lease"


def task_of(workspace: str) -> str:
    return workspace.rpartition(".")[0]


@contextlib.contextmanager
def without_workspace_paths() -> Iterator[None]:
    """Makes errors name the user's own folder, not a workspace that is gone when they are read."""
    try:
        yield
    except StorageError as error:
        error.args = (re.sub(rf"/{re.escape(RECORDS)}(-|/work).*?(?=: )", "", str(error)),)
        raise


class Workspaces(ABC):
    def __init__(self, folder: str) -> None:
        self._backend, self._folder = backend_for(folder), folder

    def path(self, name: str) -> str:
        return join(self._folder, name)

    def names(self) -> list[str]:
        return sorted({name.removesuffix(_LEASE) for name in self._backend.children(self._folder)})

    def tasks(self) -> set[str]:
        """What is being worked on, or was when its writer died."""
        return {task_of(name) for name in self.names()}

    @contextlib.contextmanager
    def open(self, task: str) -> Iterator[str]:
        """Yields the name of a new workspace, and removes it afterwards."""
        name = f"{task}.{uuid.uuid4().hex[:16]}"
        with self._leased(name) as stop_renewing:
            try:
                yield name
            except Unreachable:
                raise  # A later run tidies up.
            except BaseException:
                self._close(name, stop_renewing)
                raise
            self._close(name, stop_renewing)

    def _close(self, name: str, stop_renewing: Callable[[], None]) -> None:
        # Whatever stays is cleared by a later run, so it is no reason to fail.
        with contextlib.suppress(StorageError):
            self._backend.remove_tree(self.path(name))
            stop_renewing()
            self._backend.delete(self._lease(name))

    def remove(self, name: str) -> None:
        """Removes a dead writer's workspace."""
        self._backend.abort_uploads(self.path(name))
        self._backend.remove_tree(self.path(name))
        self._backend.delete(self._lease(name))

    def abandoned(self, task: str) -> Iterator[str]:
        """The workspaces of a task whose writers are dead. Each is seized until the next comes."""
        for name in self.names():
            if task_of(name) == task:
                with self.seize(name) as dead:
                    if dead:
                        yield name

    @abstractmethod
    def seize(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Yields whether the workspace's writer is dead, so that it may be cleared."""

    @abstractmethod
    def _leased(self, name: str) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Shows others that the writer is alive. Yields what to call before deleting the lease."""

    def _lease(self, name: str) -> str:
        return self.path(name + _LEASE)


class LocalWorkspaces(Workspaces):
    """The lease is a file lock, which the kernel drops however its holder dies."""

    @contextlib.contextmanager
    def _leased(self, name: str) -> Iterator[Callable[[], None]]:
        lease = Path(self._lease(name))
        with contextlib.ExitStack() as stack:
            with DISK.explaining(self._folder):
                make_folder(lease.parent)
                while True:
                    file = stack.enter_context(lease.open("wb"))
                    fcntl.flock(file, fcntl.LOCK_EX)
                    if lease.exists():  # Until it was locked, it looked like a dead writer's.
                        break
            yield lambda: None

    @contextlib.contextmanager
    def seize(self, name: str) -> Iterator[bool]:
        lease = Path(self._lease(name))
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(lease.open("r+b"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                dead = os.path.samestat(os.fstat(file.fileno()), lease.stat())
            except FileNotFoundError:
                dead = Path(self.path(name)).is_dir() and not lease.exists()
            except OSError:  # Locked, or another user's.
                dead = False
            yield dead


@dataclass(frozen=True, kw_only=True)
class Lease(Document):
    machine: str
    process: int


class BucketWorkspaces(Workspaces):
    """The lease is an object that its writer keeps rewriting."""

    @contextlib.contextmanager
    def _leased(self, name: str) -> Iterator[Callable[[], None]]:
        lease = Lease(machine=_this_machine(), process=os.getpid()).to_bytes()
        done = threading.Event()

        def renew() -> None:
            while not done.wait(RENEW_SECONDS):
                with contextlib.suppress(StorageError):  # The writer meets the same trouble.
                    self._backend.write(self._lease(name), lease)

        self._backend.write(self._lease(name), lease)
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()

        def stop_renewing() -> None:
            done.set()
            renewer.join()

        try:
            yield stop_renewing
        finally:
            done.set()

    @contextlib.contextmanager
    def seize(self, name: str) -> Iterator[bool]:
        location = self._lease(name)
        entry = self._backend.stat(location)
        if entry:
            yield self._holder_has_exited(location) or self._expired(entry.modified)
        else:
            yield bool(self._backend.children(self.path(name)))

    def _holder_has_exited(self, location: str) -> bool:
        import psutil

        try:
            lease = Lease.from_bytes(self._backend.read(location), location)
            return (
                lease.machine == _this_machine()
                and psutil.Process(lease.process).status() == psutil.STATUS_ZOMBIE
            )
        except psutil.NoSuchProcess:
            return True
        except (Missing, Damaged, psutil.AccessDenied):
            return False

    def _expired(self, renewed: float) -> bool:
        if time() - renewed < EXPIRE_SECONDS:
            return False
        # This machine's clock may be fast, so the server's has the last word.
        with self.open("clock") as probe:
            now = self._backend.stat(self._lease(probe))
        return now is not None and now.modified - renewed >= EXPIRE_SECONDS


def workspaces_in(folder: str) -> Workspaces:
    return BucketWorkspaces(folder) if is_remote(folder) else LocalWorkspaces(folder)


def _this_machine() -> str:
    """Stands for the set of processes whose ids mean here what they meant to their writer."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return short_name(f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}")
    except OSError:
        return short_name(f"{socket.gethostname()} {uuid.getnode()}")

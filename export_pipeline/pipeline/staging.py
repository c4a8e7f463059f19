"""Where a run keeps models between stages, and how what a crash left there is cleared away."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from export_pipeline import storage
from export_pipeline.storage.locations import loads_from
from export_pipeline.storage.schemes import backend_for
from export_pipeline.versions.workspaces import (
    BucketWorkspaces,
    LocalWorkspaces,
    Workspaces,
    task_of,
)

_TASK = ".export-pipeline-run"
_CONTENTS = "work"


@contextlib.contextmanager
def staging_area(home: str) -> Iterator[str]:
    """Yields a new hidden place in `home`, and removes it afterwards."""
    workspaces = _workspaces(home)
    with workspaces.open(_TASK) as name:
        area = storage.join(workspaces.path(name), _CONTENTS)
        try:
            yield area
        finally:
            if not storage.is_remote(area):
                discard(area)


def home_for(output: str, *, workers_elsewhere: bool) -> str:
    """On the output's own disk, publishing links files in place of copying them."""
    if storage.is_remote(output):
        return storage.join(output, ".staging") if workers_elsewhere else tempfile.gettempdir()
    return output if loads_from(output) else tempfile.gettempdir()


def sweep(home: str) -> None:
    """Removes the staging areas of runs that have died."""
    with contextlib.suppress(storage.StorageError):  # The exports will say what is wrong.
        workspaces = _workspaces(home)
        for name in workspaces.names():
            if task_of(name) == _TASK:
                with workspaces.seize(name) as dead:
                    if dead:
                        discard(storage.join(workspaces.path(name), _CONTENTS))
                        workspaces.remove(name)


def discard(folder: str) -> None:
    """Removes a folder. A worker that is still at it finds all of it or none, never a part."""
    with contextlib.suppress(storage.StorageError, OSError):
        if not storage.is_remote(folder):
            folder = str(Path(folder).rename(f"{folder}.{uuid.uuid4().hex}.gone"))
        storage.remove_tree(folder)


def _workspaces(home: str) -> Workspaces:
    if storage.is_remote(home):
        return BucketWorkspaces(backend_for(home), home)
    return LocalWorkspaces(home)

"""Hidden places for a command's own files, and how what a crash left there is cleared away."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from export_pipeline import storage
from export_pipeline.versions.workspaces import workspaces_in

_TASK = ".export-pipeline-run"
_CONTENTS = "work"


@contextlib.contextmanager
def scratch_area(home: str) -> Iterator[str]:
    """Yields a new hidden place in `home`, and removes it afterwards."""
    workspaces = workspaces_in(home)
    with workspaces.open(_TASK) as name:
        area = storage.join(workspaces.path(name), _CONTENTS)
        try:
            yield area
        finally:
            if not storage.is_remote(area):
                discard(area)


@contextlib.contextmanager
def private_folder(home: str | None = None) -> Iterator[Path]:
    """A temporary folder for users' rows. If the command is killed, the next one removes it."""
    sweep(home := home or tempfile.gettempdir())
    with scratch_area(home) as area:
        Path(area).mkdir(0o700, parents=True)
        yield Path(area)


def sweep(home: str) -> None:
    """Removes the areas of commands that have died."""
    with contextlib.suppress(storage.StorageError):  # The command will say what is wrong.
        workspaces = workspaces_in(home)
        for name in workspaces.abandoned(_TASK):
            discard(storage.join(workspaces.path(name), _CONTENTS))
            workspaces.remove(name)


def discard(folder: str) -> None:
    """Removes a folder. A worker that is still at it finds all of it or none, never a part."""
    with contextlib.suppress(storage.StorageError, OSError):
        if not storage.is_remote(folder):
            folder = str(Path(folder).rename(f"{folder}.{uuid.uuid4().hex}.gone"))
        storage.remove_tree(folder)

"""The modules and assets that a builder read, recorded so that a later run need not trace it."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from export_pipeline import storage
from export_pipeline.config.fields import FunctionName
from export_pipeline.transforms.hashing import digest

_UNKNOWN = "unknown"


class FileRead(TypedDict):
    path: str
    beside: str | None
    """The path from the builder's folder, by which it is found after the project has moved."""
    sha256: str
    generated: bool
    """The builder wrote it, so its absence is no change."""


def record(
    noted: Mapping[str, Any], builder: FunctionName, since_ns: int, origin: Callable[[Path], str]
) -> list[FileRead]:
    """Describes the files in a trace's notes. `origin` says where a fetched copy came from."""
    files = []
    for kind in ("modules", "assets"):
        for path in map(Path, noted.get(kind, ())):
            written = not path.exists() or path.stat().st_ctime_ns >= since_ns
            generated = written and (kind == "assets" or not path.exists())
            # A module that was edited during the trace may not be what ran.
            known = path.is_file() and (generated or not written)
            files.append(
                FileRead(
                    path=origin(path),
                    beside=_beside(origin(path), builder),
                    sha256=storage.checksum(path) if known else _UNKNOWN,
                    generated=generated,
                )
            )
    return files


def digest_of(files: Iterable[FileRead]) -> str:
    """Leaves out where the files lie, and the names of those that the builder made up."""
    return digest(
        sorted(
            (file["sha256"], "" if file["generated"] else Path(file["path"]).name) for file in files
        )
    )


def first_changed(files: Iterable[FileRead], builder: FunctionName) -> str | None:
    """The name of a file that is no longer as it was recorded, if there is one."""
    for file in files:
        places = {file["path"]}
        if file["beside"] and (folder := _folder_of(builder)):
            places.add(os.path.normpath(folder.resolve() / file["beside"]))
        # After a project is copied, the builder may be reading either of the two.
        found = {storage.checksum(place) for place in places if storage.exists(place)}
        if found != {file["sha256"]} and (found or not file["generated"]):
            return Path(file["path"]).name
    return None


def _beside(path: str, builder: FunctionName) -> str | None:
    folder = _folder_of(builder)
    if folder is None or storage.is_remote(path):
        return None
    # The builder may have resolved the links on the way to its own folder, or not.
    return os.path.relpath(path, folder if Path(path).is_relative_to(folder) else folder.resolve())


def _folder_of(builder: FunctionName) -> Path | None:
    if not builder.is_file:
        return Path.cwd()
    return None if storage.is_remote(builder.module) else Path(builder.module).parent

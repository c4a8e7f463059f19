"""The record of what a user's function read, by which a later run need not call it.

A doubt counts as a change. That costs one more call, after which content alone decides.
"""

import glob
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Sequence
from importlib import machinery
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from export_pipeline import storage
from export_pipeline.config.fields import FunctionName
from export_pipeline.transforms.errors import ExportError, rewritten
from export_pipeline.transforms.hashing import digest
from export_pipeline.transforms.sources.checkpoint import STATE_FILE
from export_pipeline.transforms.user_code.functions import is_users

ABSENT = "absent"
_CHECKSUM = re.compile("[0-9a-f]{64}")
_MOST_BYTES_TO_HASH_QUICKLY = 8 << 20
HOME, INHERITED = "<home>/", "<inherited>"
"""In a search path: the function's own folder, and the folders that the caller searches."""

Kind = Literal["open", "constant", "tensorflow", "link", "glob", "import", "environment"]


class Read(TypedDict):
    """A file, a look into a folder, an import or a variable. With no `kind`, code or an asset."""

    path: str
    """As the function gave it, or the name that it imported."""
    sha256: str
    """Of what was found there, or ABSENT."""
    kind: NotRequired[Kind]
    beside: NotRequired[str | None]
    """The path from the function's folder, by which it is found after the project has moved."""
    from_cwd: NotRequired[str]
    generated: NotRequired[bool]
    """The function wrote it, so its absence is no change."""
    pattern: NotRequired[str]
    """What was looked for under `path`. Empty for `path` itself."""
    search: NotRequired[list[str]]


def first_changed(
    reads: Iterable[Read], function: FunctionName, import_path: Sequence[str]
) -> str | None:
    """The name of something that is no longer as it was recorded, if there is one."""
    home = home_of(function, import_path)
    for read in reads:
        if read.get("kind") == "environment":
            if variable_state(os.environ.get(read["path"])) != read["sha256"]:
                return f"${read['path']}"
            continue
        if "search" in read:
            if home and import_state(read, home, [*import_path, *sys.path]) != read["sha256"]:
                return f"import {read['path']}"
            continue
        # After a project is copied, the function may be reading from any of these.
        places = {read["path"], read.get("from_cwd", read["path"])}
        if home and (beside := read.get("beside")):
            places.add(os.path.normpath(home.resolve() / beside))
        found = {state(place, read.get("pattern")) for place in places} - {ABSENT}
        if found != {read["sha256"]} - {ABSENT} and (found or not read.get("generated")):
            return Path(read["path"], read.get("pattern", "")).name
    return None


def refuse_rewritten(reads: Iterable[Read], state_of: Callable[[str], str]) -> None:
    """For reads just made. A file that the function wrote itself is not among them."""
    for read in reads:
        if Path(read["path"]).name == STATE_FILE:  # A newer checkpoint is left for the next run.
            continue
        if read.get("kind") in ("open", "tensorflow") and _CHECKSUM.fullmatch(read["sha256"]):
            now = state_of(read["path"])
            if _CHECKSUM.fullmatch(now) and now != read["sha256"]:
                raise rewritten(read["path"])


def digests(reads: Sequence[Read]) -> tuple[str, str | None]:
    """Of the modules and assets, and of all else if there is any. Where they lie is left out."""
    code = sorted(_content(read) for read in reads if "kind" not in read)
    others = {_content(read) for read in reads if _adds_to_content(read)} - set(code)
    return digest(code), digest(sorted(others)) if others else None


def state(path: str, pattern: str | None = None) -> str:
    """Stands for a file's content or, with a pattern, for the names that match it."""
    remote = storage.is_remote(path)
    try:
        if pattern:
            if remote:
                names = storage.glob(storage.join(path, pattern))
            else:
                names = glob.glob(pattern, root_dir=path, recursive=True, include_hidden=True)  # noqa: PTH207
            names = sorted(name for name in names if "__pycache__" not in name)
            return digest(names) if names else ABSENT
        if not (storage.exists(path) if remote else os.path.exists(path)):  # noqa: PTH110
            return ABSENT
        has_content = pattern is None and (remote or Path(path).is_file())
        return storage.checksum(path) if has_content else "present"
    except (ExportError, OSError):
        return unknown()


def quick_state(path: str, pattern: str | None = None) -> str:
    """Enough to tell that a local file is being rewritten. It is of no use to a later run."""
    if pattern is not None or not os.path.isfile(path):  # noqa: PTH113 (it takes any text)
        return ABSENT
    found = Path(path).stat()
    is_small = found.st_size <= _MOST_BYTES_TO_HASH_QUICKLY
    return state(path) if is_small else digest([found.st_size, found.st_mtime_ns])


def variable_state(value: str | None) -> str:
    return ABSENT if value is None else digest(value)


def unknown() -> str:
    """A state that equals no other."""
    return f"unknown {uuid.uuid4().hex}"


def import_state(read: Read, home: Path, inherited: Sequence[str]) -> str:
    """Stands for the file that an import finds. Its content has a record of its own."""
    search: list[str] = []
    for folder in read["search"]:
        search += inherited if folder == INHERITED else [folder.replace(HOME, f"{home.resolve()}/")]
    if (file := _find(read["path"], search)) is None:
        return ABSENT
    return digest(os.path.relpath(file.resolve(), home.resolve()) if is_users(str(file)) else "")


def home_of(function: FunctionName, import_path: Sequence[str]) -> Path | None:
    """The folder of the function's file, unless that is in a bucket."""
    if not function.is_file:
        file = module_file(function.module, import_path)
        return file.parent if file else Path.cwd()
    return None if storage.is_remote(function.module) else Path(function.module).parent


def module_file(name: str, import_path: Sequence[str]) -> Path | None:
    """Where a child would find `package.module`, worked out without importing any of it."""
    file = _find(name, [str(Path.cwd()), *import_path, *sys.path])
    return file if file and file.is_file() else None


def _find(name: str, search: Sequence[str]) -> Path | None:
    """A module's file, or a namespace package's first folder. Python's own finders keep caches."""
    first, _, rest = name.partition(".")
    loader = (machinery.SourceFileLoader, machinery.all_suffixes())
    portions: list[str] = []
    for folder in search:
        spec = machinery.FileFinder(folder, loader).find_spec(first)
        inside = list(spec.submodule_search_locations or []) if spec else []
        if spec and spec.origin:
            return _find(rest, inside) if rest else Path(spec.origin)
        portions += inside
    return _find(rest, portions) if rest else next(map(Path, portions), None)


def _content(read: Read) -> tuple[str, str]:
    if "search" in read:
        return read["sha256"], read["path"]
    unnamed = read.get("generated") or read.get("pattern")
    return read["sha256"], "" if unnamed else Path(read["path"]).name


def _adds_to_content(read: Read) -> bool:
    """An import that worked shows in the modules, and a missing file in those that are there."""
    return read.get("kind") != "link" and (read["sha256"] == ABSENT) == ("search" in read)

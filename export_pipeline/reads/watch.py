"""Notes what a user's function reads, lists and imports, through Python or through TensorFlow.

Each thing is hashed just before the function sees it, so a later edit always counts as a change.
"""

import contextlib
import functools
import glob
import importlib.machinery
import itertools
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from export_pipeline import storage
from export_pipeline.config.fields import FunctionName
from export_pipeline.reads import record
from export_pipeline.reads.record import ABSENT, HOME, INHERITED, Kind, Read
from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.user_code.functions import is_users, local_modules

_MOST_PATHS_IN_A_TENSOR = 10_000
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_HANDS_ON = re.compile(r"<frozen |/(os|_collections_abc|autograph/impl/api|reads/watch)\.py$")


class Watch:
    """Its hooks are process-wide, so it is for a child process."""

    def __init__(
        self,
        function: FunctionName,
        listed: Sequence[str] | None = None,
        state_of: Callable[..., str] = record.state,
    ) -> None:
        """The `listed` locations are hashed elsewhere. With a list, the user vouches for the
        environment too.
        """
        self._listed, self._state_of = listed or (), state_of
        self._environment = dict(os.environ) if listed is None else None
        self._variables: dict[str, Read] = {}
        self._home = record.home_of(function, ()) or Path.cwd()
        self._installed = (
            None if is_users(f"{self._home}/") else record.module_file(function.module, ())
        )
        self._cwd, self._inherited, self._since_ns = Path.cwd(), list(sys.path), time.time_ns()
        self._reads: dict[tuple[Kind, str, str | None], Read] = {}
        self._made: set[Path] = set()
        self._folders = {self._cwd}
        """Those that the function works in, or would have made."""
        self._saved: tuple[str, ...] = ()
        """How the names start of the checkpoints that it wrote."""
        self._links: set[Path] = set()
        self._thread = threading.current_thread()
        self._inside_hook = threading.local()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        finders = sys.meta_path
        with contextlib.ExitStack() as stack:
            for owner, name, note in self._hooks():
                stack.enter_context(_calling_first(owner, name, self._guarded(note)))
            finders.insert(finders.index(importlib.machinery.FrozenImporter) + 1, self)
            stack.callback(finders.remove, self)
            _audit_listeners().append(self._audited)
            stack.callback(_audit_listeners().pop)
            yield

    def reads(self, assets: Iterable[str] = ()) -> list[Read]:
        """The function's file, the local modules and the `assets`, then all else that was noted.

        Raises `Refused` if a file has been rewritten since the function read it.
        """
        modules = {*local_modules(), *map(str, filter(None, [self._installed]))}
        code = [self._code(file, False) for file in sorted(modules)]
        code += [self._code(file, True) for file in assets]
        places = [(Path(read["path"]).absolute(), read) for read in code]
        known = {place for place, _ in places}
        for (kind, path, pattern), read in self._reads.items():
            place = Path(path)
            saved = str(place / (pattern or "")).startswith(self._saved)
            if not (place in known or saved or self._made.intersection([place, *place.parents])):
                gone = kind != "import" and read["sha256"] != ABSENT and not _exists(path)
                places.append((place, read | {"generated": True} if gone else read))
        # That a file is there, or a folder above it, goes without saying.
        there = self._folders | self._made | {p for p, read in places if read.get("pattern") != ""}
        implied = {above for place in there if _exists(place) for above in (place, *place.parents)}
        found = [
            read for place, read in places if read.get("pattern") != "" or place not in implied
        ]
        record.refuse_rewritten(found, self._state_of)
        return [*found, *self._through_links(found), *self._variables.values()]

    def find_spec(self, name: str, *_: Any) -> None:
        """Python asks this of every import, whether or not it will succeed."""
        frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if self._is_theirs(next((file for file in frames if "importlib" not in file), "<none>")):
            self._guarded(self._imported)(name)

    def _hooks(self) -> list[tuple[Any, str, Callable[..., None]]]:
        """Python's audit events do not tell of these."""
        gfile, read = tf_private.file_io, functools.partial(self._note, "tensorflow")
        constant = functools.partial(self._in_tensor, "constant")
        hooks: list[tuple[Any, str, Callable[..., None]]] = [
            (os, "stat", self._looked_for),
            (os, "readlink", lambda link, *_: self._links.add(Path(os.fsdecode(link)).absolute())),
            (gfile, "BufferedInputStream", lambda path, *_: read(path)),
            (gfile, "CopyFile", lambda path, *_: read(path)),
            (gfile, "GetChildren", lambda path: self._note("glob", path, "*")),
            (gfile, "GetMatchingFiles", self._globbed),
            *((gfile, name, self._looked_for) for name in ("FileExists", "IsDirectory", "Stat")),
            *((gfile, name, self._wrote) for name in ("WritableFile", "RecursivelyCreateDir")),
            *((gfile, name, self._wrote_second) for name in ("CopyFile", "RenameFile")),
            (tf_private.constant_op, "convert_to_eager_tensor", constant),
            (tf_private.tensor_util, "make_tensor_proto", constant),
            (tf_private.pywrap_tfe, "TFE_Py_FastPathExecute", self._ran_op),
        ]
        if self._environment is not None:
            hooks.append((type(os.environ), "__getitem__", self._asked_for))
        if h5py := sys.modules.get("h5py"):
            hooks.append((h5py.File, "__init__", self._opened_hdf5))
        return hooks

    def _guarded(self, note: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: Any) -> None:
            if not vars(self._inside_hook):
                self._inside_hook.now = True
                try:
                    note(*arguments)
                finally:
                    del self._inside_hook.now

        return guarded

    def _audited(self, event: str, arguments: tuple[Any, ...]) -> None:
        match event:
            case "open" if arguments[2] & (os.O_WRONLY | os.O_CREAT):
                self._guarded(self._wrote)(arguments[0])
            case "open":
                self._guarded(self._note)("open", arguments[0])
            case "os.mkdir":
                self._guarded(self._wrote)(arguments[0])
            case "os.rename":
                self._guarded(self._wrote)(arguments[1])
            case "os.scandir" if sys._getframe(2).f_globals.get("__name__") in ("glob", "pathlib"):
                pass  # Only the pattern's matches count.
            case "os.scandir" | "os.listdir":
                self._guarded(self._note)("glob", arguments[0] or ".", "*")
            case "glob.glob/2":
                self._guarded(self._globbed)(arguments[0], arguments[2] or "")
            case "pathlib.Path.glob" | "pathlib.Path.rglob":
                pattern = f"**/{arguments[1]}" if event.endswith("rglob") else str(arguments[1])
                self._guarded(self._note)("glob", arguments[0], pattern)

    def _note(self, kind: Kind, given: Any, pattern: str | None = None) -> None:
        path = _location(given)
        if path and self._by_user() and not any(map(Path(path).is_relative_to, self._listed)):
            key = (kind, path if storage.is_remote(path) else str(Path(path).absolute()), pattern)
            if key not in self._reads and is_users(f"{key[1]}/") and not path.endswith(".pyc"):
                read = self._read(path if Path.cwd() == self._cwd else key[1])
                read |= {"kind": kind, "sha256": self._state_of(path, pattern)}
                self._reads[key] = read if pattern is None else read | {"pattern": pattern}

    def _opened_hdf5(self, _file: Any, path: Any = None, mode: str = "r", *_: Any) -> None:
        if mode in ("w", "w-", "x"):
            self._wrote(path)
        else:
            self._note("tensorflow", path)

    def _looked_for(self, path: Any, *_: Any) -> None:
        self._note("glob", path, "")

    def _asked_for(self, _environ: Any, name: Any) -> None:
        """Libraries read many variables on the function's behalf. Only its own count."""
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        asker = next((file for file in files if not _HANDS_ON.search(file)), "<none>")
        if self._environment is not None and isinstance(name, str) and self._is_theirs(asker):
            value = record.variable_state(self._environment.get(name))
            self._variables[name] = Read(path=name, sha256=value, kind="environment")

    def _globbed(self, pattern: Any, root: Any = "") -> None:
        parts = os.path.join(os.fsdecode(root), os.fsdecode(pattern)).split("/")  # noqa: PTH118
        plain = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
        folder = "/".join(plain) or ("/" if plain else ".")
        self._note("glob", folder, "/".join(parts[len(plain) :]))

    def _wrote(self, given: Any, *_: Any) -> None:
        if path := _location(given):
            (self._folders if Path(path).is_dir() else self._made).add(Path(path).absolute())

    def _wrote_second(self, _source: Any, target: Any, *_: Any) -> None:
        self._wrote(target)

    def _ran_op(self, _context: Any, op: str, _name: Any, *inputs: Any) -> None:
        self._in_tensor("tensorflow", inputs[:2])
        if op == "MatchingFiles":
            for pattern in _texts(inputs[0]):
                self._globbed(pattern)
        elif op == "ReadFile":  # It may be in a bucket, or missing.
            self._note("tensorflow", next(_texts(inputs[0]), None))
        elif op == "WriteFile":
            self._wrote(next(_texts(inputs[0]), None))
        elif op in ("SaveV2", "MergeV2Checkpoints"):
            for prefix in _texts(inputs[0 if op == "SaveV2" else 1]):
                self._saved += tuple(f"{Path(prefix).absolute()}{end}" for end in ".*")

    def _in_tensor(self, kind: Kind, value: Any = None, *_: Any) -> None:
        """Any op may read a path that it is given. A checkpoint's index stands for all of it."""
        for text in _texts(value):
            for file in filter(os.path.isfile, (text, f"{text}.index")):
                self._note(kind, file)

    def _imported(self, name: str) -> None:
        package = sys.modules.get(name.partition(".")[0])
        if package and not is_users(vars(package).get("__file__") or ""):
            return  # Nothing local can stand in for a part of a library.
        folders = (self._searched(folder) for folder in sys.path)
        read = Read(path=name, sha256="", kind="import", search=list(dict.fromkeys(folders)))
        read["sha256"] = record.import_state(read, self._home, self._inherited)
        self._reads.setdefault(("import", name, None), read)

    def _searched(self, folder: Any) -> str:
        if any(folder is inherited for inherited in self._inherited):
            return INHERITED
        if Path(folder) == self._cwd != self._home or not Path(folder).is_absolute():
            return os.path.relpath(folder or ".", self._cwd)
        return HOME + self._beside(str(folder))

    def _by_user(self) -> bool:
        """Whether the user's code is at work, and not an import of a library or our own code."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            file = frame.f_code.co_filename
            if self._is_theirs(file):
                return True
            if frame.f_code.co_name in ("_find_and_load", "_find_spec") or _lists_packages(file):
                return False
        return threading.current_thread() is not self._thread

    def _is_theirs(self, file: str) -> bool:
        in_package = bool(self._installed) and file.startswith(f"{self._home}/")
        return in_package or is_users(file) or "__autograph_generated" in file

    def _code(self, file: str, is_asset: bool) -> Read:
        path = Path(file)
        written = not path.exists() or path.stat().st_ctime_ns >= self._since_ns
        generated = written and (is_asset or not path.exists())
        # A module that was edited meanwhile may not be what ran.
        sha256 = self._state_of(file) if generated or not written else record.unknown()
        return self._read(file) | {"sha256": sha256, "generated": generated}

    def _read(self, path: str) -> Read:
        read = Read(path=path, sha256=ABSENT)
        if Path(path).is_absolute():
            read["beside"] = self._beside(path)
            if Path(path).is_relative_to(self._cwd):
                read["from_cwd"] = os.path.relpath(path, self._cwd)
        return read

    def _beside(self, path: str) -> str:
        # The function may have resolved the links on the way to its own folder, or not.
        inside = Path(path).is_relative_to(self._home)
        return os.path.relpath(path, self._home if inside else self._home.resolve())

    def _through_links(self, reads: Sequence[Read]) -> Iterator[Read]:
        """A link that the function resolved itself may be pointed elsewhere later."""
        for link, read in itertools.product(sorted(self._links), reads):
            if (path := Path(read["path"])).is_relative_to(target := link.resolve()):
                through = self._read(str(link / path.relative_to(target)))
                through |= {"kind": "link", "sha256": read["sha256"]}
                yield read | {"from_cwd": through["path"]} | through


@functools.cache
def _audit_listeners() -> list[Callable[[str, tuple[Any, ...]], None]]:
    """An audit hook cannot be removed, but one of these can."""
    listeners: list[Callable[[str, tuple[Any, ...]], None]] = []

    def tell(event: str, arguments: tuple[Any, ...]) -> None:
        for listener in listeners:
            listener(event, arguments)

    sys.addaudithook(tell)
    return listeners


def _calling_first(owner: Any, name: str, note: Callable[..., None]) -> AbstractContextManager[Any]:
    original = getattr(owner, name)

    @tf.autograph.experimental.do_not_convert
    def hooked(*arguments: Any, **named: Any) -> Any:
        if arguments:
            note(*arguments, *[named["mode"]] if "mode" in named else ())  # Keras names h5py's.
        return original(*arguments, **named)

    # The standard library looks `os.stat` up in these.
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in able:
            able.add(hooked)
    return mock.patch.object(owner, name, hooked)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, tf.__internal__.EagerTensor) and value.dtype == tf.string:
        value = value.numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        value = value.tolist() if value.size <= _MOST_PATHS_IN_A_TENSOR else None
    if isinstance(value, str | bytes):
        yield os.fsdecode(value)
    elif isinstance(value, list | tuple) and len(value) <= _MOST_PATHS_IN_A_TENSOR:
        for item in value:
            if not isinstance(item, int | float):
                yield from _texts(item)


def _location(given: Any) -> str | None:
    """None for what no later run can look at, such as a descriptor or TensorFlow's ram://."""
    if not isinstance(given, str | bytes | os.PathLike):
        return None
    path = os.fsdecode(given).removeprefix("file://")
    elsewhere = "://" in path and not path.startswith(("gs://", "s3://"))
    return None if elsewhere or "\0" in path or path.startswith(_NOT_FILES) else path


def _exists(path: str | Path) -> bool:
    return ":/" in str(path) or os.path.exists(path)  # noqa: PTH110 (it takes any text)


def _lists_packages(file: str) -> bool:
    return "importlib/metadata/" in file or "importlib_metadata/" in file

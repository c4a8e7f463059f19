"""Imports and calls users' functions, and tells of their failures in their own frames."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.text import suggestion

_NOT_USERS = re.compile("__autograph_generated|/(site|dist)-packages/")

_made_by_builders: list[object] = []
"""Kept alive, for builders that return `Model().serve` or a loaded model's signature alone."""

_files_run: set[str] = set()
"""Code that `runpy` or `importlib.util` ran, which need not be in `sys.modules`."""


def load_function(name: str, module: ModuleType | None = None) -> Callable[..., Any]:
    """Imports `file.py:function` or `package.module:function`, unless its `module` is given."""
    home, _, attributes = name.rpartition(":")
    found: Any = module or (
        _import_file(Path(home)) if home.endswith(".py") else _import_module(home)
    )
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            functions = [n for n, _ in inspect.getmembers(found, callable) if n[0] != "_"]
            hint = suggestion(attribute, functions, "Check the name after the colon.")
            raise ExportError(f"{home} has no function {attributes}. {hint}")
        found = getattr(found, attribute)
    if not callable(found):
        raise ExportError(f"{name} is a {type(found).__name__}. Name a function that returns it.")
    return found


def call_builder(name: str, args: Mapping[str, Any]) -> Any:
    """Returns what the builder `name` builds from the keyword arguments `args`."""
    return run_builder(load_function(name), name, args, _made_by_builders)


def run_builder(
    builder: Callable[..., Any], name: str, args: Mapping[str, Any], keep: list[object]
) -> Any:
    """Calls a builder. What it makes on the way stays alive for as long as `keep` does."""
    try:
        inspect.signature(builder).bind(**args)
    except TypeError as error:
        raise ExportError(f"`args` do not fit the builder {name}: {error}.") from error
    except ValueError:
        pass  # It has no signature to check against.
    # Not at the top: the launcher uses this module, and must not import TensorFlow.
    from export_pipeline.transforms.user_code.recording import recording

    with users_code(f"The builder {name}"), recording() as made:
        keep.append(made)
        return builder(**args)


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turns whatever the block raises into an ExportError that shows only the user's frames."""
    try:
        yield
    except ExportError:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
        text = "".join(traceback.format_list(frames) + traceback.format_exception_only(error))
        plain = re.sub(r"\x1b\[\d*m", "", text)  # Keras sets parts of its messages in bold.
        raise ExportError(f"{what} failed:\n{plain.rstrip()}") from error


def local_modules() -> list[str]:
    """The files of every module imported so far that is not part of an installed library."""
    modules = [
        module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)
    ]
    # Plain attribute access would wake lazy modules.
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    named = {file for file in (*files, *_files_run) if isinstance(file, str) and is_users(file)}
    # Links are not resolved: one may be pointed at another file later.
    local = {Path(file).absolute() for file in named}
    return sorted(str(file) for file in local if file.is_file())


def is_users(file: str) -> bool:
    """Whether a source file is the user's, rather than ours, a library's or generated."""
    return not (file.startswith(("<", *_library_folders())) or _NOT_USERS.search(file))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    paths = [*map(Path, folders), Path(__file__).parents[1], Path(__file__).parents[2]]
    return tuple({f"{form}/" for path in paths for form in (path, path.resolve())})


def _import_file(file: Path) -> ModuleType:
    file = file.absolute()
    if not file.is_file():
        raise ExportError(f"{file} does not exist. Check the path before the colon.")
    name = _module_name(file)
    if name in sys.modules:
        return sys.modules[name]
    # As for a script, the modules beside the file can be imported.
    root = file.parents[name.count(".")]
    _search_first(root)
    _search_first(file.parent)
    loader = _FromSource(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with users_code(f"Importing {file}"):
            loader.exec_module(module)
    except ExportError:
        del sys.modules[name]
        raise
    return module


def _module_name(file: Path) -> str:
    """The name that `import` would give the file, unless another module has it."""
    parts = [file.stem.replace(".", "_")]
    for folder in file.parents:
        if not (folder / "__init__.py").is_file() or not folder.name.isidentifier():
            break
        parts.insert(0, folder.name)
    name = ".".join(parts)
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(file):
        name += "_"
    return name


def _import_module(name: str) -> ModuleType:
    _search_first(Path.cwd())
    with users_code(f"Importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise ExportError(
                f"There is no module {name}. Install it, or name its file: file.py:function."
            ) from error


def _search_first(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    if _UsersModules not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _UsersModules)
    _note_runs()


@functools.cache
def _note_runs() -> None:
    def note(event: str, args: tuple[Any, ...]) -> None:
        if event == "exec" and isinstance(args[0], CodeType):
            _files_run.add(args[0].co_filename)

    sys.addaudithook(note)


class _FromSource(SourceFileLoader):
    """Skips cached bytecode, which Python trusts by size and time and so can be stale."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _UsersModules(PathFinder):
    """Finds modules as usual, and has the user's own compiled from their source."""

    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = super().find_spec(fullname, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader) and is_users(spec.loader.path):
            spec.loader = _FromSource(fullname, spec.loader.path)
        return spec

    @staticmethod
    def find_distributions(*_: Any, **__: Any) -> list[Any]:
        return []  # The ordinary finder lists them.

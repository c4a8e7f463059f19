"""The caller's own code, which no child may run again.

Importing a training script would train once more, and importing a module that holds a model would
give that model as it was before training.
"""

import gc
import os
import sys
import traceback
from collections.abc import Collection, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.user_code.functions import is_users

Namespaces = dict[str, dict[str, Any]]
"""The globals of modules, by the real path of their files."""

_SEARCH_DEPTH = 3
_MOST_ITEMS_SEARCHED = 1000


def running_scripts() -> Namespaces:
    """The main script, and any module whose top level is being run."""
    frames = (f for top in sys._current_frames().values() for f, _ in traceback.walk_stack(top))
    running = [frame.f_globals for frame in frames if frame.f_code.co_name == "<module>"]
    return _by_file([vars(sys.modules["__main__"]), *running])


def live_modules() -> Namespaces:
    """The running scripts, and the user's modules that hold a model or a variable."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    imported = _by_file(map(vars, modules)) if "tensorflow" in sys.modules else {}
    holders = {file: names for file, names in imported.items() if _holds_weights(names)}
    return holders | running_scripts()


def forbid_running(files: Collection[str]) -> None:
    """For a child: refuses to run these files, whether by `import`, `runpy` or `pickle`."""

    def check(event: str, args: tuple[Any, ...]) -> None:
        if event != "exec" or not isinstance(args[0], CodeType) or args[0].co_name != "<module>":
            return
        # A worker's copy of a file has the launcher's path at the end of its own.
        for file in filter(os.path.realpath(args[0].co_filename).endswith, files):
            raise Refused(
                f"The export would run {file} again in a child process, which has nothing that "
                "the calling program has trained. Pass the model or its builder itself, as in "
                "`export(model, ...)`, or move what the export needs to a file of its own."
            )

    if files:
        sys.addaudithook(check)


def _by_file(namespaces: Iterable[dict[str, Any]]) -> Namespaces:
    return {
        os.path.realpath(file): names
        for names in namespaces
        if isinstance(file := names.get("__file__"), str) and is_users(file)
    }


def _holds_weights(namespace: dict[str, Any]) -> bool:
    """Looks into containers, caches and plain objects too."""
    values = [value for name, value in namespace.items() if not name.startswith("__")]
    for _ in range(_SEARCH_DEPTH):
        if any(map(_has_weights, set(map(type, values)))):
            return True
        data = [v for v in values if not issubclass(type(v), ModuleType | FunctionType | type)]
        values = [item for one in data for item in gc.get_referents(one)[:_MOST_ITEMS_SEARCHED]]
    return False


def _has_weights(kind: type) -> bool:
    return any(
        base.__name__ in ("AutoTrackable", "Variable")
        and base.__module__.startswith(("tensorflow.", "keras."))
        for base in kind.__mro__
    )

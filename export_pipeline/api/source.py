"""Decides whether a source lives in the caller's process, and gets the model from it there."""

import contextlib
import functools
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from export_pipeline.config import paths
from export_pipeline.config.fields import FunctionName, InMemory
from export_pipeline.isolation.caller import live_modules, running_scripts
from export_pipeline.reads.record import module_file
from export_pipeline.transforms.errors import UsageError
from export_pipeline.transforms.user_code import functions


def lives_here(source: Any, args: Any) -> bool:
    """Whether a child process could not make the same model of `source`."""
    if source is None or isinstance(source, os.PathLike):
        return False
    if not isinstance(source, str):
        return True
    is_builder = bool(FunctionName.PATTERN.fullmatch(source.strip()))
    return is_builder and (_home_of(source) is not None or not _can_be_sent(args))


@contextlib.contextmanager
def in_memory(source: Any, args: Mapping[str, Any], *, restore: bool) -> Iterator[InMemory]:
    """A source that builds its model once, when asked. `restore` undoes writes to its weights."""
    from export_pipeline.transforms.live.snapshot import preserving, tracked_by  # TensorFlow

    name = _name_of(source)
    is_builder = isinstance(source, str) or _is_builder(source)
    if args and not is_builder:
        raise UsageError(f"`args` are for a builder, and {name} is a model already.")
    if is_builder and not args and (inputs := _required_arguments(source)):
        raise UsageError(
            f"{name} takes {inputs[0]!r}. If it is a builder, give that in `args`. If it is the "
            "model, wrap it: tf.function(f, input_signature=[tf.TensorSpec([None], name='x')])."
        )
    made: list[object] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(_importing_scripts_as_they_are())

        @functools.cache
        def model() -> Any:
            built = source
            if is_builder:
                builder = _builder_named(source) if isinstance(source, str) else source
                built = functions.run_builder(builder, name, args, made)
            if restore:
                stack.enter_context(preserving(tracked_by(built)))
            return built

        yield InMemory.of(name, model)


def _name_of(source: Any) -> str:
    if isinstance(source, str):
        return FunctionName(source.strip()).function
    return source.__name__ if inspect.isroutine(source) else type(source).__name__


def _is_builder(source: Any) -> bool:
    from export_pipeline.transforms.compat.tf_private import Trackable

    if isinstance(source, Trackable | Mapping):
        return False
    if callable(source):
        return True
    raise UsageError(
        f"A {type(source).__name__} object cannot be traced. Give a Keras model, a tf.Module, a "
        "tf.function or a dict of them, a function that builds one, or the path of a saved model."
    )


def _required_arguments(builder: Any) -> list[str]:
    try:
        parameters = inspect.signature(builder).parameters.values()
    except (TypeError, ValueError):
        return []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [parameter.name for parameter in named if parameter.default is parameter.empty]


def _home_of(builder: str) -> dict[str, Any] | None:
    """The globals of the builder's module, if importing it again would not give the same."""
    name = FunctionName(builder.strip())
    if name.module == "__main__":
        return vars(sys.modules["__main__"])
    return live_modules().get(_file_of(name.module))


def _file_of(module: str) -> str:
    is_file = module.endswith(".py")
    file = paths.absolute(module, Path.cwd()) if is_file else module_file(module, ())
    return os.path.realpath(file) if file else ""


def _builder_named(name: str) -> Callable[..., Any]:
    home = _home_of(name)
    return functions.load_function(name.strip(), None if home is None else _as_module(home))


def _as_module(namespace: dict[str, Any]) -> ModuleType:
    """A script that a debugger or a notebook runs may have no module of its own."""
    if getattr(known := sys.modules.get(namespace["__name__"]), "__dict__", None) is namespace:
        return cast(ModuleType, known)
    module = ModuleType(namespace["__name__"])
    vars(module).update(namespace)
    return module


def _can_be_sent(args: Any) -> bool:
    """A pickle only names a class or a function, and a child has not the caller's `__main__`."""
    try:
        return b"__main__" not in pickle.dumps(args)
    except (pickle.PickleError, AttributeError, TypeError):
        return False


@contextlib.contextmanager
def _importing_scripts_as_they_are() -> Iterator[None]:
    """A builder's `import train` would run the script again, as Python knows it by another name."""
    scripts = {
        getattr(names.get("__spec__"), "name", Path(file).stem): _as_module(names)
        for file, names in running_scripts().items()
        if names.get("__spec__") or _file_of(Path(file).stem) == file
    }
    added = {name: module for name, module in scripts.items() if name not in sys.modules}
    sys.modules.update(added)
    try:
        yield
    finally:
        for name in added:
            del sys.modules[name]

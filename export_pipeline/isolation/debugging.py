"""`--debug`, kept in the environment so that children inherit it, and errors without it."""

import os
import traceback

from export_pipeline.transforms.errors import ExportError

_VARIABLE = "EXPORT_PIPELINE_DEBUG"


def enable() -> None:
    os.environ[_VARIABLE] = "1"


def enabled() -> bool:
    return os.environ.get(_VARIABLE) == "1"


def show_traceback(error: BaseException) -> None:
    if enabled():
        traceback.print_exception(error)


def explain(error: BaseException) -> str:
    """What to tell a user about any exception, in place of a traceback."""
    match error:
        case ExportError():
            return str(error)
        case MemoryError():
            return "Ran out of memory. Use a machine with more, or make the model smaller."
        case SystemExit():
            return f"The code called sys.exit({error.code!r}). It must return instead."
        case OSError(strerror=str(cause), filename=name):
            return f"{name}: {cause}." if name else f"{cause}."
    return (
        f"Unexpected {type(error).__name__}: {str(error).strip()}\n"
        "Run again with --debug to see the traceback."
    )

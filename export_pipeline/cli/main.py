"""Runs one subcommand, and turns its errors into exit codes."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from export_pipeline.cli import terminal
from export_pipeline.cli.arguments import parse
from export_pipeline.isolation import debugging
from export_pipeline.transforms import temporary
from export_pipeline.transforms.errors import UsageError


class _Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised so that everything on the stack cleans up."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    options = parse(list(sys.argv[1:] if argv is None else argv))
    if options.debug:
        debugging.enable()
    else:
        threading.excepthook = _warn_of_thread
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        temporary.use_plain_name()
        return options.run(options)
    except _Stopped as stop:
        terminal.print_error(f"Stopped by {stop.signal.name}.")
        _leave(128 + stop.signal)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _leave(128 + signal.SIGPIPE)
    except Exception as error:
        debugging.show_traceback(error)
        message = debugging.explain(error)
        terminal.print_error(message)
        if options.json:
            terminal.print_json({"error": message})
        # For `diff`, 1 means that the models differ.
        return 2 if isinstance(error, UsageError) or options.command == "diff" else 1


def _stop(number: int, _frame: FrameType | None) -> NoReturn:
    raise _Stopped(number)


def _warn_of_thread(failure: threading.ExceptHookArgs) -> None:
    """Beam's own threads die noisily when a job service goes away."""
    terminal.print_warning(f"A thread ended on {failure.exc_type.__name__}. --debug shows where.")


def _leave(code: int) -> NoReturn:
    """Exits without waiting for a runner's threads."""
    from export_pipeline.isolation import stop_children

    stop_children()
    temporary.remove_links()
    os._exit(code)

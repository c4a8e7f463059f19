"""Reads the command line, runs one subcommand, and turns its errors into exit codes."""

import argparse
import difflib
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from absl import flags
from absl.flags import argparse_flags

import export_pipeline
from export_pipeline.children import debugging
from export_pipeline.cli import terminal
from export_pipeline.transforms.errors import UsageError

COMMANDS = (
    "run",
    "export",
    "verify",
    "inspect",
    "diff",
    "predict",
    "versions",
    "rollback",
    "prune",
)
_BEAM_COMMANDS = ("run", "predict")


class _Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised so that everything on the stack cleans up."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    options = _parse(list(sys.argv[1:] if argv is None else argv))
    if options.debug:
        debugging.enable()
    else:
        threading.excepthook = _warn_of_thread
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        return options.run(options)
    except _Stopped as stop:
        terminal.print_error(f"Stopped by {stop.signal.name}.")
        _leave(128 + stop.signal)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _leave(128 + signal.SIGPIPE)
    except Exception as error:
        if debugging.enabled():
            traceback.print_exc()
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
    from export_pipeline.children import stop_children

    stop_children()
    os._exit(code)


def _parse(arguments: list[str]) -> argparse.Namespace:
    try:
        # absl's parser does this itself only in a program that defines absl flags.
        arguments = flags.FLAGS.read_flags_from_files(arguments, force_gnu=True)
    except (flags.Error, UnicodeError) as error:
        terminal.print_error(error)
        sys.exit(2)
    chosen = arguments[0] if arguments and arguments[0] in COMMANDS else None
    beam_options: list[str] = []
    if chosen in _BEAM_COMMANDS and "--" in arguments:
        split = arguments.index("--")
        arguments, beam_options = arguments[:split], arguments[split + 1 :]
    # Importing only the chosen command keeps start-up short.
    parser, commands = _parsers([chosen] if chosen else COMMANDS)
    if not arguments:
        parser.print_help(sys.stderr)
        parser.exit(2)
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        command = commands[options.command]
        command.error(_unknown_argument(unknown[0], command, options.command))
    options.beam_options = beam_options
    return options


def _parsers(
    names: Sequence[str],
) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse_flags.ArgumentParser(
        prog="export-pipeline",
        description=export_pipeline.__doc__,
        epilog="Exit codes: 0 done, 1 an export failed or was refused, 2 bad usage or config.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {export_pipeline.__version__}"
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"export_pipeline.cli.{name}")
        command = subparsers.add_parser(
            name, help=module.HELP, description=module.HELP, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="put one JSON document on stdout")
        command.add_argument(
            "--debug", action="store_true", help="show tracebacks and TensorFlow's own messages"
        )
        command.set_defaults(run=module.run)
    return parser, subparsers.choices


def _unknown_argument(argument: str, parser: argparse.ArgumentParser, command: str) -> str:
    message = f"unknown argument {terminal.safe(argument)}"
    known = [flag for action in parser._actions for flag in action.option_strings]
    if close := difflib.get_close_matches(argument.partition("=")[0], known, n=1, cutoff=0.7):
        return f"{message}; did you mean {close[0]}?"
    if command in _BEAM_COMMANDS and argument.startswith("--"):
        return f"{message}; Beam's options go after a bare --"
    return message

"""Reads the command line, with absl's forms of flags."""

import argparse
import importlib
import itertools
import sys
from collections.abc import Sequence
from typing import NoReturn

from absl import flags
from absl.flags import argparse_flags

import export_pipeline
from export_pipeline.cli import terminal
from export_pipeline.config.switches import add_absl_forms, with_bare_flags_completed
from export_pipeline.transforms.errors import UsageError
from export_pipeline.transforms.text import closest

COMMANDS = (
    "run",
    "export",
    "verify",
    "inspect",
    "diff",
    "predict",
    "versions",
    "promote",
    "rollback",
    "prune",
)
_BEAM_COMMANDS = ("run", "predict")
_SHARED_SWITCHES = {
    "--json": "put one JSON document on stdout",
    "--debug": "show tracebacks and TensorFlow's own messages",
}


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise UsageError(message)


def parse(arguments: list[str]) -> argparse.Namespace:
    """The options of one command, with its function as `run`. On a mistake, exits with 2."""
    try:
        return _parse(arguments)
    except (UsageError, flags.Error, UnicodeError) as error:
        terminal.print_error(error)
        if "--json" in arguments:
            terminal.print_json({"error": str(error)})
        sys.exit(2)


def _parse(arguments: list[str]) -> argparse.Namespace:
    # absl's parser does this itself only in a program that defines absl flags.
    arguments = flags.FLAGS.read_flags_from_files(arguments, force_gnu=True)
    arguments = with_bare_flags_completed(arguments)
    early = list(itertools.takewhile(_SHARED_SWITCHES.__contains__, arguments))
    arguments = arguments[len(early) :]
    chosen = arguments[0] if arguments and arguments[0] in COMMANDS else None
    beam_options: list[str] = []
    if chosen in _BEAM_COMMANDS and "--" in arguments:
        split = arguments.index("--")
        arguments, beam_options = arguments[:split], arguments[split + 1 :]
    # Importing only the chosen command keeps start-up short.
    parser = _parser([chosen] if chosen else COMMANDS)
    if not arguments:
        parser.print_help(sys.stderr)
        parser.exit(2)
    options, unknown = parser.parse_known_args([arguments[0], *early, *arguments[1:]])
    if unknown:
        options.parser.error(_unknown_argument(unknown[0], options.parser, options.command))
    options.beam_options = beam_options
    return options


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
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
        _complete(command)
        command.set_defaults(run=module.run, parser=command)
    return parser


def _complete(command: argparse.ArgumentParser) -> None:
    """Adds what all commands share, and a usage of one line, which does not bury an error."""
    for flag, text in _SHARED_SWITCHES.items():
        command.add_argument(flag, action="store_true", help=text)
    needed = []
    for action in list(command._actions):
        if isinstance(action, argparse._StoreTrueAction):
            add_absl_forms(command, action.option_strings[0].removeprefix("--"), action.dest)
        elif action.required:
            needed.append("=".join([*action.option_strings, str(action.metavar or action.dest)]))
    command.usage = f"%(prog)s {' '.join(needed)} [FLAG ...]"


def _unknown_argument(argument: str, parser: argparse.ArgumentParser, command: str) -> str:
    name = argument.partition("=")[0]
    shown = [action for action in parser._actions if action.help != argparse.SUPPRESS]
    known = [flag for action in shown for flag in action.option_strings]
    if name in known:
        return f"{name} comes after the command"
    if close := closest(name, known, cutoff=0.7):
        return f"unknown argument {argument}; did you mean {close}?"
    if command in _BEAM_COMMANDS and argument.startswith("--"):
        return f"unknown argument {argument}; Beam's options go after a bare --"
    return f"unknown argument {argument}; --help lists the flags"

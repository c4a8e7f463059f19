"""absl's ways to write a flag that is on or off."""

import argparse
from typing import Any

_TRUTHS = {True: ("true", "t", "yes", "y", "on", "1"), False: ("false", "f", "no", "n", "off", "0")}


def add_absl_forms(parser: Any, name: str, dest: str) -> None:
    """Adds `--noNAME`, `--NAME=true` and the like beside `--NAME`. None takes the next word."""
    for truth, words in _TRUTHS.items():
        forms = {f"--{name}={case(word)}" for word in words for case in (str, str.title, str.upper)}
        parser.add_argument(
            *sorted(forms if truth else {*forms, f"--no{name}"}),
            dest=dest,
            action="store_const",
            const=truth,
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )

"""absl's ways to write a flag that is on or off."""

import argparse
from typing import Any

_TRUTHS = {True: ("true", "t", "yes", "y", "on", "1"), False: ("false", "f", "no", "n", "off", "0")}


def with_bare_flags_completed(words: list[str]) -> list[str]:
    """`--images` alone is a switch, which must not take the next word unless that is a map."""
    return [
        "--images=true" if word == "--images" and not after.startswith("{") else word
        for word, after in zip(words, [*words[1:], ""], strict=False)
    ]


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

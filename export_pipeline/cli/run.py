"""`run CONFIG`: every export in a config, as a Beam pipeline."""

import argparse
from functools import partial

from export_pipeline.cli import display
from export_pipeline.runners import SHARED_DISK

HELP = "Run every export in a config, as a Beam pipeline."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Options after a bare -- are Beam's, such as: -- --runner=DaskRunner"
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument(
        "--only",
        metavar="NAME",
        action="append",
        default=[],
        help="just this export, or those that match a pattern; may be repeated",
    )
    display.add_shared_flags(parser)
    parser.add_argument(
        SHARED_DISK,
        action="store_true",
        help="say that remote workers see this machine's files, at the same paths",
    )


def run(options: argparse.Namespace) -> int:
    from export_pipeline.pipeline.run import run_config  # Late, so that --help does not wait.

    beam_options = options.beam_options + [SHARED_DISK] * options.shared_disk
    return display.show(partial(run_config, options.config, options.only, beam_options), options)

"""`run CONFIG`: every export in a config, as a Beam pipeline."""

import argparse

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
    # Imported late, so that neither --help nor a mistake in the config waits for them.
    from export_pipeline.pipeline import arguments

    config = arguments.config_file(options.config, options.only)
    report = arguments.report_file(options.report)

    from export_pipeline.pipeline.run import run_config
    from export_pipeline.plan.job import RunOptions

    run_options = RunOptions(options.force, options.dry_run, bool(report))
    beam_options = options.beam_options + [SHARED_DISK] * options.shared_disk
    with display.live(len(config.exports)) as watcher:
        results = run_config(config, run_options, beam_options, watcher)
    return display.conclude(results, options, report)

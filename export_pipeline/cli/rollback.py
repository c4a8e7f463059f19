"""`rollback MODEL_DIR`: old bytes under a new number."""

import argparse

from export_pipeline.cli import terminal
from export_pipeline.versions import VersionStore

HELP = "Republish an earlier version under a new number, and hold back what came after it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a folder, gs:// or s3://")
    parser.add_argument(
        "--to",
        type=int,
        metavar="N",
        help="the version to go back to; default: the last good one before the newest",
    )


def run(options: argparse.Namespace) -> int:
    store = VersionStore(options.model_dir)
    with terminal.progress("rolling back"):
        version = store.rollback(options.to)
    warnings = store.warnings_for(version)
    for warning in warnings:
        terminal.print_warning(warning)
    if options.json:
        terminal.print_json(
            {"version": version.number, "path": version.path, "restores": version.restores}
            | ({"warnings": warnings} if warnings else {})
        )
    else:
        print(
            f"Published version {version.number}, with the bytes of version {version.restores}: "
            f"{terminal.safe(version.path)}\n"
            "The model that was rolled back will not be published again without --force."
        )
    return 0

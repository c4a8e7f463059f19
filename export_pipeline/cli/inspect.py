"""`inspect MODEL`: what is in a model."""

import argparse
import os
import re
from pathlib import Path

from export_pipeline import storage
from export_pipeline.cli import terminal
from export_pipeline.config import paths
from export_pipeline.config.fields import FunctionName
from export_pipeline.isolation import run_in_child
from export_pipeline.transforms.errors import UsageError

HELP = "Show a model's signatures, weights, tables, assets and ops, and whether Serving can run it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=model_location,
        help="a SavedModel, a folder of versions, a Keras file, a checkpoint or a tf.Transform "
        "output, on disk or in a bucket",
    )
    parser.add_argument(
        "--tensor",
        action="append",
        default=[],
        metavar="PATTERN",
        help="show only the tensors that this names, such as 'conv*/kernel'; may be repeated",
    )
    parser.add_argument(
        "--region",
        action="append",
        default=[],
        help="also give the figures of this part of each tensor: border or inside (of the leading "
        "two axes), border=WIDTH, or a slice such as '[..., -3:]'; may be repeated",
    )
    parser.add_argument(
        "--reshape",
        type=_sizes,
        metavar="7,7,-1",
        help="the shape in which to look for regions",
    )
    parser.add_argument("--all", action="store_true", help="list every tensor, however many")


def run(options: argparse.Namespace) -> int:
    from export_pipeline.cli.inspect_display import print_inspection
    from export_pipeline.transforms.regions import Region

    if options.reshape and not options.region:
        raise UsageError("--reshape serves to find regions. Add one, such as --region=border.")
    regions = {where: Region(where, options.reshape) for where in options.region}
    refuse_missing(options.model)
    with terminal.progress("inspecting"):
        document = run_in_child(
            "export_pipeline.inspection.document:inspect_model",
            options.model,
            options.tensor,
            regions,
        )
    if options.json:
        terminal.print_json(document)
    else:
        print_inspection(document, everything=options.all, only_tensors=bool(options.tensor))
    return 0


def model_location(text: str) -> str:
    """An argument that names a model which can be read without running code."""
    if FunctionName.PATTERN.fullmatch(text) and not Path(text).exists():
        raise argparse.ArgumentTypeError(
            f"{text!r} is a builder, and this command runs no code; export it first"
        )
    return os.path.expanduser(text)  # noqa: PTH111 (a Path would fold the slashes of a URL)


def refuse_missing(*locations: str) -> None:
    """Saves the wait for TensorFlow, where a path is mistyped."""
    for location in locations:
        if not (storage.is_remote(location) or paths.exists(location)):
            raise UsageError(f"{location} does not exist. Check the path.")


def _sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.split(r"\s*[,x]\s*", text.strip("[]() "))))
    except ValueError:
        raise argparse.ArgumentTypeError("write it as sizes, such as 7,7,-1") from None

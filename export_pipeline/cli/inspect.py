"""`inspect MODEL`: what is in a model."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.cli import terminal
from export_pipeline.config import paths
from export_pipeline.config.fields import FunctionName
from export_pipeline.isolation import ChildTimedOut, run_in_child
from export_pipeline.transforms.errors import ExportError, UsageError

HELP = "Show a model's signatures, weights, tables, assets and ops, and whether Serving can run it."

# A larger model is only streamed, unless the user asks.
_MOST_VALUES_LOADED = 50_000_000
_MOST_SECONDS = 60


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
    parser.add_argument(
        "--load",
        action="store_true",
        default=None,
        help="load a SavedModel as the server does, for its memory, a request that it accepts, "
        "the answer and its time (default: up to 50 million weights). Off: --noload",
    )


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
        if not options.tensor:
            document["why_not_loaded"] = _load(document, options.model, options.load)
    if options.json:
        terminal.print_json(document)
    else:
        print_inspection(document, everything=options.all, only_tensors=bool(options.tensor))
    return 0


def _load(document: dict[str, Any], location: str, asked: bool | None) -> str | None:
    """Adds what only the running model shows, or says why not. A crash costs nothing else."""
    if not (document["tags"] and document["signatures"]):
        return "Its export will show the answer, memory and latency."
    values = sum(v["count"] for v in document["variables"] if v["role"] == "weight")
    values += sum(constant["count"] for constant in document["constants"])
    if asked is False or (not asked and values > _MOST_VALUES_LOADED):
        return "--load tries the requests, and shows the answers, memory and latency."
    try:
        found = run_in_child(
            "export_pipeline.inspection.requests:try_model",
            location,
            timeout=None if asked else _MOST_SECONDS,
        )
    except ChildTimedOut:
        return f"It took over {_MOST_SECONDS} s; --load waits for as long as it takes."
    except ExportError as error:
        return str(error)
    if problem := found.get("problem"):
        document.update(servable=False, problems=document["problems"] or [problem])
        return "It does not load."
    document["memory_bytes"] = found["memory_bytes"]
    for name, tried in found["signatures"].items():
        document["signatures"][name] |= tried
    return None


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

"""`promote MODEL_DIR LABEL`: a label for a version, in models.config."""

import argparse
import time

from export_pipeline.cli import terminal
from export_pipeline.transforms.errors import UsageError
from export_pipeline.versions import VersionStore
from export_pipeline.versions.notices import closed_version
from export_pipeline.versions.promotion import LABELS_FLAG, POLL_SECONDS, promote
from export_pipeline.versions.serving_entries import STABLE, ServingEntries

HELP = "Label a version in the models.config beside its folder, and have the server load it."
_LONGEST_WAIT = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a folder, gs:// or s3://")
    parser.add_argument("label", metavar="LABEL", help="such as stable or canary")
    parser.add_argument("--to", type=int, metavar="N", help="the version; default: the newest")
    parser.add_argument(
        "--wait",
        type=float,
        default=POLL_SECONDS,
        metavar="SECONDS",
        help="how long a server gets to see the version before a label moves to it: more than its "
        "--model_config_file_poll_wait_seconds, or 0 if none is running; default: %(default)g",
    )


def run(options: argparse.Namespace) -> int:
    if not 0 <= options.wait <= _LONGEST_WAIT:
        raise UsageError(f"--wait must be from 0 to {_LONGEST_WAIT} seconds, not {options.wait}.")
    store = VersionStore(options.model_dir)
    had_labels = ServingEntries.read(store.model_dir).labels
    with terminal.progress("promoting"):
        version = promote(store, options.label, options.to, options.wait, _wait)
    entries = ServingEntries.read(store.model_dir)
    loaded = sorted(entries.loaded(store.numbers()))
    warnings = list(filter(None, [closed_version(version)]))
    if not had_labels:
        warnings.append(f"a server takes a config with labels only if it has {LABELS_FLAG}")
    if loaded[-1] != entries.labels.get(STABLE, loaded[-1]):
        warnings.append(
            f"requests that name no label go to version {loaded[-1]}, the highest that is loaded. "
            f"Have clients ask for the label {STABLE}"
        )
    for warning in warnings:
        terminal.print_warning(warning)
    if options.json:
        promoted = {"label": options.label, "version": version.number, "path": version.path}
        terminal.print_json(
            promoted | {"labels": entries.labels, "loaded": loaded, "warnings": warnings}
        )
    else:
        numbers = ", ".join(map(str, loaded))
        print(f"Version {version.number} is {options.label}. The server loads {numbers}.")
    return 0


def _wait(seconds: float) -> None:
    terminal.stderr().print(
        f"A label can move only to a version that is loaded: giving the server {seconds:.0f} s "
        "to read models.config (--wait).",
        soft_wrap=True,
    )
    time.sleep(seconds)

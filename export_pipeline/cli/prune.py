"""`prune MODEL_DIR --keep=N`: delete old versions."""

import argparse

from export_pipeline.cli import terminal
from export_pipeline.report import figures
from export_pipeline.versions import VersionStore
from export_pipeline.versions.store import no_versions

HELP = (
    "Delete all but the highest versions. The last good one stays, and those models.config needs."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a folder, gs:// or s3://")
    parser.add_argument(
        "--keep", type=int, required=True, metavar="N", help="how many versions to keep"
    )
    parser.add_argument("--dry_run", action="store_true", help="only say what would be deleted")


def run(options: argparse.Namespace) -> int:
    store = VersionStore(options.model_dir)
    with terminal.progress("pruning"):
        pruned = store.prune(options.keep, options.dry_run)
        if not store.exists():
            raise no_versions(store.model_dir)
        gone = {version.path for version in pruned}
        kept = [version.number for version in store.models() if version.path not in gone]
    numbers = [version.number for version in pruned]
    freed = sum(version.bytes for version in pruned)
    if len(set(kept)) > options.keep:
        terminal.print_warning(
            f"more than {options.keep} stay: models.config counts on them, or the highest are "
            "damaged or still being published. `versions --check` says which are damaged."
        )
    if options.json:
        terminal.print_json(
            {"pruned": numbers, "kept": kept, "bytes": freed, "dry_run": options.dry_run}
        )
        return 0
    if pruned:
        verb = "Would delete" if options.dry_run else "Deleted"
        print(f"{verb} {_named(numbers)} ({figures.size(freed)}).", end=" ")
    else:
        print("Nothing to delete.", end=" ")
    print(f"Keeping {_named(kept)}." if kept else "There are no versions.")
    return 0


def _named(numbers: list[int]) -> str:
    return f"version{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"

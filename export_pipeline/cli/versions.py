"""`versions MODEL_DIR`: what is published."""

import argparse
from typing import Any

from export_pipeline.cli import terminal
from export_pipeline.report import figures
from export_pipeline.transforms.errors import ExportError
from export_pipeline.versions import Version, VersionStore
from export_pipeline.versions.serving_entries import ServingEntries
from export_pipeline.versions.store import no_versions

HELP = "List a model's versions, with their time, precision, size, gate figures and labels."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a folder, gs:// or s3://")
    parser.add_argument(
        "--check",
        action="store_true",
        help="read every file and compare it with the manifest; exit 1 if a version is damaged",
    )


def run(options: argparse.Namespace) -> int:
    store = VersionStore(options.model_dir)
    with terminal.progress("reading versions"):
        versions = store.versions()
        if not versions and not store.exists():
            raise no_versions(store.model_dir)
        labels = _labels(store)
        rows = [_describe(store, version, labels, options.check) for version in versions]
    if options.json:
        terminal.print_json({"model_dir": store.model_dir, "versions": rows})
    elif rows:
        _print_table(rows, options.check)
    else:
        print("There are no versions.")
    return int(options.check and any(row["problems"] for row in rows))


def _labels(store: VersionStore) -> dict[str, int]:
    try:
        return ServingEntries.read(store.model_dir).labels
    except ExportError as error:
        terminal.print_warning(error)
        return {}


def _describe(
    store: VersionStore, version: Version, labels: dict[str, int], check: bool
) -> dict[str, Any]:
    manifest = version.manifest
    return {
        "version": version.number,
        "path": version.path,
        "created": version.created,
        "format": manifest.settings.get("format", "savedmodel") if manifest else None,
        "precision": manifest.precision if manifest else None,
        "bytes": version.bytes,
        "gate": manifest.gate if manifest else None,
        "restores": version.restores,
        "held": store.is_held(version),
        "labels": [label for label, number in labels.items() if number == version.number],
        "metadata": manifest.metadata if manifest else {},
        "checked": check and manifest is not None,
        "problems": store.check(version, thorough=True) if check else list(version.problems),
    }


def _print_table(rows: list[dict[str, Any]], check: bool) -> None:
    right = ("version", "size", "max error", "agreement", "accuracy")
    terminal.stdout().print(terminal.table(list(map(_cells, rows)), right))
    report = terminal.print_error if check else terminal.print_warning
    for row in rows:
        for problem in row["problems"]:
            report(f"version {row['version']}: {problem}")


def _cells(row: dict[str, Any]) -> dict[str, object]:
    gate = row["gate"] or {}
    return {
        "version": row["version"],
        "published (UTC)": str(row["created"] or "-").replace("T", " ").removesuffix("Z"),
        "precision": row["precision"] or "-",
        "size": figures.size(row["bytes"]),
        "max error": figures.formatted(gate.get("max_error"), ".2g"),
        "agreement": figures.formatted(gate.get("min_agreement"), ".2%"),
        "accuracy": figures.formatted((gate.get("accuracy") or {}).get("result"), ".2%"),
        "": terminal.text(_remarks(row), "red" if row["problems"] else "dim"),
    }


def _remarks(row: dict[str, Any]) -> str:
    mode = (row["gate"] or {}).get("mode", "outputs")
    remarks = dict.fromkeys(row["labels"], True) | {
        "damaged": row["problems"],
        "intact": row["checked"] and not row["problems"],
        "no manifest": row["gate"] is None,
        f"format: {row['format']}": row["format"] not in (None, "savedmodel"),
        f"verify: {mode}": mode != "outputs",
        f"rollback to {row['restores']}": row["restores"] is not None,
        "held": row["held"],
    }
    notes = figures.notes(row["metadata"], longest=60)
    return ", ".join([*(remark for remark, applies in remarks.items() if applies), *notes])

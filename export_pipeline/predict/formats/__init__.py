"""The formats of the output file. Each module has `write(sheet, stream)`."""

import pkgutil
from collections.abc import Callable
from pathlib import PurePosixPath

from export_pipeline.transforms.errors import UsageError

_WRITERS = {
    ".csv": "delimited:write",
    ".tsv": "delimited:write_tabs",
    ".parquet": "parquet:write",
    ".tfrecord": "records:write",
    ".tfrecords": "records:write",
}
_NEVER_JSON = (".npy", ".npz", ".xls", ".xlsx", ".avro", ".feather", ".h5", ".zip", ".parquet.gz")


def check_name(output: str) -> None:
    if output.lower().endswith(_NEVER_JSON):
        raise UsageError(
            f"{output} is in no format that `predict` writes. End its name in .jsonl, .csv, .tsv, "
            ".parquet or .tfrecord."
        )


def writer_for(output: str) -> Callable[..., None]:
    """By the suffix, `.gz` aside. One that names no format means JSON lines."""
    suffix = PurePosixPath(output.lower().removesuffix(".gz")).suffix
    return pkgutil.resolve_name(f"{__name__}.{_WRITERS.get(suffix, 'json_lines:write')}")

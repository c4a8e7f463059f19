"""Files on local disk, gs:// and s3://, behind one set of functions. Clients load on first use."""

from export_pipeline.storage.backend import Missing, StorageError, Unreachable
from export_pipeline.storage.files import (
    checksum,
    content_ids,
    exists,
    fetch,
    fetch_rows,
    fetch_source,
    read_bytes,
    remove_tree,
    rows_in_copy,
    upload,
    write_bytes,
)
from export_pipeline.storage.listing import files_at, glob, path_at, row_files_at
from export_pipeline.storage.locations import absolute, is_remote, join
from export_pipeline.storage.overwriting import refuse_overwriting

__all__ = [
    "Missing",
    "StorageError",
    "Unreachable",
    "absolute",
    "checksum",
    "content_ids",
    "exists",
    "fetch",
    "fetch_rows",
    "fetch_source",
    "files_at",
    "glob",
    "is_remote",
    "join",
    "path_at",
    "read_bytes",
    "refuse_overwriting",
    "remove_tree",
    "row_files_at",
    "rows_in_copy",
    "upload",
    "write_bytes",
]

"""Tells the formats apart: binary ones by their content, text by its suffix."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from export_pipeline.transforms.checkpoint.lfs import refuse_lfs_pointer
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.delimited import DelimitedTable
from export_pipeline.transforms.samples.files import SampleFiles
from export_pipeline.transforms.samples.images import ImageTable, are_images
from export_pipeline.transforms.samples.json_rows import JsonLinesTable, JsonTable
from export_pipeline.transforms.samples.npz import NpzTable
from export_pipeline.transforms.samples.records import RecordTable, starts_a_record
from export_pipeline.transforms.samples.shards import ShardTable
from export_pipeline.transforms.samples.table import (
    UNNAMED,
    Row,
    Table,
    find_column,
    first_bytes,
    numbered_lines,
)

_BINARY_SUFFIXES = (".npz", ".npy", ".parquet", ".tfrecord", ".tfrecords")


class LinesTable(Table):
    """Each line is a row, exactly as it stands. A blank one is too."""

    unit = "line"
    columns = (UNNAMED,)

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for number, line in numbered_lines(self.path, self.encoding):
            yield Row(number, {UNNAMED: line.rstrip("\r\n")})


def open_table(path: str | Path, wanted: Sequence[str] = (), encoding: str | None = None) -> Table:
    """Opens rows of any known format. `wanted` columns help to find a header below a title."""
    location = path if isinstance(path, SampleFiles) else SampleFiles(path)
    if are_images(location.files):
        return ImageTable(location)
    if len(location.files) > 1:
        return ShardTable(location, lambda shard: _open_file(shard, wanted, encoding))
    return _open_file(location.files[0], wanted, encoding)


def _open_file(path: Path, wanted: Sequence[str], encoding: str | None) -> Table:
    start = first_bytes(path, packed=False)
    if starts_a_record(start):
        return RecordTable(path, packed=False)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06", b"\x93NUMPY")):
        return NpzTable(path, zipped=start.startswith(b"PK"))
    if start.startswith(b"PAR1") and path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        from export_pipeline.transforms.samples.parquet import ParquetTable

        return ParquetTable(path)
    refuse_lfs_pointer(path)
    start = first_bytes(path)
    if starts_a_record(start):
        return RecordTable(path, packed=True)
    if not start:
        raise LinesTable(path).no_rows()
    return _text_table(path, wanted, encoding)


def _text_table(path: Path, wanted: Sequence[str], encoding: str | None) -> Table:
    suffix = Path(re.sub(r"\.(gz|zlib|zz)$", "", path.name.lower())).suffix.partition("-")[0]
    if suffix in (".csv", ".tsv", ".tab"):
        return DelimitedTable(path, wanted, encoding)
    if suffix in (".jsonl", ".ndjson"):
        lines = (line.strip() for _, line in numbered_lines(path, encoding))
        is_indented = next(filter(None, lines), "") in ("[", "{")
        return (JsonTable if is_indented else JsonLinesTable)(path, encoding)
    if suffix == ".json":
        return JsonTable(path, encoding)
    if suffix in (".txt", ".text", ""):
        return _table_or_lines(path, wanted, encoding)
    if suffix in _BINARY_SUFFIXES:
        raise ExportError(f"{path} is damaged, or is not a {suffix} file. Save it again.")
    raise ExportError(
        f"{path} is in no known format. Use .npz, .jsonl, .json, .csv, .tsv, .tfrecord, .parquet, "
        "or .txt for lines of text."
    )


def _table_or_lines(path: Path, wanted: Sequence[str], encoding: str | None) -> Table:
    """A spreadsheet's "Unicode text" is a .txt file of tab-separated columns."""
    if any("\t" in line for _, line in itertools.islice(numbered_lines(path, encoding), 10)):
        try:
            table = DelimitedTable(path, wanted, encoding)
        except ExportError:
            return LinesTable(path, encoding)
        named = any(find_column(name, table.columns) for name in wanted) or not wanted
        if len(table.columns) > 1 and named:
            return table
    return LinesTable(path, encoding)

"""Tells the formats apart: binary ones by their content, text by its suffix."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from export_pipeline.transforms.checkpoint.lfs import refuse_lfs_pointer
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.delimited import DelimitedTable
from export_pipeline.transforms.samples.json_rows import JsonLinesTable, JsonTable
from export_pipeline.transforms.samples.npz import NpzTable
from export_pipeline.transforms.samples.records import RecordTable, starts_a_record
from export_pipeline.transforms.samples.table import (
    UNNAMED,
    Row,
    Table,
    find_column,
    numbered_lines,
    open_bytes,
    open_characters,
)

_BINARY_SUFFIXES = (".npz", ".npy", ".parquet", ".tfrecord", ".tfrecords")


class LinesTable(Table):
    """Each line is a row, exactly as it stands. A blank one is too."""

    unit = "line"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.columns = [UNNAMED]

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        return (Row(number, {UNNAMED: line}) for number, line in numbered_lines(self.path))


def open_table(path: str | Path, wanted: Sequence[str] = ()) -> Table:
    """Opens a file of any known format. `wanted` columns help to find a header below a title."""
    path = Path(path)
    with open_bytes(path, gzipped=False) as stream:
        start = stream.read(64)
    if starts_a_record(start):
        return RecordTable(path, gzipped=False)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06", b"\x93NUMPY")):
        return NpzTable(path, zipped=start.startswith(b"PK"))
    if start.startswith(b"PAR1") and path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        from export_pipeline.transforms.samples.parquet import ParquetTable

        return ParquetTable(path)
    refuse_lfs_pointer(path)
    with open_bytes(path) as stream:
        start = stream.read(64)
    if starts_a_record(start):
        return RecordTable(path, gzipped=True)
    if not start:
        raise LinesTable(path).no_rows()
    return _text_table(path, wanted)


def _text_table(path: Path, wanted: Sequence[str]) -> Table:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix.partition("-")[0]
    if suffix in (".csv", ".tsv", ".tab"):
        return DelimitedTable(path, wanted)
    if suffix in (".jsonl", ".ndjson"):
        return JsonTable(path) if _is_indented_json(path) else JsonLinesTable(path)
    if suffix == ".json":
        return JsonTable(path)
    if suffix in (".txt", ".text", ""):
        return _table_or_lines(path, wanted)
    if suffix in _BINARY_SUFFIXES:
        raise ExportError(f"{path} is damaged, or is not a {suffix} file. Save it again.")
    raise ExportError(
        f"{path} is in no known format. Use .npz, .jsonl, .json, .csv, .tsv, .tfrecord, .parquet, "
        "or .txt for lines of text."
    )


def _is_indented_json(path: Path) -> bool:
    with open_characters(path) as text:
        return text.read(1024).lstrip().partition("\n")[0].strip() in ("[", "{")


def _table_or_lines(path: Path, wanted: Sequence[str]) -> Table:
    """A spreadsheet's "Unicode text" is a .txt file of tab-separated columns."""
    if any("\t" in line for _, line in itertools.islice(numbered_lines(path), 10)):
        try:
            table = DelimitedTable(path, wanted)
        except ExportError:
            return LinesTable(path)
        named = any(find_column(name, table.columns) for name in wanted) or not wanted
        if len(table.columns) > 1 and named:
            return table
    return LinesTable(path)

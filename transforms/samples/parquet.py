"""Parquet files, read a batch at a time."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from export_pipeline.transforms.samples.table import Row, Table, refuse_bomb

_BATCH_BYTES = 1 << 20
_DAMAGE = (pa.ArrowException, OSError, UnicodeError)


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            expanded = sum(group.total_byte_size for group in groups)
            refuse_bomb(path, expanded, path.stat().st_size)
            self._step = min(1024, 1 + _BATCH_BYTES * file.metadata.num_rows // max(expanded, 1))
            self.schema = file.schema_arrow
        names = self.schema.names
        self.columns = [name for name in names if not name.startswith("__index_level_")]

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        numbers = itertools.count(1)
        with self._open() as file:
            for batch in file.iter_batches(self._step, columns=list(columns), use_threads=False):
                yield from (Row(next(numbers), values) for values in batch.to_pylist())

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        # An open file, because Arrow takes some paths for the addresses of buckets.
        with self.explaining(*_DAMAGE), self.path.open("rb") as stream:
            yield pq.ParquetFile(
                stream, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
            )

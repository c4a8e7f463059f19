"""Several files of one format, as one table."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.files import SampleFiles
from export_pipeline.transforms.samples.table import Row, Table, first_bytes
from export_pipeline.transforms.text import listing


class ShardTable(Table):
    """Rows are numbered on from one shard to the next, and `place` leads back to the shard."""

    def __init__(self, location: SampleFiles, open_shard: Callable[[Path], Table]) -> None:
        super().__init__(location)
        self._files, self._open = location.files, open_shard
        if not (first := next(self._shards(), None)):
            raise self.no_rows()
        self._first, self.columns, self.notations = first, first.columns, first.notations
        self.encoding, self.unit = first.encoding, first.unit
        self.rows_name_columns, self.omits_missing = first.rows_name_columns, first.omits_missing
        self._starts: dict[int, Path] = {0: first.path}

    @property
    def first(self) -> Table:
        return self._first

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        last = 0
        for shard in self._shards():
            self._refuse_unlike(shard, columns)
            self._starts[start := last] = shard.path
            for row in shard.rows(columns):
                yield row._replace(line=(last := start + row.line))

    def place(self, line: int) -> str:
        starts = list(self._starts)
        start = starts[bisect.bisect_left(starts, line) - 1]
        return f"{self._starts[start]}, {self.unit} {line - start}"

    def _shards(self) -> Iterator[Table]:
        """A writer that had nothing to write still leaves its shard."""
        return map(self._open, filter(first_bytes, self._files))

    def _refuse_unlike(self, shard: Table, columns: Sequence[str]) -> None:
        first, lacking = self._first, [name for name in columns if name not in shard.columns]
        marks = (
            {getattr(table.notations.get(name), mark, None) for table in (first, shard)} - {None}
            for name in columns
            for mark in ("point", "comma")
        )
        if type(shard) is not type(first):
            problem = "is in another format"
        elif lacking and not shard.rows_name_columns:
            problem = f"lacks {listing(lacking)}"
        elif any(len(meanings) > 1 for meanings in marks):
            problem = "has another decimal mark"
        else:
            return
        raise ExportError(
            f"{shard.path} is no shard of the same rows as {first.path.name}: it {problem}. Move "
            "it away, or give a glob that leaves it out."
        )

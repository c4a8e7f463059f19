"""The keys of a model's lookup tables. Made-up words would all miss, and so test nothing."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import Place, Use
from export_pipeline.transforms.samples.generated.usage import InputUsages

_MOST_KEYS = 50_000
_MOST_STORED_KEYS = 1_000_000
_LONGEST_LINE = 4096
_LINE_NUMBER = -1


class Vocabularies:
    def __init__(self, usages: InputUsages) -> None:
        self._usages, self._model = usages, usages.model

    def keys(self, tables: list[Place], dtype: tf.DType) -> list[list[Any]]:
        """A list of keys for each table. For one that cannot be read, any list in the model."""
        known = [self._keys_of(table) for table in tables]
        lists = known if all(known) else [*known, *self._everything]
        return [fitting for keys in lists if (fitting := _as_type(keys, dtype))]

    def _keys_of(self, table: Place) -> list[Any]:
        for use in self._usages.flows.follow(*table).uses:
            body, node, position = use
            if position or not node.op.startswith(("InitializeTable", "LookupTableImport")):
                continue
            given = Place(body, body.inputs(node)[1])
            if "TextFile" in node.op:
                return self._column(use, given)
            if (keys := self._usages.constant(given)) is not None:
                return keys.reshape(-1)[:_MOST_KEYS].tolist()
        return []

    def _column(self, initializer: Use, path: Place) -> list[Any]:
        files = [
            self._files[origin] for origin in self._usages.origins(path) if origin in self._files
        ]
        lines = _lines(files[0]) if files else []
        index = ops.attr(initializer.node, "key_index").i
        if index < 0:
            return list(range(len(lines))) if index == _LINE_NUMBER else lines
        rows = (line.split(ops.attr(initializer.node, "delimiter").s) for line in lines)
        return [row[index] for row in rows if index < len(row)]

    @functools.cached_property
    def _files(self) -> dict[Place, Path]:
        """Each asset, by the tensor that is fed its path and by the variable that keeps it."""
        top, files = self._model.program.top, {}
        for asset in self._model.assets:
            fed = Ref.parse(asset.tensor_info.name)
            assigns = [node for node, _ in top.readers(fed) if node.op == "AssignVariableOp"]
            for ref in (fed, *(top.inputs(node)[0] for node in assigns)):
                files[Place(top, ref)] = self._model.folder / "assets" / asset.filename
        return files

    @functools.cached_property
    def _everything(self) -> list[list[Any]]:
        files = sorted(set(self._files.values()))
        return [*map(_lines, files), *self._stored_keys(), *self._constant_words()]

    def _stored_keys(self) -> Iterator[list[Any]]:
        """Mutable tables keep their keys in the checkpoint."""
        if checkpoint := self._model.checkpoint:
            for key, tensor in checkpoint.tensors.items():
                if key.endswith("-keys") and tensor.size <= _MOST_STORED_KEYS:
                    counts = collections.Counter(checkpoint.read(key).reshape(-1).tolist())
                    # A dense table fills its free buckets with a key that must not be asked for.
                    yield [key for key, count in counts.items() if count == 1][:_MOST_KEYS]

    def _constant_words(self) -> Iterator[list[Any]]:
        """A table that is filled from a dataset has its words among the init op's constants."""
        program, init = self._model.program, self._model.init_op
        for _, node in program.nodes(program.reach([init] if init else [])):
            tensor = ops.attr(node, "value").tensor
            if node.op == "Const" and tensor.dtype == tf.string and tensor.tensor_shape.dim:
                yield list(tensor.string_val[:_MOST_KEYS])


def _lines(file: Path) -> list[bytes]:
    with contextlib.suppress(OSError, tf.errors.OpError):
        if file.name.endswith(".tfrecord.gz"):  # tf.Transform's other format for vocabularies.
            records = tf.data.TFRecordDataset(str(file), "GZIP")
            return list(records.take(_MOST_KEYS).as_numpy_iterator())
        with file.open("rb") as stream:
            lines = iter(lambda: stream.readline(_LONGEST_LINE), b"")
            return [line.rstrip(b"\r\n") for line in itertools.islice(lines, _MOST_KEYS)]
    return []


def _as_type(keys: list[Any], dtype: tf.DType) -> list[Any]:
    if dtype == tf.string:
        return [key for key in keys if isinstance(key, bytes)]
    numbers = [int(key) for key in keys if isinstance(key, int) or key.lstrip(b"-").isdigit()]
    return [number for number in numbers if dtype.min <= number <= dtype.max]

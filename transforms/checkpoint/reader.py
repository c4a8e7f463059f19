"""Reading a checkpoint in bounded memory, with every checksum checked."""

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from pydantic import TypeAdapter
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from export_pipeline.transforms.checkpoint import payloads
from export_pipeline.transforms.checkpoint.decoder import hand_back, own_key
from export_pipeline.transforms.checkpoint.encoding import Encoding
from export_pipeline.transforms.checkpoint.index import TensorEntry, is_numeric, read_index
from export_pipeline.transforms.checkpoint.lfs import refuse_lfs_pointer
from export_pipeline.transforms.checkpoint.names import ENCODINGS_KEY, OBJECT_GRAPH_KEY
from export_pipeline.transforms.checkpoint.table import CorruptionError
from export_pipeline.transforms.errors import ExportError

ENCODINGS_FORMAT = 2
"""Format 1 lacks `int10`, `int12`, `joined`, int8 kernels and the decoder's keys."""
_ENCODINGS = TypeAdapter(dict[str, Encoding])


@dataclass(frozen=True)
class Tensor:
    """A tensor as its users know it: a weight that we stored narrow counts as float32."""

    key: str
    dtype: tf.DType
    shape: tuple[int, ...]
    stored_dtype: tf.DType
    stored_bytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_numeric(self) -> bool:
        return is_numeric(self.dtype)


class Checkpoint:
    """The checkpoint at `prefix`.

    Attributes:
        tensors: every tensor by key, bookkeeping (the object graph, int8 scales) aside.
        encodings: for a port of ours, how each narrow weight is stored.
        entries: the whole index, bookkeeping included.
    """

    def __init__(self, prefix: Path | str) -> None:
        self.prefix = Path(prefix)
        index = Path(f"{prefix}.index")
        if not index.is_file():
            raise ExportError(
                f"{index} is missing, so the weights cannot be read. Copy the model again, whole."
            )
        refuse_lfs_pointer(index)
        with _naming(index):
            self.entries = {own_key(k): entry for k, entry in read_index(self.prefix).items()}
        self._check_data_files()
        self.encodings = self._read_encodings()
        self.tensors = self._list_tensors()

    def chunks(self, key: str) -> Iterator[np.ndarray]:
        """Yields the tensor's values in row-major order, as flat arrays of a few megabytes."""
        if encoding := self.encodings.get(key):
            return encoding.decode(*map(self.stored_chunks, encoding.stored(key)))
        return self.stored_chunks(key)

    def read(self, key: str) -> np.ndarray:
        """The whole tensor."""
        tensor = self.tensors.get(key) or self.entries[key]
        empty = np.empty(0, tensor.dtype.as_numpy_dtype)
        return np.concatenate([empty, *self.chunks(key)]).reshape(tensor.shape)

    def stored_chunks(self, key: str) -> Iterator[np.ndarray]:
        """Like `chunks`, but narrow weights stay narrow."""
        entry = self.entries[key]
        with self._reading(key):
            if is_numeric(entry.dtype):
                yield from _numbers(entry)
            elif entry.dtype == tf.string:
                yield _strings(entry)
            else:
                raise ExportError(f"{key} in {self.prefix} is a {entry.dtype.name}: no values.")

    def opaque_bytes(self, key: str) -> Iterator[np.ndarray]:
        """The stored bytes of a string or variant tensor."""
        entry = self.entries[key]
        with self._reading(key):
            for piece in entry.pieces:
                yield from payloads.opaque_bytes(piece, entry.dtype)

    def check(self, key: str) -> None:
        """Reads the tensor only for the sake of its checksum."""
        numeric = is_numeric(self.entries[key].dtype)
        for _ in self.chunks(key) if numeric else self.opaque_bytes(key):
            pass

    @functools.cached_property
    def object_graph(self) -> TrackableObjectGraph | None:
        """The objects that own the tensors. TF1 checkpoints have none."""
        if OBJECT_GRAPH_KEY not in self.entries:
            return None
        with self._reading(OBJECT_GRAPH_KEY):
            try:
                graph = TrackableObjectGraph.FromString(self.read(OBJECT_GRAPH_KEY).item())
                hand_back(graph)
            except (DecodeError, TypeError, ValueError, IndexError) as error:
                raise CorruptionError("it is not an object graph") from error
            ids = range(len(graph.nodes))
            if any(child.node_id not in ids for node in graph.nodes for child in node.children):
                raise CorruptionError("it refers to objects that it does not hold")
        return graph

    def _reading(self, key: str) -> contextlib.AbstractContextManager[None]:
        files = sorted({str(piece.file) for piece in self.entries[key].pieces})
        return _naming(f"{key} in {', '.join(files)}")

    def _check_data_files(self) -> None:
        pieces = sorted(
            (piece.file, piece.offset, piece.offset + piece.size, key)
            for key, entry in self.entries.items()
            for piece in entry.pieces
            if piece.size
        )
        current, length, used = None, 0, 0
        for file, start, stop, key in pieces:
            if file != current:
                if not file.is_file():
                    raise ExportError(f"{file} is missing. Copy the model again, whole.")
                refuse_lfs_pointer(file)
                current, length, used = file, file.stat().st_size, 0
            if stop > length:
                raise ExportError(
                    f"{file} is cut short, or its index is wrong: it has {length:,} bytes, and "
                    f"{key} is said to end at byte {stop:,}. Copy the model again, whole."
                )
            with _naming(f"{self.prefix}.index"):
                if start < used:
                    raise CorruptionError(f"the offset of {key} lies inside another tensor")
            used = stop

    def _read_encodings(self) -> dict[str, Encoding]:
        if ENCODINGS_KEY not in self.entries:
            return {}
        text = next(self.stored_chunks(ENCODINGS_KEY)).item()
        with self._reading(ENCODINGS_KEY):
            try:
                record = json.loads(text)
                known = record["format_version"] <= ENCODINGS_FORMAT
                encodings = _ENCODINGS.validate_python(record["tensors"] if known else {})
                agrees = all(
                    (self.entries[name].dtype, self.entries[name].shape) == expected
                    for key, encoding in encodings.items()
                    for name, expected in encoding.stored(key).items()
                )
            except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
                raise CorruptionError("it is unreadable") from error
            if not agrees:
                raise CorruptionError("it does not describe these tensors")
        if not known:
            raise ExportError(f"{self.prefix} was written by a later export-pipeline. Upgrade.")
        return encodings

    def _list_tensors(self) -> dict[str, Tensor]:
        tensors = {
            key: Tensor(key, entry.dtype, entry.shape, entry.dtype, entry.size)
            for key, entry in self.entries.items()
            if key not in (OBJECT_GRAPH_KEY, ENCODINGS_KEY)
        }
        for key, encoding in self.encodings.items():
            size = sum(tensors.pop(name).stored_bytes for name in encoding.stored(key))
            tensors[key] = Tensor(key, tf.float32, encoding.shape, self.entries[key].dtype, size)
        return dict(sorted(tensors.items()))


def encodings_record(encodings: dict[str, Encoding]) -> bytes:
    """What a writer stores under `ENCODINGS_KEY`."""
    tensors = _ENCODINGS.dump_python(encodings, mode="json")
    record = {"format_version": ENCODINGS_FORMAT, "tensors": tensors}
    return json.dumps(record, separators=(",", ":")).encode()


@contextlib.contextmanager
def _naming(what: object) -> Iterator[None]:
    try:
        yield
    except CorruptionError as error:
        raise ExportError(f"{what} is damaged: {error}. Copy or save the model again.") from error


def _numbers(entry: TensorEntry) -> Iterator[np.ndarray]:
    step = payloads.CHUNK_BYTES // entry.dtype.size
    cursors = [(piece, payloads.NumberCursor(piece, entry.dtype)) for piece in entry.pieces]
    # Slices are joined a few rows at a time, unless each is already a run of the whole.
    if all(tuple(map(len, piece.box[1:])) == entry.shape[1:] for piece in entry.pieces):
        for piece, cursor in cursors:
            count = piece.size // entry.dtype.size
            yield from (cursor.take(min(step, count - at)) for at in range(0, count, step))
        return
    step = max(1, step // max(1, math.prod(entry.shape[1:])))
    for start in range(0, entry.shape[0], step):
        stop = min(start + step, entry.shape[0])
        rows = np.empty((stop - start, *entry.shape[1:]), entry.dtype.as_numpy_dtype)
        for piece, cursor in cursors:
            first, last = max(start, piece.box[0].start), min(stop, piece.box[0].stop)
            if first < last:
                part = rows[_slices((range(first - start, last - start), *piece.box[1:]))]
                part[...] = cursor.take(part.size).reshape(part.shape)
        yield rows.reshape(-1)


def _strings(entry: TensorEntry) -> np.ndarray:
    whole = np.empty(entry.shape, object)
    for piece in entry.pieces:
        part = whole[_slices(piece.box)] if piece.box else whole
        part[...] = payloads.read_strings(piece).reshape(part.shape)
    return whole.reshape(-1)


def _slices(box: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)

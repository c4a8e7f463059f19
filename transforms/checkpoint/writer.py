"""Writing a checkpoint from streams, two tensors at a time."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from export_pipeline.transforms.checkpoint.checksum import Checksum, as_bytes
from export_pipeline.transforms.checkpoint.index import data_file, is_numeric
from export_pipeline.transforms.checkpoint.payloads import string_payload
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.checkpoint.table import write_table
from export_pipeline.transforms.progress import Progress

THREADS = 2
_WORTH_FLUSHING = 256 * 1024


@dataclass(frozen=True)
class Output:
    key: str
    dtype: tf.DType
    shape: tuple[int, ...]
    opaque: tuple[int, int] | None = None
    """The size and checksum of a string or variant payload, which its bytes alone do not give."""

    @property
    def size(self) -> int:
        return self.opaque[0] if self.opaque else math.prod(self.shape) * self.dtype.size


@dataclass(frozen=True)
class Stream:
    """Tensors that are made together: each step of `chunks` gives the next values of each."""

    outputs: tuple[Output, ...]
    chunks: Callable[[], Iterable[tuple[np.ndarray, ...]]]


def from_chunks(
    key: str, dtype: tf.DType, shape: Sequence[int], chunks: Callable[[], Iterable[np.ndarray]]
) -> Stream:
    """A numeric tensor whose values come in row-major order, and are cast to `dtype`."""

    def cast() -> Iterator[tuple[np.ndarray]]:
        return ((chunk.astype(dtype.as_numpy_dtype, copy=False),) for chunk in chunks())

    return Stream((Output(key, dtype, tuple(shape)),), cast)


def from_array(key: str, value: np.ndarray | bytes) -> Stream:
    """A tensor that is already in memory. Strings are `bytes`, alone or in an object array."""
    array = np.array(value, dtype=object) if isinstance(value, bytes) else value
    if array.dtype != object:
        return from_chunks(key, tf.as_dtype(array.dtype), array.shape, lambda: [array])
    payload, checksum = string_payload(array.reshape(-1).tolist())
    output = Output(key, tf.string, array.shape, (len(payload), checksum))
    return Stream((output,), lambda: [(np.frombuffer(payload, np.uint8),)])


def copy_of(checkpoint: Checkpoint, key: str, new_key: str | None = None) -> Stream:
    """One entry of `checkpoint` as it is stored, its slices joined."""
    entry, new_key = checkpoint.entries[key], new_key or key
    if is_numeric(entry.dtype):
        return from_chunks(new_key, entry.dtype, entry.shape, lambda: checkpoint.stored_chunks(key))
    if len(entry.pieces) > 1:
        return from_array(new_key, checkpoint.read(key))
    output = Output(new_key, entry.dtype, entry.shape, (entry.size, entry.pieces[0].checksum))
    return Stream((output,), lambda: ((chunk,) for chunk in checkpoint.opaque_bytes(key)))


def write_checkpoint(prefix: Path, streams: Iterable[Stream], label: str = "writing") -> None:
    """Writes one data file and then the index. Each stream is read once, on any thread."""
    streams = list(streams)
    offsets, total = {}, 0
    for output in (output for stream in streams for output in stream.outputs):
        if output.key in offsets:
            raise ValueError(f"{output.key} is written twice")
        offsets[output.key], total = total, total + output.size
    header = BundleHeaderProto(num_shards=1, version={"producer": 1})
    table = {b"": header.SerializeToString()}
    progress = Progress(label, total)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    largest_first = sorted(streams, key=lambda stream: -stream.outputs[0].size)
    with data_file(prefix, 0, 1).open("wb") as file, ThreadPoolExecutor(THREADS) as pool:
        for entries in pool.map(
            lambda stream: _write(file.fileno(), stream, offsets, progress), largest_first
        ):
            table.update(entries)
    Path(f"{prefix}.index").write_bytes(write_table(table))


def _write(
    descriptor: int, stream: Stream, offsets: dict[str, int], progress: Progress
) -> dict[bytes, bytes]:
    written = {output.key: 0 for output in stream.outputs}
    checksums = {output.key: Checksum() for output in stream.outputs}
    for step in stream.chunks():
        for key, chunk in zip(checksums, step, strict=True):
            data = as_bytes(chunk)
            checksums[key].add(data)
            while data.size:
                count = os.pwrite(descriptor, data.data, offsets[key] + written[key])
                data, written[key] = data[count:], written[key] + count
            _start_flushing(descriptor, offsets[key] + written[key] - chunk.nbytes, chunk.nbytes)
            progress.advance(chunk.nbytes)
    entries = {}
    for output in stream.outputs:
        if written[output.key] != output.size:
            raise ValueError(f"{output.key} gave {written[output.key]} bytes, not {output.size}")
        entry = BundleEntryProto(
            dtype=output.dtype.as_datatype_enum,
            shape=tf.TensorShape(output.shape).as_proto(),
            offset=offsets[output.key],
            size=output.size,
            crc32c=output.opaque[1] if output.opaque else checksums[output.key].masked,
        )
        entries[output.key.encode()] = entry.SerializeToString()
    return entries


def _start_flushing(descriptor: int, offset: int, size: int) -> None:
    """Has the disk work while we compute. On Linux, this advice starts the write of dirty pages."""
    if size >= _WORTH_FLUSHING and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)

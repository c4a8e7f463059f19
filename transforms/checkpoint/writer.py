"""Writing a checkpoint from streams, two tensors at a time."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from export_pipeline.transforms.checkpoint.checksum import Checksum
from export_pipeline.transforms.checkpoint.index import data_file, is_numeric
from export_pipeline.transforms.checkpoint.payloads import string_payload
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.checkpoint.table import write_table
from export_pipeline.transforms.progress import Progress

THREADS = 2
_WORTH_FLUSHING = 256 * 1024
_HASHED_AT_ONCE = 2**20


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

    def renamed(self, keys: Mapping[str, str]) -> "Stream":
        outputs = (replace(out, key=keys.get(out.key, out.key)) for out in self.outputs)
        return Stream(tuple(outputs), self.chunks)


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


def write_checkpoint(prefix: Path, streams: Iterable[Stream], label: str = "writing") -> str:
    """Writes one data file and then the index, and returns the data file's SHA-256.

    Each stream is read once, on any thread.
    """
    streams = sorted(streams, key=lambda stream: -stream.outputs[0].size)
    header = BundleHeaderProto(num_shards=1, version={"producer": 1})
    table = {b"": header.SerializeToString()}
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with data_file(prefix, 0, 1).open("w+b") as opened, ThreadPoolExecutor(THREADS) as pool:
        file = _DataFile(opened.fileno(), [out for s in streams for out in s.outputs], label)
        try:
            writes = [pool.submit(_write_or_stop, file, stream) for stream in streams]
            digest = file.sha256()
        except BaseException:
            file.stop()
            raise
        for write in writes:
            table.update(write.result())
    Path(f"{prefix}.index").write_bytes(write_table(table))
    return digest


class _DataFile:
    """Some threads append to its tensors, while another hashes it from the front."""

    def __init__(self, descriptor: int, outputs: Sequence[Output], label: str) -> None:
        self._descriptor, self._outputs = descriptor, outputs
        self.offsets: dict[str, int] = {}
        total = 0
        for output in outputs:
            if output.key in self.offsets:
                raise ValueError(f"{output.key} is written twice")
            self.offsets[output.key], total = total, total + output.size
        self.written = dict.fromkeys(self.offsets, 0)
        self.is_stopped = False
        self._progress, self._changed = Progress(label, total), threading.Condition()
        self._writing = threading.Lock()  # The kernel has one too, but spins while it waits.

    def append(self, key: str, data: np.ndarray) -> None:
        start, done = self.offsets[key] + self.written[key], 0
        with self._writing:
            while done < data.size:
                done += os.pwrite(self._descriptor, data[done:].data, start + done)
        with self._changed:
            self.written[key] += done
            self._changed.notify()
        _start_flushing(self._descriptor, start, done)
        self._progress.advance(done)

    def stop(self) -> None:
        with self._changed:
            self.is_stopped = True
            self._changed.notify()

    def sha256(self) -> str:
        """Follows the writers, so the bytes are still in memory. Empty if it is stopped."""
        digest, buffer = hashlib.sha256(), memoryview(bytearray(_HASHED_AT_ONCE))
        for output in self._outputs:
            done = 0
            while done < output.size:
                with self._changed:
                    while self.written[output.key] == done and not self.is_stopped:
                        self._changed.wait()
                if self.is_stopped:
                    return ""
                ready = buffer[: min(self.written[output.key], output.size) - done]
                count = os.preadv(self._descriptor, [ready], self.offsets[output.key] + done)
                if not count:
                    raise OSError("the checkpoint was cut short while it was being written")
                digest.update(ready[:count])
                done += count
        return digest.hexdigest()


def _write_or_stop(file: _DataFile, stream: Stream) -> dict[bytes, bytes]:
    try:
        return {} if file.is_stopped else _write(file, stream)
    except BaseException:
        file.stop()
        raise


def _write(file: _DataFile, stream: Stream) -> dict[bytes, bytes]:
    checksums = {output.key: Checksum() for output in stream.outputs}
    for step in stream.chunks():
        for key, chunk in zip(checksums, step, strict=True):
            # bfloat16 has no buffer format, so nothing but a view of its bytes will do.
            data = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
            checksums[key].add(data)
            file.append(key, data)
    entries = {}
    for output in stream.outputs:
        if (written := file.written[output.key]) != output.size:
            raise ValueError(f"{output.key} gave {written} bytes, not {output.size}")
        entry = BundleEntryProto(
            dtype=output.dtype.as_datatype_enum,
            shape=tf.TensorShape(output.shape).as_proto(),
            offset=file.offsets[output.key],
            size=output.size,
            crc32c=output.opaque[1] if output.opaque else checksums[output.key].masked,
        )
        entries[output.key.encode()] = entry.SerializeToString()
    return entries


def _start_flushing(descriptor: int, offset: int, size: int) -> None:
    """Has the disk work while we compute. On Linux, this advice starts the write of dirty pages."""
    if size >= _WORTH_FLUSHING and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)

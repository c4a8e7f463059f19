"""The bytes of one piece of a tensor, checksummed as they are read."""

import math
import os
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.checksum import Checksum
from export_pipeline.transforms.checkpoint.index import Piece
from export_pipeline.transforms.checkpoint.table import CorruptionError, read_varint, varint

CHUNK_BYTES = 4 * 2**20
_ALIGNMENT = 64  # TensorFlow copies any other array before it runs an op on it.
_MISMATCH = "its bytes do not match their checksum"


class NumberCursor:
    """Reads a numeric piece front to back. The read that finishes it checks the checksum."""

    def __init__(self, piece: Piece, dtype: tf.DType) -> None:
        self._piece, self._dtype = piece, dtype
        self._done, self._checksum = 0, Checksum()

    def take(self, count: int) -> np.ndarray:
        data = _read(self._piece, self._done, count * self._dtype.size)
        self._checksum.add(data)
        self._done += data.size
        if self._done == self._piece.size and self._checksum.masked != self._piece.checksum:
            raise CorruptionError(_MISMATCH)
        return data.view(self._dtype.as_numpy_dtype)


def opaque_bytes(piece: Piece, dtype: tf.DType) -> Iterator[np.ndarray]:
    """Yields a string or variant piece as it is stored; raises at the end if it is damaged."""
    if dtype == tf.string:
        _, start, checksum = _string_header(piece)
        yield _read(piece, 0, start)
        for position in range(start, piece.size, CHUNK_BYTES):
            data = _read(piece, position, min(CHUNK_BYTES, piece.size - position))
            checksum.add(data)
            yield data
    else:
        data = _read(piece, 0, piece.size)
        checksum = _variant_checksum(data.tobytes())
        yield data
    if checksum.masked != piece.checksum:
        raise CorruptionError(_MISMATCH)


def read_strings(piece: Piece) -> np.ndarray:
    lengths, start, _ = _string_header(piece)
    data = b"".join(chunk.tobytes() for chunk in opaque_bytes(piece, tf.string))
    ends = (start + 4 + np.cumsum(lengths)).tolist()
    strings = [data[end - size : end] for end, size in zip(ends, lengths.tolist(), strict=True)]
    return np.array(strings, dtype=object)


def string_payload(strings: Sequence[bytes]) -> tuple[bytes, int]:
    """Returns the stored form of a string tensor, and its checksum."""
    checksum = Checksum(np.array([len(s) for s in strings], "<u4").tobytes())
    body = struct.pack("<I", checksum.masked) + b"".join(strings)
    checksum.add(body)
    return b"".join(varint(len(s)) for s in strings) + body, checksum.masked


def _read(piece: Piece, start: int, size: int) -> np.ndarray:
    room = np.empty(size + _ALIGNMENT, np.uint8)
    data = room[-room.ctypes.data % _ALIGNMENT :][:size]
    with piece.file.open("rb", buffering=0) as file:
        done = 0
        while done < size:
            got = os.preadv(file.fileno(), [data[done:].data], piece.offset + start + done)
            if not got:
                raise CorruptionError("the file ends inside it")
            done += got
    return data


def _string_header(piece: Piece) -> tuple[np.ndarray, int, Checksum]:
    """Returns the strings' lengths, where those end, and the checksum so far."""
    count = math.prod(map(len, piece.box))
    head = _read(piece, 0, min(piece.size, 5 * count))
    ends = np.flatnonzero(head < 0x80)[:count] + 1
    if len(ends) < count:
        raise CorruptionError(_MISMATCH)
    widths = np.diff(ends, prepend=0)
    lengths = np.zeros(count, np.int64)
    for place in range(5):
        wide = widths > place
        lengths[wide] |= (head[(ends - widths)[wide] + place] & 0x7F).astype(np.int64) << 7 * place
    start = int(ends[-1]) if count else 0
    if start + 4 + lengths.sum() != piece.size:
        raise CorruptionError(_MISMATCH)
    return lengths, start, Checksum(lengths.astype("<u4").tobytes())


def _variant_checksum(data: bytes) -> Checksum:
    checksum, position = Checksum(), 0
    while position < len(data):
        size, position = read_varint(data, position)
        checksum.add(struct.pack("<Q", size % 2**64) + data[position : position + size + 4])
        position += size + 4
    return checksum

"""What a checkpoint's index says about its tensors, checked against the data files."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.tensor_slice_pb2 import TensorSliceProto
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from export_pipeline.transforms.checkpoint.table import CorruptionError, read_table

MAX_INDEX_BYTES = 2**30

Box = tuple[range, ...]
"""The part of a tensor that a slice holds: a range on each axis."""


@dataclass(frozen=True)
class Piece:
    """A run of bytes in a data file: a whole tensor, or one slice of it."""

    file: Path
    offset: int
    size: int
    checksum: int
    box: Box


@dataclass(frozen=True)
class TensorEntry:
    dtype: tf.DType
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


def is_numeric(dtype: tf.DType) -> bool:
    """Whether a tensor is stored as bare values, which strings and variants are not."""
    return dtype not in (tf.string, tf.variant, tf.resource)


def data_file(prefix: Path, shard: int, shards: int) -> Path:
    return Path(f"{prefix}.data-{shard:05}-of-{shards:05}")


def read_index(prefix: Path) -> dict[str, TensorEntry]:
    index = Path(f"{prefix}.index")
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise CorruptionError(f"it is over the limit of {MAX_INDEX_BYTES:,} bytes for an index")
    table = read_table(index.read_bytes())
    try:
        header = BundleHeaderProto.FromString(table.pop(b""))
        if header.endianness != BundleHeaderProto.LITTLE:
            raise CorruptionError("it was written on a big-endian machine")
        return {
            key.decode(): _entry(prefix, header.num_shards, key, table)
            for key in table
            if not key.startswith(b"\0")  # slices are reached through their tensors
        }
    except (KeyError, DecodeError, UnicodeDecodeError, TypeError) as error:
        raise CorruptionError("an entry is missing or unreadable") from error


def _entry(prefix: Path, shards: int, key: bytes, table: dict[bytes, bytes]) -> TensorEntry:
    proto, name = BundleEntryProto.FromString(table[key]), key.decode()
    dtype, shape = tf.as_dtype(proto.dtype), tuple(dim.size for dim in proto.shape.dim)
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**60 or len(shape) > 32:
        raise CorruptionError(f"{name} has the impossible shape {list(shape)}")
    if dtype != dtype.base_dtype:
        raise CorruptionError(f"{name} has the impossible type {dtype.name}")
    parts = [
        (BundleEntryProto.FromString(table[_slice_key(key, part)]), _box(part, shape))
        for part in proto.slices
    ] or [(proto, tuple(map(range, shape)))]
    _check_tiling(name, shape, [box for _, box in parts])
    pieces = []
    for part, box in parts:
        count = math.prod(map(len, box))
        if part.size != count * dtype.size if is_numeric(dtype) else part.size < count:
            raise CorruptionError(
                f"{name} is said to hold {count:,} {dtype.name} values in {part.size:,} bytes"
            )
        file = data_file(prefix, part.shard_id, shards)
        pieces.append(Piece(file, part.offset, part.size, part.crc32c, box))
    return TensorEntry(dtype, shape, tuple(sorted(pieces, key=lambda p: [r.start for r in p.box])))


def _box(part: TensorSliceProto, shape: tuple[int, ...]) -> Box:
    if len(part.extent) != len(shape):
        raise CorruptionError("a slice has another rank than its tensor")
    return tuple(
        range(extent.start, extent.start + extent.length) if extent.HasField("length") else range(n)
        for extent, n in zip(part.extent, shape, strict=True)
    )


def _check_tiling(name: str, shape: tuple[int, ...], boxes: list[Box]) -> None:
    inside = all(
        0 <= r.start <= r.stop <= n for box in boxes for r, n in zip(box, shape, strict=True)
    )
    if (
        not inside
        or sum(math.prod(map(len, box)) for box in boxes) != math.prod(shape)
        or any(_overlap(a, b) for a, b in itertools.combinations(boxes, 2))
    ):
        raise CorruptionError(f"the slices of {name} do not add up to its shape {list(shape)}")


def _overlap(one: Box, other: Box) -> bool:
    return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(one, other, strict=True))


def _slice_key(name: bytes, part: TensorSliceProto) -> bytes:
    """The key of a slice's own entry, in TensorFlow's order-preserving encoding."""
    escapes = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}
    rank = len(part.extent)
    key = b"\0" + b"".join(escapes.get(byte, bytes([byte])) for byte in name) + b"\0\1"
    key += bytes([1, rank]) if rank else b"\0"
    for extent in part.extent:
        key += _signed(extent.start) + _signed(extent.length if extent.HasField("length") else -1)
    return key


def _signed(value: int) -> bytes:
    if value < 0:
        return b"\x7f"
    width = value.bit_length() // 7 + 1
    return (value | (2**width - 1) << 7 * width).to_bytes(width, "big")

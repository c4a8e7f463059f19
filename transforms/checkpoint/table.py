"""The LevelDB table that a checkpoint's `.index` file is."""

import struct
from collections.abc import Iterable, Iterator, Mapping

from export_pipeline.transforms.checkpoint.checksum import Checksum

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_BLOCK_BYTES = 256 * 1024
_MAX_SNAPPY_RATIO = 32
# Keys share prefixes, so a small block can spell very long ones.
_MAX_KEY_BYTES = 64 * 1024


class CorruptionError(Exception):
    """The bytes are not what the format says. The reader adds the file's name."""


def read_table(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise CorruptionError("it is cut short, or is not a checkpoint index")
    _, position = _read_handle(data, len(data) - _FOOTER_BYTES)
    index, _ = _read_handle(data, position)
    table: dict[bytes, bytes] = {}
    last_key, last_end = None, 0
    for _, handle in _read_block(data, index):
        block, _ = _read_handle(handle, 0)
        if block.start < last_end:
            raise CorruptionError("its blocks overlap")
        last_end = block.stop
        for key, value in _read_block(data, block):
            if last_key is not None and key <= last_key:
                raise CorruptionError("its keys are out of order")
            table[key], last_key = value, key
    return table


def write_table(table: Mapping[bytes, bytes]) -> bytes:
    out = bytearray()
    index = [(block[-1][0], _append_block(out, block)) for block in _cut(sorted(table.items()))]
    handles = _append_block(out, []) + _append_block(out, index)
    return bytes(out) + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Returns the number at `position`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise CorruptionError("a number in it is cut short")


def varint(value: int) -> bytes:
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def _read_handle(data: bytes, position: int) -> tuple[range, int]:
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return range(offset, offset + size), position


def _read_block(data: bytes, where: range) -> Iterator[tuple[bytes, bytes]]:
    if where.stop + _TRAILER_BYTES > len(data) or len(where) < 4:
        raise CorruptionError("a block lies outside the file")
    block = data[where.start : where.stop]
    compression, expected = struct.unpack_from("<BI", data, where.stop)
    if Checksum(block + bytes([compression])).masked != expected:
        raise CorruptionError("a block fails its checksum")
    if compression:
        block = _unsnappy(block)
    (restarts,) = struct.unpack("<I", block[-4:])
    position, end, key = 0, len(block) - 4 * (restarts + 1), b""
    if end < 0:
        raise CorruptionError("a block is shorter than it says")
    while position < end:
        shared, position = read_varint(block, position)
        fresh, position = read_varint(block, position)
        size, position = read_varint(block, position)
        if shared > len(key) or position + fresh + size > end or shared + fresh > _MAX_KEY_BYTES:
            raise CorruptionError("an entry lies outside its block")
        key = key[:shared] + block[position : position + fresh]
        position += fresh + size
        yield key, block[position - size : position]


def _unsnappy(block: bytes) -> bytes:
    """Only early checkpoints are compressed, so only they pay for the import."""
    import pyarrow

    size, _ = read_varint(block, 0)
    if not 4 <= size <= _MAX_SNAPPY_RATIO * len(block):
        raise CorruptionError("a compressed block gives an impossible size")
    try:
        return pyarrow.decompress(block, size, "snappy", asbytes=True)
    except OSError as error:
        raise CorruptionError("a compressed block is unreadable") from error


def _cut(entries: Iterable[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    block, size = [], 0
    for key, value in entries:
        block.append((key, value))
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


def _append_block(out: bytearray, entries: list[tuple[bytes, bytes]]) -> bytes:
    """Appends a block in which every key is a restart, and returns its handle."""
    block, restarts = bytearray(), []
    for key, value in entries:
        restarts.append(len(block))
        block += varint(0) + varint(len(key)) + varint(len(value)) + key + value
    restarts = restarts or [0]
    block += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
    handle = varint(len(out)) + varint(len(block))
    out += block + struct.pack("<BI", 0, Checksum(bytes(block) + b"\0").masked)
    return handle

"""TFRecord files, and the tf.Examples in them."""

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from export_pipeline.transforms.checkpoint.checksum import Checksum
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.table import (
    MAX_ROW_BYTES,
    PEEKED_ROWS,
    Row,
    Table,
    open_bytes,
)

_HEADER = struct.Struct("<QI")


def starts_a_record(start: bytes) -> bool:
    return (
        len(start) >= _HEADER.size and _HEADER.unpack_from(start)[1] == Checksum(start[:8]).masked
    )


def framed(record: bytes) -> bytes:
    """A record as a TFRecord file holds it."""
    header = _HEADER.pack(len(record), Checksum(len(record).to_bytes(8, "little")).masked)
    return header + record + Checksum(record).masked.to_bytes(4, "little")


class RecordTable(Table):
    """Records, with their features as columns where they are tf.Examples."""

    unit = "record"
    rows_name_columns = omits_missing = True

    def __init__(self, path: Path, packed: bool) -> None:
        super().__init__(path)
        self._packed = packed
        examples = map(_features, itertools.islice(self._records(), PEEKED_ROWS))
        self.columns = sorted({name for features in examples for name in features or ()})

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for number, record in enumerate(self._records(), 1):
            if (features := _features(record) if columns else {}) is None:
                yield Row(number, {}, "it is not a tf.Example")
            else:
                values = {name: _value(feature) for name, feature in features.items()}
                yield Row(number, values, record=record)

    def _records(self) -> Iterator[bytes]:
        with open_bytes(self.path, self._packed) as stream:
            for number in itertools.count(1):
                if not (header := stream.read(_HEADER.size)):
                    return
                if not starts_a_record(header):
                    raise self._damaged(number, "it does not start as a TFRecord does")
                if (size := _HEADER.unpack(header)[0]) > MAX_ROW_BYTES:
                    raise self._damaged(
                        number, f"it is over the limit of {MAX_ROW_BYTES >> 20} MiB"
                    )
                record, checksum = stream.read(size), stream.read(4)
                if len(checksum) < 4:
                    raise self._damaged(number, "the file is cut short")
                if int.from_bytes(checksum, "little") != Checksum(record).masked:
                    raise self._damaged(number, "its checksum is wrong, so the file is damaged")
                yield record

    def _damaged(self, number: int, problem: str) -> ExportError:
        return self.error(number, f"{problem}. Write the file again")


def _new_example() -> Any:
    # Here, so that the other formats can be read without TensorFlow.
    from tensorflow.core.example.example_pb2 import Example

    return Example()


def _features(record: bytes) -> Mapping[str, Any] | None:
    example = _new_example()
    try:
        example.ParseFromString(record)
    except DecodeError:
        return None
    return example.features.feature


def _value(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    values = list(getattr(feature, kind).value) if kind else []
    return values[0] if len(values) == 1 else values or None


def serialized_example(features: Mapping[str, NDArray[Any]]) -> bytes:
    example = _new_example()
    for name, values in features.items():
        feature = example.features.feature[name]
        lists = {"O": feature.bytes_list, "f": feature.float_list}
        chosen = lists.get(values.dtype.kind, feature.int64_list)
        chosen.SetInParent()
        chosen.value.extend(values.ravel().tolist())
    return example.SerializeToString(deterministic=True)

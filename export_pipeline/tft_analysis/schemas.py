"""Columns, to and from the forms in which tf.Transform describes them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_transform.tf_metadata import schema_utils
from tfx_bsl.tfxio import tensor_adapter, tensor_representation_util

from export_pipeline.tft_analysis.columns import DTYPES, Column
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.decoding import read_text

_ARROW_TYPES = {"int64": pa.int64(), "float32": pa.float32(), "string": pa.large_binary()}
_MAX_CHARACTERS = 64_000_000


def read_schema(path: Path) -> dict[str, Column]:
    """The columns of a TensorFlow Metadata schema, such as TFDV writes."""
    path = path / "schema.pbtxt" if path.is_dir() else path
    try:
        if path.suffix == ".pb":
            if path.stat().st_size > _MAX_CHARACTERS:
                raise ExportError(f"{path} is over the limit of {_MAX_CHARACTERS:,} bytes.")
            schema = schema_pb2.Schema.FromString(path.read_bytes())
        else:
            schema = text_format.Parse(read_text(path, _MAX_CHARACTERS), schema_pb2.Schema())
        specs = schema_utils.schema_as_feature_spec(schema).feature_spec
    except ExportError:
        raise
    except (text_format.ParseError, message.DecodeError, ValueError) as error:
        raise ExportError(
            f"{path} is not a TensorFlow Metadata schema ({error}). Give a schema.pbtxt, or types "
            "in the config: `schema: {zip: string}`."
        ) from error
    if not specs:
        raise ExportError(f"{path} lists no features. Add them, or leave `schema` out.")
    return {name: _column(path, name, spec) for name, spec in specs.items()}


def _column(path: Path, name: str, spec: Any) -> Column:
    if isinstance(spec, tf.io.FixedLenFeature):
        return Column(spec.dtype.name, tuple(spec.shape))
    if isinstance(spec, tf.io.VarLenFeature):
        return Column(spec.dtype.name, None)
    if isinstance(spec, tf.io.RaggedFeature) and not spec.partitions:
        return Column(spec.dtype.name, None, ragged=True)
    raise ExportError(
        f"{path}: the feature {name!r} is sparse or ragged in several dimensions, and a raw "
        "feature is a value or a list. List its parts, and join them in the function."
    )


def as_schema(columns: Mapping[str, Column]) -> Any:
    return schema_utils.schema_from_feature_spec(
        {name: _feature_spec(name, column) for name, column in columns.items()}
    )


def _feature_spec(name: str, column: Column) -> Any:
    dtype = tf.as_dtype(DTYPES[column.type])
    if column.shape is not None:
        return tf.io.FixedLenFeature(column.shape, dtype)
    if column.ragged:
        return tf.io.RaggedFeature(dtype, value_key=name, row_splits_dtype=tf.int64)
    return tf.io.VarLenFeature(dtype)


def arrow_schema(columns: Mapping[str, Column]) -> pa.Schema:
    """Every cell is a flat list, as in a tf.Example."""
    return pa.schema({name: pa.large_list(_ARROW_TYPES[c.type]) for name, c in columns.items()})


def adapter_config(columns: Mapping[str, Column]) -> Any:
    """How tf.Transform is to make tensors of Arrow batches."""
    tensors = tensor_representation_util.InferTensorRepresentationsFromMixedSchema(
        as_schema(columns)
    )
    return tensor_adapter.TensorAdapterConfig(arrow_schema(columns), tensors)


def type_specs(columns: Mapping[str, Column]) -> dict[str, tf.TypeSpec]:
    return tensor_adapter.TensorAdapter(adapter_config(columns)).OriginalTypeSpecs()

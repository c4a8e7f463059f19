"""Tests the dtypes that were guessed for a subclassed Keras 3 model, which records none."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from export_pipeline.transforms.compat.keras_types import all_layers, is_keras
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.samples.binding import columns_for_inputs
from export_pipeline.transforms.samples.feeds import open_feeder, read_batches
from export_pipeline.transforms.samples.specs import InputSpec, NamesMismatch, dtype_text
from export_pipeline.transforms.samples.table import find_column
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.tracing.keras_check import KerasCheck, Request

_FLOAT32_DIGITS_END = 2**24
_TEXT, _WHOLE = np.dtype(object), np.dtype(np.int64)


def check_on_samples(
    check: KerasCheck, file: str | Path, label: str | None, encoding: str | None
) -> bool:
    """Refuses if Keras answers them otherwise in their own types. Returns whether they fit."""
    specs = {
        name: InputSpec(np.dtype(spec.dtype.as_numpy_dtype), tuple(spec.shape))
        for name, spec in check.signature.inputs.items()
    }
    try:
        stored = _stored_types(file, specs, label, encoding)
    except NamesMismatch:
        return False

    def batches(name: str, dtype: np.dtype[Any]) -> Iterator[Arrays]:
        wanted = specs | {name: InputSpec(dtype, specs[name].shape)}
        return (batch.inputs for batch in read_batches(file, wanted, label, encoding=encoding))

    for name, dtype in stored.items():
        guess = specs[name].dtype
        if dtype == guess or dtype.kind == guess.kind == "f" or guess == _TEXT:
            continue
        try:
            first = next(batches(name, guess))
        except ExportError as error:
            if f"the input {name!r}" not in str(error):
                raise
            raise _refusal(check, name, dtype, f"The samples do not fit that: {error}") from None
        if not (own := _telling(batches(name, dtype), name)):
            continue
        served = first if dtype == _TEXT else own | {name: own[name].astype(guess)}
        if failure := check.disagreement([Request(own, served)]):
            why = f"The samples hold {dtype_text(dtype)}, which Keras answers otherwise: {failure}"
            raise _refusal(check, name, dtype, why)
    return True


def check_on_large_ids(check: KerasCheck, accepted: Arrays) -> None:
    """Refuses if the model tells whole numbers apart that are the same float32."""
    assert check.signature.keras
    lookups = (x for x in all_layers(check.signature.keras.model) if is_keras(x, "IntegerLookup"))
    keys = (key for layer in lookups for key in layer.get_vocabulary())
    lost = [*itertools.islice((key for key in keys if int(np.float32(key)) != key), 2)]
    served = check.resized(accepted)[-1]
    for name, array in served.items():
        if array.dtype != np.float32:
            continue
        odd = np.random.default_rng(0).integers(_FLOAT32_DIGITS_END, size=array.shape) | 1
        ids = [_FLOAT32_DIGITS_END + odd, *(np.full(array.shape, key) for key in lost)]
        requests = [Request(served | {name: i}, served | {name: i.astype("f4")}) for i in ids]
        if check.disagreement(requests):
            why = "As whole numbers, large ids get other answers. Give `samples`, or say which."
            raise _refusal(check, name, _WHOLE, why)


def _telling(batches: Iterator[Arrays], name: str) -> Arrays | None:
    """The batch with the largest number, which float32 is the most likely to change."""
    try:
        first = next(batches)
        if first[name].dtype == _TEXT:
            return first
        return max(itertools.chain([first], batches), key=lambda b: abs(b[name]).max(initial=0))
    except ExportError:  # The column only began with whole numbers.
        return None


def _stored_types(
    file: str | Path, specs: dict[str, InputSpec], label: str | None, encoding: str | None
) -> dict[str, np.dtype[Any]]:
    """By input, going by the first row. A CSV file's numbers may be whole."""
    table, feeder = open_feeder(file, specs, label, None, encoding)
    columns = columns_for_inputs(table, specs, label and find_column(label, table.columns))
    row, found = next(table.good_rows(feeder.columns), None), {}
    for name, bound in columns.items() if row else ():
        column = bound if isinstance(bound, str) else bound[0]
        assert row
        dtype = np.asarray(row.values.get(column, np.nan)).dtype
        notation = table.notations.get(column)
        is_text = dtype.kind in "OSU"
        found[name] = _WHOLE if notation and notation.only_numbers else _TEXT if is_text else dtype
    return found


def _refusal(check: KerasCheck, name: str, dtype: np.dtype[Any], why: str) -> Refused:
    assert check.signature.keras
    inputs, model = check.signature.inputs, check.signature.keras.model
    wanted = "float32" if dtype.kind == "f" else dtype_text(dtype)
    spec = f"tf.TensorSpec({inputs[name].shape.as_list()}, tf.{wanted}, {name!r})"
    line = f"return tf.function(lambda x: model(x, training=False), input_signature=[{spec}])"
    return Refused(
        f"The subclassed Keras model {model.name!r} does not record its inputs' types, so {name!r} "
        f"was taken as {inputs[name].dtype.name}. {why}\nGive the type"
        f"{'s, with a spec for each input' * (len(inputs) > 1)}: {line}"
    )

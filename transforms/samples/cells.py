"""One value of a row, turned into an array of the dtype and shape that is wanted."""

import datetime
import decimal
import functools
import json
import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from export_pipeline.transforms.samples.numbers import Notation, is_missing_number
from export_pipeline.transforms.samples.specs import BadValue, Shape, dtype_text
from export_pipeline.transforms.shapes import shape_text

_TRUTHS = {"true": True, "false": False, "yes": True, "no": False}
_PLAIN = Notation()
_FLOAT_DIGITS_END = 2**53
"""From here on, neighbouring whole numbers are the same float64."""
_LOST_DIGITS = "may have lost digits as a float. Save it as an integer"


def is_missing(value: Any, dtype: np.dtype[Any], notation: Notation | None) -> bool:
    if isinstance(value, str):
        if dtype.kind == "O":
            return notation is not None and not value
        return is_missing_number(value)
    return value is None or (isinstance(value, float) and dtype.kind != "f" and math.isnan(value))


def scalar(value: Any, dtype: np.dtype[Any], notation: Notation | None) -> Any:
    """One element: bytes for text, else a number. A missing one is empty or NaN."""
    if isinstance(value, np.generic):
        value = value.item()
    if is_missing(value, dtype, notation):
        if dtype.kind in "iub":
            raise BadValue(
                f"the value is missing, which {dtype} cannot express. Fill it in, or drop the row"
            )
        return b"" if dtype.kind == "O" else math.nan
    if dtype.kind == "O":
        return _text(value)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    number = value
    if isinstance(value, str):
        number = (notation or _PLAIN).number(value.strip())
        number = _TRUTHS.get(value.strip().lower()) if number is None else number
    if not isinstance(number, int | float | decimal.Decimal):
        raise BadValue(f"{_shown(value)} is not a number, and {dtype} is wanted")
    if dtype.kind in "iub":
        low, high = _range_of(dtype)
        if not low <= number <= high or number != int(number):
            raise BadValue(f"{_shown(value)} does not fit {dtype}")
        if isinstance(number, float) and abs(number) >= _FLOAT_DIGITS_END:
            raise BadValue(f"{_shown(value)} {_LOST_DIGITS}")
        return int(number)
    if isinstance(number, int) and number.bit_length() > 1000:
        raise BadValue(f"the number is too large for {dtype}")
    return float(number)


@functools.cache
def _range_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _text(value: Any) -> bytes:
    if isinstance(value, datetime.date | datetime.time):
        value = value.isoformat()
    if isinstance(value, str):
        return value.encode(errors="replace")
    if not isinstance(value, bytes):
        raise BadValue(f"{_shown(value)} is not text, and a string is wanted")
    return value


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def to_array(value: Any, dtype: np.dtype[Any], notation: Notation | None) -> NDArray[Any]:
    """`value` as `dtype`, in the shape that it has. Nothing is rounded to an integer or wrapped."""
    if isinstance(value, str) and notation and dtype.kind != "O":
        value = _spelled_list(value.strip(), notation)
    if isinstance(value, list | tuple | np.ndarray):
        try:
            given = np.asarray(value, object if dtype.kind == "O" else None)
        except ValueError as error:
            raise BadValue("its lists differ in length. Pad them to one shape") from error
        # NumPy makes floats of all the integers in a list that holds one float.
        rounded = given is not value and given.dtype.kind == "f" and dtype.kind in "iu"
        if given.dtype.kind in "biufc" and dtype.kind != "O" and not rounded:
            return cast(given, dtype)
        given = np.asarray(value, object)
        elements = [scalar(element, dtype, notation) for element in given.flat]
        return _from_scalars(elements, dtype).reshape(given.shape)
    one = scalar(value, dtype, notation)
    # Most cells come this way, and checking a cast for overflow costs more than all the rest.
    if dtype.kind in "Oiub" or (dtype.itemsize >= 4 and abs(one) < 1e38):
        return np.array(one, dtype)
    return _from_scalars([one], dtype).reshape(())


def _from_scalars(elements: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A vector of what `scalar` gave."""
    if dtype.kind in "Oiub":
        return np.array(elements, dtype)
    return cast(np.array(elements, np.float64), dtype)


def cast(given: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if given.dtype == dtype:
        return given
    if given.dtype.kind == "c" and dtype.kind != "c":
        raise BadValue(f"complex numbers do not fit {dtype}")
    with np.errstate(all="ignore"):
        result = given.astype(dtype)
        lost = result != given if dtype.kind in "iub" else np.isfinite(given) & ~np.isfinite(result)
    if lost.any():
        raise BadValue(f"{given[lost].flat[0]} does not fit {dtype_text(dtype)}")
    if given.dtype.kind == "f" and dtype.kind in "iu":
        large = given[np.abs(given) >= np.float64(_FLOAT_DIGITS_END)]
        if large.size:
            raise BadValue(f"{large[0]} {_LOST_DIGITS}")
    return result


def _spelled_list(text: str, notation: Notation) -> Any:
    """A cell such as `[1, 2]`, `[1. 2.]` or `1 2` as a list; any other cell as it is."""
    if text.startswith("[") and text.endswith("]"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return re.split(r"[\s,;]+", text[1:-1].strip())
    if " " not in text:
        return text
    words = text.split(" ")
    # `101 102` is two ids unless the file writes its numbers in the continental way.
    if notation.comma != "decimals" or notation.number(text) is None:
        numbers = [word.rstrip(",") for word in words if word]
        return numbers if all(notation.number(word) is not None for word in numbers) else text
    return text


def fits(shape: tuple[int, ...], wanted: Shape | None) -> bool:
    if wanted is None:
        return True
    return len(shape) == len(wanted) and all(
        size in (None, given) for given, size in zip(shape, wanted, strict=True)
    )


def reshaped(array: NDArray[Any], wanted: Shape | None) -> NDArray[Any]:
    """Folds a flat list into `wanted`, or adds and drops axes of size 1. Never reorders."""
    if wanted is None or fits(array.shape, wanted):
        return array
    sizes = iter(real := [size for size in array.shape if size != 1])
    if fits(tuple(real), tuple(size for size in wanted if size != 1)):
        return array.reshape([1 if size == 1 else next(sizes) for size in wanted])
    known = math.prod(size for size in wanted if size is not None)
    if array.ndim <= 1 and known and wanted.count(None) <= 1:
        folds = array.size % known == 0 if None in wanted else array.size == known
        if folds:
            return array.reshape([array.size // known if n is None else n for n in wanted])
    raise BadValue(f"a row has shape {shape_text(array.shape)}, not {shape_text(wanted)}")

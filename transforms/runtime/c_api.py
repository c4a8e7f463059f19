"""The few functions of TensorFlow's C API that load and run a SavedModel.

`TF_LoadSessionFromSavedModel` calls `tensorflow::LoadSavedModel`, as TensorFlow Serving does.
The wheel ships it, but gives it no Python binding.
"""

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from export_pipeline.transforms.errors import ExportError

_STRING_CELL = 24  # sizeof(TF_TString)


class Output(ctypes.Structure):
    """`TF_Output`: one output of one operation."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


class Buffer(ctypes.Structure):
    """`TF_Buffer`."""

    _fields_ = (("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p))


class StatusError(Exception):
    """A C function reported failure."""

    def __init__(self, message: str, code: int = tf.errors.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


# Result, then arguments: pointer, text, int, long, size; `-` is void.
_CODES = {"p": c_void_p, "t": c_char_p, "i": c_int, "l": c_int64, "s": c_size_t, "-": None}
_PROTOTYPES = {
    "AllocateTensor": "p ipis",
    "CloseSession": "- pp",
    "DeleteBuffer": "- p",
    "DeleteGraph": "- p",
    "DeleteSession": "- pp",
    "DeleteSessionOptions": "- p",
    "DeleteStatus": "- p",
    "DeleteTensor": "- p",
    "Dim": "l pi",
    "GetCode": "i p",
    "GraphOperationByName": "p pt",
    "LoadSessionFromSavedModel": "p pptpippp",
    "Message": "t p",
    "NewBuffer": "p ",
    "NewBufferFromString": "p ts",
    "NewGraph": "p ",
    "NewSessionOptions": "p ",
    "NewStatus": "p ",
    "NumDims": "i p",
    "SessionRun": "- ppppippipipp",
    "SetConfig": "- ptsp",
    "StringCopy": "- pts",
    "StringDealloc": "- p",
    "StringGetDataPointer": "p p",
    "StringGetSize": "s p",
    "StringInit": "- p",
    "TensorData": "p p",
    "TensorMaybeMove": "p p",
    "TensorType": "i p",
}
_XLA_SWITCHES = {
    "DisableXlaCompilation": "_ZN10tensorflow21DisableXlaCompilationEv",
    "EnableXlaCompilation": "_ZN10tensorflow20EnableXlaCompilationEv",
}


@functools.cache
def library() -> Any:
    """The C functions, named without their `TF_`."""
    name = "libtensorflow_cc.2.dylib" if sys.platform == "darwin" else "libtensorflow_cc.so.2"
    path = Path(tf.__file__).with_name(name)
    try:
        # Look-ups also search its dependencies, among them libtensorflow_framework.
        shared = ctypes.CDLL(str(path))
    except OSError as error:
        raise ExportError(
            f"This TensorFlow has no C++ loader to check exports with ({error}). "
            "Install the `tensorflow` wheel for Linux or macOS, or set `verify: none`."
        ) from error
    functions = {}
    for short_name, prototype in _PROTOTYPES.items():
        function = functions[short_name] = shared[f"TF_{short_name}"]
        function.restype = _CODES[prototype[0]]
        function.argtypes = [_CODES[code] for code in prototype[2:]]  # type: ignore[misc]
    functions |= {short_name: shared[symbol] for short_name, symbol in _XLA_SWITCHES.items()}
    return SimpleNamespace(**functions)


@contextlib.contextmanager
def xla_disabled() -> Iterator[None]:
    """The stock server's own switch. It holds for the whole process."""
    library().DisableXlaCompilation()
    try:
        yield
    finally:
        library().EnableXlaCompilation()


@contextlib.contextmanager
def status() -> Iterator[int]:
    """A `TF_Status` to pass to one call; raises `StatusError` afterwards if that failed."""
    api = library()
    handle = api.NewStatus()
    try:
        yield handle
        if code := api.GetCode(handle):
            raise StatusError(api.Message(handle).decode(errors="replace"), code)
    finally:
        api.DeleteStatus(handle)


@contextlib.contextmanager
def tensor_of(array: NDArray[Any]) -> Iterator[int]:
    """A `TF_Tensor` with a copy of `array`, whose strings must be `bytes` objects."""
    api = library()
    is_text = array.dtype == object
    size = array.size * _STRING_CELL if is_text else array.nbytes
    dims = (c_int64 * array.ndim)(*array.shape)
    tensor = api.AllocateTensor(tf.as_dtype(array.dtype).as_datatype_enum, dims, array.ndim, size)
    start = api.TensorData(tensor) or 0
    cells = range(start, start + size, _STRING_CELL) if is_text else range(0)
    for cell in cells:
        api.StringInit(cell)
    try:
        if is_text:
            for cell, text in zip(cells, array.flat, strict=True):
                api.StringCopy(cell, text, len(text))
        elif size:
            packed = np.ascontiguousarray(array)
            ctypes.memmove(start, packed.ctypes.data, size)
        yield tensor
    finally:
        # Deleting the tensor frees the cells but not the long strings that they point to. Those
        # must stay if the model has kept the tensor, in a variable say.
        if is_text and api.TensorMaybeMove(tensor):
            for cell in cells:
                api.StringDealloc(cell)
        api.DeleteTensor(tensor)


def array_of(tensor: int) -> NDArray[Any]:
    """A copy of a `TF_Tensor`."""
    api = library()
    dtype = tf.as_dtype(api.TensorType(tensor)).base_dtype
    shape = [api.Dim(tensor, axis) for axis in range(api.NumDims(tensor))]
    start = api.TensorData(tensor)
    if dtype in (tf.variant, tf.resource):
        raise StatusError(f"a {dtype.name} tensor cannot be sent to a client")
    array = np.empty(shape, dtype.as_numpy_dtype)
    if dtype == tf.string:
        for position in range(math.prod(shape)):
            cell = start + position * _STRING_CELL
            text = ctypes.string_at(api.StringGetDataPointer(cell), api.StringGetSize(cell))
            array.flat[position] = text
    elif array.size:
        ctypes.memmove(array.ctypes.data, start, array.nbytes)
    return array

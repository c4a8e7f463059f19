"""Requests to TensorFlow Serving's REST API as commands that are safe to paste, and its answers."""

import base64
import contextlib
import json
import shlex
import urllib.parse
from typing import Any

from numpy.typing import NDArray

from export_pipeline.transforms.savedmodel.endpoints import Arrays

_MOST_VALUES_WRITTEN_OUT = 64
_ROOM_FOR_AN_OUTPUT = 480


def curl_command(model: str, signature: str, inputs: Arrays) -> str:
    """Asks a server on this machine. Python writes out a large input that repeats one value."""
    repeated = sum(array.size for array in inputs.values() if 0 in array.strides)
    in_python = repeated > _MOST_VALUES_WRITTEN_OUT
    fields = (f"{_text(name)}: {_input(array, in_python)}" for name, array in inputs.items())
    body = f'{{"signature_name": {_text(signature)}, "inputs": {{{", ".join(fields)}}}}}'
    name = urllib.parse.quote(model, safe="", errors="surrogateescape")
    url = shlex.quote(f"http://localhost:8501/v1/models/{name}:predict")
    if not in_python:
        return f"curl {url} -d {shlex.quote(body)}"
    script = f"import json; print(json.dumps({body}))"
    return f"python3 -c {shlex.quote(script)} | curl {url} -d @-"


def answer_text(outputs: Arrays) -> str:
    """The body that the server sends back, with `…` for the rest of a long output."""
    texts = {name: _output(outputs[name], name.endswith("_bytes")) for name in sorted(outputs)}
    fields = ", ".join(f"{_text(name)}: {text}" for name, text in texts.items())
    return f'{{"outputs": {next(iter(texts.values())) if len(texts) == 1 else f"{{{fields}}}"}}}'


def _input(array: NDArray[Any], in_python: bool) -> str:
    if not array.ndim:
        if array.dtype == object:
            return _bytes(array.item())
        return str(array) if in_python and array.dtype == bool else _number(array)
    if in_python and len(array) > 1 and not array.strides[0]:
        return f"[{_input(array[0, ...], in_python)}]*{len(array)}"
    return f"[{', '.join(_input(array[n, ...], in_python) for n in range(len(array)))}]"


def _output(array: NDArray[Any], is_binary: bool, room: int = _ROOM_FOR_AN_OUTPUT) -> str:
    if not array.ndim:
        if array.dtype != object:
            return _number(array)
        value = array.item()
        words = json.dumps(value.decode(errors="replace"), ensure_ascii=False)
        text = _base64(value) if is_binary else words
        return text if len(text) <= _ROOM_FOR_AN_OUTPUT else f"{text[:_ROOM_FOR_AN_OUTPUT]}…"
    parts = []
    for n in range(len(array)):
        if room <= 0:
            parts.append("…")
            break
        parts.append(_output(array[n, ...], is_binary, room))
        room -= len(parts[-1]) + 2
    return f"[{', '.join(parts)}]"


def _number(scalar: NDArray[Any]) -> str:
    # Through `str`, a float32 has no more digits than it needs.
    return json.dumps(float(str(scalar[()])) if scalar.dtype.kind == "f" else scalar.item())


def _bytes(value: bytes) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if (text := value.decode()).isprintable():
            return _text(text)
    return _base64(value)


def _base64(value: bytes) -> str:
    return json.dumps({"b64": base64.b64encode(value).decode()})


def _text(text: str) -> str:
    """A literal for both JSON and Python, with nothing in it that ends a shell's quotes."""
    return json.dumps(text).replace("\\\\", "\\u005c").replace("'", "\\u0027")

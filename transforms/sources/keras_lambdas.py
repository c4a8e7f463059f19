"""The bytecode of Lambda layers: whether this Python can run it, and the names that it needs."""

import base64
import builtins
import dis
import importlib
import marshal
import math
import opcode
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.sources.keras_config import Config, objects_in, settings_of
from export_pipeline.transforms.tracing.paths import global_names

_HEADER = struct.Struct("<B20xBI")
"""A marshalled code object since Python 3.11: its type, five numbers, and its instructions' type
and length. A type's top bit is a flag."""


def usual_globals(library: Any) -> dict[str, Any]:
    """A file holds a function's code but not its imports, so it is given the customary ones."""
    is_keras_3 = library.__name__ == "keras"
    backend = importlib.import_module("keras._tf_keras.keras" if is_keras_3 else "tf_keras").backend
    modules = {"tf": tf, "tensorflow": tf, "np": np, "numpy": np, "math": math}
    modules |= {"keras": library, library.__name__: library, "K": backend, "backend": backend}
    return modules | {"layers": library.layers} | ({"ops": library.ops} if is_keras_3 else {})


def from_another_python(config: Config) -> list[str]:
    """The layers whose bytecode this Python would misread or crash on. None of it is loaded."""
    return list(dict.fromkeys(name for name, code in _bytecodes(config) if not _is_ours(code)))


def missing_globals(config: Config, library: Any) -> list[str]:
    """The names that a trusted file's functions took from their author's script."""
    known = usual_globals(library).keys() | vars(builtins).keys()
    used = (name for _, code in _bytecodes(config) for name in global_names(marshal.loads(code)))
    return sorted(set(used) - known)


def _bytecodes(config: Config) -> Iterator[tuple[str, bytes]]:
    for item in objects_in(config):
        settings = settings_of(item)
        for key, value in settings.items():
            if isinstance(value, dict) and value.get("class_name") == "__lambda__":
                value = settings_of(value).get("value") or [settings_of(value).get("code")]
            elif settings.get(f"{key}_type") != "lambda":
                continue
            parts = value.get("items") or settings_of(value) if isinstance(value, dict) else value
            yield str(settings.get("name", item["class_name"])), _decoded(parts)


def _decoded(parts: Any) -> bytes:
    """The code comes first, then its defaults and its closure."""
    try:
        return base64.b64decode((parts["value"] if isinstance(parts, dict) else parts)[0])
    except (LookupError, TypeError, ValueError):
        return b""


def _is_ours(code: bytes) -> bool:
    """Bytecode names no version, but each Python numbers and pads its instructions differently."""
    if len(code) < _HEADER.size:
        return False
    kind, inner_kind, length = _HEADER.unpack_from(code)
    if bytes([kind & 0x7F, inner_kind & 0x7F]) != b"cs":
        return False
    operations = code[_HEADER.size : _HEADER.size + length : 2]
    named = [operation for operation in operations if operation]
    padded = b"".join(bytes([operation]) + bytes(_cache_slots(operation)) for operation in named)
    is_known = set(named) <= set(dis.opmap.values()) and dis.opmap["RESUME"] in named
    return is_known and operations == padded


def _cache_slots(operation: int) -> int:
    slots = vars(opcode)["_inline_cache_entries"]  # By name since Python 3.13.
    return slots.get(dis.opname[operation], 0) if isinstance(slots, dict) else slots[operation]

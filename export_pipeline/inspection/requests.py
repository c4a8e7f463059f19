"""A request to TensorFlow Serving's REST API, as a command that is safe to paste."""

import base64
import json
import math
import re
import shlex
import urllib.parse
from collections.abc import Mapping

import numpy as np

from export_pipeline.inspection.contents import Contents
from export_pipeline.transforms.samples.generated.examples import example_features
from export_pipeline.transforms.samples.records import serialized_example
from export_pipeline.transforms.savedmodel.interface import TensorInfo

_MOST_VALUES_WRITTEN_OUT = 64
_MOST_VALUES_IN_A_FEATURE = 4096
_REST_TYPES = re.compile(r"float(32|64)|u?int\d+|bool|string")


def why_no_request(tensors: Mapping[str, TensorInfo]) -> str | None:
    """Why REST cannot carry these inputs or outputs, if it cannot."""
    for name, info in tensors.items():
        if info["dtype"] and not _REST_TYPES.fullmatch(info["dtype"]):
            return f"Serving's REST API cannot carry {name!r}, which is {info['dtype']}."
    return None


def curl_command(contents: Contents, signature: str) -> str:
    """Asks a server on this machine for one row of zeros. A large body is piped in from Python."""
    inputs = contents.signatures[signature]["inputs"]
    shapes = {name: _one_row(info) for name, info in inputs.items()}
    written_out = sum(map(math.prod, shapes.values())) <= _MOST_VALUES_WRITTEN_OUT
    example, fields = _example(contents, signature), []
    for name, info in inputs.items():
        value = example or _zero(info, as_json=written_out)
        for size in reversed(shapes[name]):
            repeated = size != 1 and not written_out
            value = f"[{value}]*{size}" if repeated else f"[{', '.join([value] * size)}]"
        fields.append(f"{_text(name)}: {value}")
    body = f'{{"signature_name": {_text(signature)}, "inputs": {{{", ".join(fields)}}}}}'
    url = shlex.quote(f"http://localhost:8501/v1/models/{_model_name(contents)}:predict")
    if written_out:
        return f"curl {url} -d {shlex.quote(body)}"
    script = f"import json; print(json.dumps({body}))"
    return f"python3 -c {shlex.quote(script)} | curl {url} -d @-"


def _one_row(info: TensorInfo) -> list[int]:
    return [1] if info["shape"] is None else [1 if size is None else size for size in info["shape"]]


def _zero(info: TensorInfo, as_json: bool) -> str:
    if info["dtype"] == "bool":
        return "false" if as_json else "False"
    return '"text"' if info["dtype"] == "string" else "0" if "int" in str(info["dtype"]) else "0.0"


def _example(contents: Contents, signature: str) -> str | None:
    """A serialized `tf.Example` with every feature, if that is what the signature parses."""
    features = contents.saved_model and example_features(contents.saved_model, signature)
    if not features:
        return None
    values = {}
    for name, feature in features.items():
        count = min(math.prod(feature.shape or ()), _MOST_VALUES_IN_A_FEATURE)
        values[name] = np.full(count, b"text" if feature.dtype == object else 0, feature.dtype)
    return json.dumps({"b64": base64.b64encode(serialized_example(values)).decode()})


def _text(name: str) -> str:
    """A literal for both JSON and Python, with nothing in it that ends a shell's quotes."""
    return json.dumps(name).replace("\\\\", "\\u005c").replace("'", "\\u0027")


def _model_name(contents: Contents) -> str:
    """The name that a server would know: that of the folder above the version."""
    path = contents.source.path.absolute()
    name = path.stem if path.is_file() else path.parent.name if path.name.isdigit() else path.name
    return urllib.parse.quote(name, safe="", errors="surrogateescape")

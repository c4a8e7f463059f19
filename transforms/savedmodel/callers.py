"""Which ways of calling a server a signature rules out."""

import re

from export_pipeline.transforms.savedmodel.interface import Signature, TensorInfo

_REST_TYPES = re.compile(r"float(32|64)|int\d+|uint(8|32|64)|bool|string")


def why_no_rest(signature: Signature) -> str | None:
    """Why REST cannot call it, and what can. The server finds only dense tensors by their names."""
    if not signature["inputs"]:
        return "Serving's REST API cannot call a signature without inputs. Use gRPC."
    for side, tensors in (("input", signature["inputs"]), ("output", signature["outputs"])):
        for name, info in tensors.items():
            dtype = info["dtype"]
            if not dtype or _REST_TYPES.fullmatch(dtype):
                continue
            if not _is_composite(info):
                way = "Use gRPC, or cast it in the model."
            elif side == "output" and not all(map(_is_composite, tensors.values())):
                way = "gRPC can, with an `output_filter` that leaves it out."
            else:
                way = f"Neither can gRPC: make dense {side}s of its parts."
            return f"Serving's REST API cannot carry the {side} {name!r}, which is {dtype}. {way}"
    return None


def why_no_batching(signature: Signature) -> str | None:
    """Why a server with batching on rejects every request, as far as the shapes show."""
    if not signature["inputs"]:
        return "it has no inputs"
    shapes = [info["shape"] for info in signature["inputs"].values()]
    is_open = all(shape and shape[0] is None for shape in shapes)
    for name, info in [*signature["inputs"].items(), *signature["outputs"].items()]:
        shape = info["shape"]
        if shape == [] or (shape and is_open and shape[0] is not None):
            return f"the first dimension of {name!r} is not the batch"
    return None


def _is_composite(info: TensorInfo) -> bool:
    return str(info["dtype"]).startswith(("sparse", "composite"))

"""The document that `inspect` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from export_pipeline.inspection.contents import Contents, Stored
from export_pipeline.inspection.opening import opened
from export_pipeline.inspection.requests import guessed_request
from export_pipeline.inspection.serving import serving_problems
from export_pipeline.inspection.sizes import sizes_by_precision
from export_pipeline.inspection.tables import tables
from export_pipeline.stages.work import manifest_in
from export_pipeline.transforms.checkpoint.patterns import names_any
from export_pipeline.transforms.checkpoint.statistics import stream_statistics
from export_pipeline.transforms.errors import UsageError
from export_pipeline.transforms.passes.builds import server_builds
from export_pipeline.transforms.progress import Progress
from export_pipeline.transforms.regions import Region

_LEAST_CONSTANT_BYTES = 4096
_NO_FIGURES = {name: None for name in stream_statistics([], [0]) if name != "count"}


def inspect_model(
    location: str, patterns: Sequence[str] = (), regions: Mapping[str, Region] | None = None
) -> dict[str, Any]:
    """Describes a model. With `patterns`, only the tensors that they name are read and listed."""
    with opened(location) as contents:
        chosen = _chosen(contents, patterns)
        fitting = _fitting_regions(chosen, regions or {})
        progress = Progress("reading weights", sum(tensor.stored_bytes for tensor in chosen))
        problems, model = serving_problems(contents), contents.saved_model
        sizes, sizes_from = ({}, None) if patterns else sizes_by_precision(contents)
        folder = contents.source.path
        manifest = manifest_in(folder) or manifest_in(folder.parent)
        return {
            "path": contents.location,
            "kind": contents.source.kind,
            "format": contents.format,
            "written_by": contents.written_by,
            "metadata": manifest.metadata if manifest else {},
            "tags": model.tags if model else [],
            "bytes": contents.source.size,
            "servable": not problems,
            "problems": problems,
            "server_builds": server_builds(model) if model else None,
            "memory_bytes": None,
            "signatures": {name: _signature(contents, name) for name in contents.signatures},
            "variables": [_variable(tensor, fitting[tensor.key], progress) for tensor in chosen],
            "constants": [] if patterns else _constants(contents),
            "dead_bytes": sum(t.stored_bytes for t in contents.tensors if t.role != "weight"),
            "tables": tables(model) if model else [],
            "assets": [
                {"name": name, "bytes": file.stat().st_size if file.is_file() else None}
                for name, file in contents.assets.items()
            ],
            "ops": dict(sorted(contents.ops.items(), key=lambda item: (-item[1], item[0]))),
            "devices": dict(contents.devices.most_common()),
            "sizes": sizes,
            "sizes_from": sizes_from,
        }


def _chosen(contents: Contents, patterns: Sequence[str]) -> list[Stored]:
    keys = set()
    for pattern in patterns:
        named = [t for t in contents.tensors if names_any(pattern, (t.name, t.path, t.key))]
        if not named:
            raise UsageError(
                f"No tensor of {contents.location} matches {pattern!r}. Without --tensor, inspect "
                "lists them all."
            )
        # A slot's name holds that of its weight.
        keys |= {t.key for t in named if t.role != "optimizer"} or {t.key for t in named}
    return [tensor for tensor in contents.tensors if tensor.key in keys or not patterns]


def _fitting_regions(
    tensors: Sequence[Stored], regions: Mapping[str, Region]
) -> dict[str, dict[str, Region]]:
    """By key, the regions that each tensor has. One that no tensor has is a mistake."""
    fitting: dict[str, dict[str, Region]] = {tensor.key: {} for tensor in tensors}
    numeric = sorted((t for t in tensors if t.is_numeric), key=lambda tensor: -tensor.count)
    for name, region in regions.items():
        misfits = []
        for tensor in numeric:
            try:
                region.within(tensor.shape)
                fitting[tensor.key][name] = region
            except UsageError as error:
                misfits.append(f" In {tensor.name}, {error}.")
        if len(misfits) == len(numeric):
            raise UsageError(f"No tensor has the region {name}.{''.join(misfits[:1])}")
    return fitting


def _variable(tensor: Stored, regions: Mapping[str, Region], progress: Progress) -> dict[str, Any]:
    figures = _NO_FIGURES
    if tensor.is_numeric:
        figures = stream_statistics(tensor.counted_chunks(progress), tensor.shape, regions)
    names = {"name": tensor.name, "path": tensor.path, "key": tensor.key, "role": tensor.role}
    return names | tensor.to_json() | figures


def _constants(contents: Contents) -> list[dict[str, Any]]:
    """A frozen graph holds its weights as constants."""
    if not (model := contents.saved_model):
        return []
    found = []
    for _, node in model.program.nodes(model.serving_reach()):
        proto = node.attr["value"].tensor if node.op == "Const" else None
        if proto and proto.ByteSize() >= _LEAST_CONSTANT_BYTES:
            dtype = tf.as_dtype(proto.dtype)
            if dtype.is_floating:
                values = tf.make_ndarray(proto)
                known = {"name": node.name, "shape": list(values.shape), "bytes": values.nbytes}
                known |= {"dtype": dtype.name, "stored_dtype": dtype.name}
                found.append(known | stream_statistics([values.reshape(-1)], values.shape))
    return found


def _signature(contents: Contents, name: str) -> dict[str, Any]:
    untried = {"answer": None, "varies": None, "latency": None}
    return {**contents.signatures[name], **guessed_request(contents, name), **untried}

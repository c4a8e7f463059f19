"""Opens Keras files with h5py alone, so that those with custom layers can be read too."""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from export_pipeline.inspection.contents import Contents, Role, Stored
from export_pipeline.transforms.checkpoint.statistics import is_numeric
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.interface import Signature, TensorInfo
from export_pipeline.transforms.sources.keras_archive import WEIGHTS, WeightsOnly, read_archive
from export_pipeline.transforms.sources.keras_config import settings_of
from export_pipeline.transforms.sources.keras_layout import unpack
from export_pipeline.transforms.sources.keras_model import KerasSource
from export_pipeline.transforms.weights.names import in_natural_order

_CHUNK_VALUES = 1 << 20
# A `.keras` file numbers the weights of a layer, in the order in which its class makes them.
_WEIGHT_NAMES = {
    r"separable_conv\dd": ("depthwise_kernel", "pointwise_kernel", "bias"),
    r"(\w*_)?dense|(depthwise_)?conv\dd(_transpose)?": ("kernel", "bias"),
    r"(\w*_)?cell": ("kernel", "recurrent_kernel", "bias"),
    r"embedding": ("embeddings",),
    r"batch_normalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    r"(layer|group)_normalization": ("gamma", "beta"),
    r"normalization": ("mean", "variance", "count"),
}


def open_keras(source: KerasSource, scratch: Path, stack: contextlib.ExitStack) -> Contents:
    """The weights can be read for as long as `stack` is open."""
    contents = Contents(source, "Keras weights")
    weights, is_hdf5 = source.weights or source.path, True
    with contextlib.suppress(WeightsOnly):
        archive = read_archive(source.path, source.weights)
        is_hdf5 = archive.is_hdf5
        contents.format = "Keras HDF5 file" if is_hdf5 and not source.weights else source.title
        contents.written_by = f"Keras {archive.keras_version}"
        contents.keras_config = archive.config
        contents.signatures = _signatures(archive.config)
        contents.ops = collections.Counter(layer["class_name"] for layer in layers(archive.config))
    if not is_hdf5:
        # HDF5 seeks all the time, and each seek in a zip entry reads it from the start.
        unpack(weights, scratch / "unpacked")
        assets, weights = scratch / "unpacked/assets", scratch / "unpacked" / WEIGHTS
        contents.assets = {
            f.relative_to(assets).as_posix(): f for f in assets.rglob("*") if f.is_file()
        }
    file = stack.enter_context(h5py.File(weights, "r"))
    datasets: list[Any] = []
    file.visititems(
        lambda _, item: datasets.append(item) if isinstance(item, h5py.Dataset) else None
    )
    tensors = [_stored(source.path, data) for data in datasets if data.shape is not None]
    order = {layer_name(layer): n for n, layer in enumerate(layers(contents.keras_config))}
    tensors.sort(key=lambda tensor: in_natural_order(tensor.path))
    contents.tensors = sorted(tensors, key=lambda t: order.get(t.name.split("/")[0], len(order)))
    return contents


def layers(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The layers of a model's config in their order, those of nested models included."""
    settings = config.get("config")
    for layer in (settings.get("layers") if isinstance(settings, dict) else settings) or ():
        if isinstance(layer, dict) and isinstance(layer.get("config"), dict | list):
            yield {"class_name": "?", **layer}
            yield from layers(layer)


def layer_name(layer: dict[str, Any]) -> str:
    return str(settings_of(layer).get("name", layer.get("name")))


def _stored(file: Path, dataset: Any) -> Stored:
    key = dataset.name.lstrip("/")
    is_bfloat16 = dataset.dtype == np.dtype("V2") and dataset.attrs.get("dtype") == "bfloat16"
    dtype = np.dtype(ml_dtypes.bfloat16) if is_bfloat16 else dataset.dtype.newbyteorder("=")
    dtype_name = "string" if dtype.kind in "OSU" else dtype.name
    numbered = dataset.parent.name.endswith("/vars")
    path = key if numbered else _path_in_hdf5(key)
    return Stored(
        name=_name_in_archive(dataset) if numbered else path,
        path=path,
        key=key,
        shape=dataset.shape,
        dtype=dtype_name,
        stored_dtype=dtype_name,
        stored_bytes=dataset.nbytes,
        role=_role(key.partition("/")[0]),
        is_numeric=is_numeric(dtype),
        chunks=functools.partial(_chunks, file, dataset, dtype),
    )


def _role(top_group: str) -> Role:
    if re.fullmatch(r"optimizer_weights|(\w*_)?optimizer", top_group):
        return "optimizer"
    return "unused" if top_group in ("metrics", "_metrics") else "weight"


def _path_in_hdf5(key: str) -> str:
    """`dense/kernel` for `model_weights/dense/dense/kernel:0`: the group repeats the layer."""
    if key.startswith("optimizer_weights/"):
        return f"optimizer/{key.partition('/')[2].removesuffix(':0')}"
    layer, *name = key.removeprefix("model_weights/").removesuffix(":0").split("/")
    # TF1 numbers a scope that it has seen before: `dense/dense_1/kernel`.
    repeats = [
        n for n, step in enumerate(name[:-1]) if re.fullmatch(rf"{re.escape(layer)}(_\d+)?", step)
    ]
    return "/".join([layer, *(name[repeats[0] + 1 :] if repeats else name)])


def _name_in_archive(dataset: Any) -> str:
    """`head/kernel` for `layers/dense_2/vars/0`, as far as the file and the class tell."""
    *steps, _, position = dataset.name.strip("/").split("/")
    if not steps or _role(steps[0]) != "weight":
        return "/".join([*steps, position])
    owners, group = [], dataset.file
    for step in steps:
        group = group[step]
        if "vars" in group:
            owners.append(str(group["vars"].attrs.get("name", step.lstrip("_"))))
    kind, count = re.sub(r"_\d+$", "", steps[-1]), len(dataset.parent)
    names = next((names for known, names in _WEIGHT_NAMES.items() if re.fullmatch(known, kind)), ())
    fits = count == len(names) or (names[-1:] == ("bias",) and count == len(names) - 1)
    by_position = {str(number): name for number, name in enumerate(names if fits else ())}
    return "/".join([*owners, by_position.get(position, position)])


def _chunks(file: Path, dataset: Any, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    try:
        for index in _runs(dataset.shape):
            values = np.asarray(dataset[index]).reshape(-1)
            yield values.view(dtype) if dtype.kind == "V" else values.astype(dtype, copy=False)
    except OSError as error:
        raise ExportError(
            f"{dataset.name} in {file} is damaged ({error}). Copy it again."
        ) from error


def _runs(shape: tuple[int, ...]) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover `shape` in row-major order, each of a bounded size."""
    row = math.prod(shape[1:])
    if math.prod(shape) <= _CHUNK_VALUES:
        yield ()
    elif row > _CHUNK_VALUES:
        yield from ((first, *rest) for first in range(shape[0]) for rest in _runs(shape[1:]))
    else:
        step = _CHUNK_VALUES // row
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))


def _signatures(config: dict[str, Any]) -> dict[str, Signature]:
    """What an export will have. The types of its outputs are known only to the layers' code."""
    settings = settings_of(config)
    by_name: dict[str, dict[str, Any]] = {}
    for layer in layers(config):
        if isinstance(layer["config"], dict):
            by_name.setdefault(str(layer["config"].get("name")), layer)
    entries = [name for _, name in _ends(settings.get("input_layers"))] or list(by_name)[:1]
    inputs = {}
    for name in filter(by_name.__contains__, entries):
        given = by_name[name]["config"]
        if shape := given.get("batch_shape") or given.get("batch_input_shape"):
            dtype = given.get("dtype") if isinstance(given.get("dtype"), str) else "float32"
            is_input = by_name[name]["class_name"] == "InputLayer"
            inputs[name if is_input else f"{name}_input"] = TensorInfo(
                dtype=dtype, shape=list(shape)
            )
    keys = [key for key, _ in _ends(settings.get("output_layers"))] or [""]
    outputs = {
        key or f"output_{n}": TensorInfo(dtype=None, shape=None) for n, key in enumerate(keys)
    }
    signature = Signature(inputs=inputs, outputs=outputs, method="predict")
    return {"serving_default": signature} if inputs else {}


def _ends(nest: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """For each `[layer, node, tensor]` in a nest: the dict keys that lead to it, and the layer."""
    if isinstance(nest, dict):
        if nest.get("class_name") == "__tuple__":
            yield from _ends(nest.get("config"), keys)
        else:
            for key, part in nest.items():
                yield from _ends(part, (*keys, key))
    elif isinstance(nest, list) and nest and isinstance(nest[0], str):
        yield ".".join(keys), nest[0]
    elif isinstance(nest, list):
        for part in nest:
            yield from _ends(part, keys)

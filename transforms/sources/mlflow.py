"""An MLflow model folder. It stands for the model that its `MLmodel` file names.

Nothing else in it is read: not its `code`, and not its pickles.
"""

import re
from pathlib import Path
from typing import Any

from export_pipeline.transforms.errors import ExportError, brief
from export_pipeline.transforms.sources.keras_model import KerasSource
from export_pipeline.transforms.sources.saved_model import SavedModelSource
from export_pipeline.transforms.sources.source import Source
from export_pipeline.transforms.text import listing

_FILE = "MLmodel"
_FLAVOURS = ("tensorflow", "keras")
_IN_DATA = ("model", "model.keras", "model.h5")
_MOST_BYTES = 1 << 20


def recognise(path: Path) -> Source | None:
    file = path if path.name == _FILE else path / _FILE
    if not file.is_file():
        return None
    flavour = _flavour(file)
    named = flavour.get("saved_model_dir") or flavour.get("data") or "data"
    steps = re.split(r"[/\\]", named.rstrip("/\\")) if isinstance(named, str) else [""]
    if {"", ".."} & set(steps):
        raise ExportError(f"{file} names a path that leaves its folder. Give the model itself.")
    data = file.parent
    for step in steps:
        data = data if step == "." else data / step
    for place in (data, *(data / name for name in _IN_DATA)):
        if model := SavedModelSource.recognise(place) or KerasSource.recognise(place):
            return model
    raise ExportError(f"{file} says that its model is in {data}, which holds none. Copy it again.")


def _flavour(file: Path) -> dict[str, Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    if file.stat().st_size > _MOST_BYTES:
        raise ExportError(f"{file} is over the limit of {_MOST_BYTES >> 20} MiB.")
    try:
        document = YAML(typ="safe", pure=True).load(file.read_bytes())
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise ExportError(f"{file} is not plain YAML ({brief(error)}). Copy it again.") from error
    flavours = document.get("flavors") if isinstance(document, dict) else None
    flavours = flavours if isinstance(flavours, dict) else {}
    for name in _FLAVOURS:
        if isinstance(flavours.get(name), dict):
            return flavours[name]
    raise ExportError(
        f"{file} has the flavors {listing(flavours)}, and neither tensorflow nor keras. Log the "
        "model with mlflow.tensorflow or mlflow.keras."
    )

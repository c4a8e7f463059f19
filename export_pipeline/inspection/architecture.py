"""What differs between the configs of two Keras files, generated names aside."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from export_pipeline.inspection.contents import Contents
from export_pipeline.inspection.keras_files import layer_name, layers
from export_pipeline.transforms.sources.keras_config import settings_of

_NOT_COMPUTED_WITH = {"name", "layers", "shared_object_id", "build_config", "compile_config"}
_WIRING = {"inbound_nodes", "input_layers", "output_layers"}
_LONGEST_VALUE = 60


def renamed_layers(a: Contents, b: Contents) -> dict[str, str]:
    """B's name for each layer of A, if the two have the same layers under other names."""
    ours, theirs = (list(layers(side.keras_config)) for side in (a, b))
    if [layer["class_name"] for layer in ours] != [layer["class_name"] for layer in theirs]:
        return {}
    old, new = ([layer_name(layer) for layer in side] for side in (ours, theirs))
    return {} if set(old) == set(new) else dict(zip(old, new, strict=True))


def architecture_changes(a: Contents, b: Contents) -> Iterator[str]:
    """A sentence for each layer that came, went or changed."""
    ours, theirs = _settings(a.keras_config, renamed_layers(a, b)), _settings(b.keras_config, {})
    for name in ours | theirs:
        if name not in ours or name not in theirs:
            yield f"{name} was {'added' if name in theirs else 'removed'}."
            continue
        for key in ours[name] | theirs[name]:
            old, new = (side[name].get(key, "not set") for side in (ours, theirs))
            if old != new and max(len(old), len(new)) <= _LONGEST_VALUE:
                yield f"{name}: {key} was {old}, and is {new}."
            elif old != new:
                yield f"{name}: {key} changed."


def _settings(config: dict[str, Any], renamed: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Each setting of the model and of each layer, as text."""
    found: dict[str, dict[str, str]] = {}
    for layer in (config, *layers(config)):
        own = {
            "class": layer.get("class_name"),
            "inbound_nodes": layer.get("inbound_nodes"),
            **settings_of(layer),
        }
        if layer.get("class_name") == "Sequential":
            own["input_layers"] = [layer_name(inner) for inner in layers(layer)]
        name = layer_name(layer)
        title = "The model" if layer is config else f"Layer {renamed.get(name, name)}"
        while title in found:  # Nested models may use the same names.
            title += "'"
        found[title] = {key: json.dumps(value) for key, value in _plain(own, renamed).items()}
    return found


def _plain(value: Any, renamed: Mapping[str, str], is_wiring: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            key: _plain(value[key], renamed, is_wiring or key in _WIRING)
            for key in sorted(value.keys() - _NOT_COMPUTED_WITH)
        }
    if isinstance(value, list):
        return [_plain(item, renamed, is_wiring) for item in value]
    return renamed.get(value, value) if is_wiring and isinstance(value, str) else value

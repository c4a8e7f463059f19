"""What a Keras config would run when loaded, and how to bring an old one up to date."""

import builtins
import copy
import re
from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]

_KERAS_MODULE = re.compile(r"(keras|tf_keras|tensorflow(\.python)?\.keras)(\.|$)")
_PURE_MODULE = re.compile(r"keras\.(src\.)?(ops|activations)(\.|$)")
_TOOL_MODULE = re.compile(r"\.(utils|saving|config|export|datasets|callbacks)(\.|$)")
_TOUCHES_THE_MACHINE = re.compile(
    r"(compat\.v\d\.)?(raw_ops|data|saved_model|summary|train|config|keras|experimental\.dlpack|"
    r"autograph|profiler|lite|distribute|test|sysconfig|debugging\.experimental|"
    r"io\.(gfile|write_|read_|match|TFRecord)|write_file|read_file|gfile|load_|print|Print|"
    r"py_func|numpy_function|Session|app)"
)
_OP_TOUCHES_THE_MACHINE = re.compile("File|Dataset|Save|Restore|Load|Reader|PyFunc|Print|Debug")
_RENAMED_CLASSES = {"CuDNNLSTM": "LSTM", "CuDNNGRU": "GRU"}
_RENAMED_KEYS = {"LeakyReLU": {"alpha": "negative_slope"}}
_UNUSED_KERNEL_KEYS = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
_NOT_IN_KERAS_3 = {"groups": 1, "time_major": False, "ragged": False}


def objects_in(value: Any) -> Iterator[Config]:
    """Every serialised object in a config: layers, initializers, functions and so on."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            if isinstance(item.get("class_name"), str):
                yield item
            pending.extend(reversed(item.values()))
        elif isinstance(item, list):
            pending.extend(reversed(item))


def lambda_layers(config: Config) -> list[str]:
    """The names of the layers that would run code of the file's choosing."""
    found = []
    for item in objects_in(config):
        settings = settings_of(item)
        if item["class_name"] == "Lambda":
            function = settings.get("function")
            module = function.get("module") if isinstance(function, dict) else None
            unsafe = not _PURE_MODULE.match(str(module)) or settings.get("output_shape_type")
        else:
            unsafe = any(_is_bytecode(value) for value in settings.values())
        if unsafe:
            found.append(str(settings.get("name", item["class_name"])))
    has_bytecode = any(map(_is_bytecode, objects_in(config)))
    return found or (["a function"] if has_bytecode else [])


def foreign_objects(config: Config) -> list[str]:
    """The classes and functions that the config wants imported from outside Keras's layers."""
    found = []
    for item in objects_in(config):
        module, name = item.get("module"), item["class_name"]
        if name == "function":
            name = str(item.get("config"))
        if module == "builtins":
            foreign = hasattr(builtins, name) and name not in ("abs", "max", "min", "sum")
        elif isinstance(module, str):
            foreign = not _KERAS_MODULE.match(module) or bool(_TOOL_MODULE.search(module))
        else:
            foreign = False
        if foreign and name != "FeatureSpace":
            found.append(name)
    return list(dict.fromkeys(found))


def outside_reads(config: Config) -> list[str]:
    """The layers that would reach for other files or processes while the model loads."""
    found = []
    for item in objects_in(config):
        settings = settings_of(item)
        if isinstance(path := settings.get("vocabulary") or settings.get("filepath"), str):
            found.append(f"{item['class_name']} reads {path}")
        function = str(settings.get("function"))
        if item["class_name"].endswith("OpLambda") and _TOUCHES_THE_MACHINE.match(function):
            found.append(f"{item['class_name']} calls tf.{function}")
        node = settings.get("node_def")
        if isinstance(node, dict) and _OP_TOUCHES_THE_MACHINE.search(str(node.get("op"))):
            found.append(f"{item['class_name']} runs {node['op']}")
    return found


def layer_classes(config: Config) -> list[str]:
    """The class of each layer, without repeats."""
    lists = [settings_of(item).get("layers", []) for item in objects_in(config)]
    layers = [config, *(layer for found in lists if isinstance(found, list) for layer in found)]
    return list(dict.fromkeys(str(x.get("class_name")) for x in layers if isinstance(x, dict)))


def means_otherwise_in_keras_3(config: Config) -> bool:
    """Whether Keras 3 would load this Keras 2 config without complaint, and answer differently."""
    # hard_sigmoid has another slope, and old recurrent layers use it by default. The weights of
    # cuDNN's layers have a layout that only Keras 2 converts.
    return any(
        item["class_name"] in _RENAMED_CLASSES or "hard_sigmoid" in (*settings_of(item).values(),)
        for item in objects_in(config)
    )


def mended(config: Config, for_keras_3: bool) -> Config:
    """A copy of a Keras 2 config, with the names and defaults that have since changed put right."""
    config = copy.deepcopy(config)
    for item in objects_in(config):
        if item["class_name"] == "Sequential" and isinstance(item.get("config"), list):
            item["config"] = {"name": "sequential", "layers": item["config"]}
        settings = settings_of(item)
        if item["class_name"] in _RENAMED_CLASSES:
            item["class_name"] = _RENAMED_CLASSES[item["class_name"]]
            settings["recurrent_activation"] = "sigmoid"
            if item["class_name"] == "GRU":
                settings["reset_after"] = True
        if item["class_name"] in ("GRU", "GRUCell"):
            settings.setdefault("reset_after", False)
        if for_keras_3:
            _mend_for_keras_3(item["class_name"], settings)
    return config


def _mend_for_keras_3(name: str, settings: Config) -> None:
    for old, new in _RENAMED_KEYS.get(name, {}).items():
        if old in settings:
            settings[new] = settings.pop(old)
    for key, harmless in _NOT_IN_KERAS_3.items():
        if settings.get(key) == harmless:
            del settings[key]
    if name.startswith(("SeparableConv", "DepthwiseConv")):
        for key in _UNUSED_KERNEL_KEYS:
            settings.pop(key, None)
    if name == "BatchNormalization" and isinstance(axis := settings.get("axis"), list):
        settings["axis"] = axis[0] if len(axis) == 1 else axis
    for key, value in settings.items():
        if key.endswith("_initializer") and isinstance(value, dict):
            settings_of(value).pop("dtype", None)


def settings_of(item: Config) -> Config:
    settings = item.get("config")
    return settings if isinstance(settings, dict) else {}


def _is_bytecode(value: Any) -> bool:
    return isinstance(value, dict) and value.get("class_name") == "__lambda__"

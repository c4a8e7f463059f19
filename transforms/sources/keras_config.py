"""What a Keras config would run when loaded."""

import builtins
import re
from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]

_KERAS_MODULE = re.compile(r"(keras|keras_core|tf_keras|tensorflow(\.python)?\.keras)(\.|$)")
_PURE_MODULE = re.compile(r"keras\.(src\.)?(ops|activations)(\.|$)")
_TOOL_MODULE = re.compile(r"\.(utils|saving|config|export|datasets|callbacks)(\.|$)")
_TOUCHES_THE_MACHINE = re.compile(
    r"(compat\.v\d\.)?(raw_ops|data|saved_model|summary|train|config|keras|experimental\.dlpack|"
    r"autograph|profiler|lite|distribute|test|sysconfig|debugging\.experimental|"
    r"io\.(gfile|write_|read_|match|TFRecord)|write_file|read_file|gfile|load_|print|Print|"
    r"py_func|numpy_function|Session|app)"
)
_OP_TOUCHES_THE_MACHINE = re.compile("File|Dataset|Save|Restore|Load|Reader|PyFunc|Print|Debug")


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


def layers_in(config: Config) -> list[Config]:
    """The layers of a model, and of the models inside it."""
    lists = [settings_of(item).get("layers") for item in objects_in(config)]
    layers = [layer for found in lists if isinstance(found, list) for layer in found]
    return [x for x in layers if isinstance(x, dict) and isinstance(x.get("class_name"), str)]


def settings_of(item: Config) -> Config:
    settings = item.get("config")
    return settings if isinstance(settings, dict) else {}


def _is_bytecode(value: Any) -> bool:
    return isinstance(value, dict) and value.get("class_name") == "__lambda__"

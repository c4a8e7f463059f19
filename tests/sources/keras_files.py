"""Writes Keras files, also as other versions and systems did."""

import io
import json
import zipfile

import h5py


def saved(path, library, *layers, shape=(2,), dtype="float32"):
    value = x = library.Input(shape, dtype=dtype, name="x")
    for layer in layers:
        value = layer(value)
    (model := library.Model(x, value)).save(path)
    return model


def edit_layers(path, change):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        for layer in config["config"]["layers"][1:]:
            change(layer)
        file.attrs["model_config"] = json.dumps(config)


def rewritten(path, *, config=str, group=str, asset=str.encode):
    """A copy of a `.keras` file, with its config's text, its groups' names and assets changed."""
    weights, target = io.BytesIO(), path.with_name("rewritten.keras")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        with h5py.File(old.open("model.weights.h5")) as source, h5py.File(weights, "w") as copy:
            names = []
            source.visit(names.append)
            for owner in (name.removesuffix("vars") for name in names if name.endswith("vars")):
                copy.copy(source[owner + "vars"], f"{group(owner.rstrip('/'))}/vars")
        new.writestr("model.weights.h5", weights.getvalue())
        new.writestr("config.json", config(old.read("config.json").decode()))
        new.writestr("metadata.json", old.read("metadata.json"))
        for name in (name for name in old.namelist() if name.endswith(".txt")):
            new.writestr(name, asset(old.read(name).decode()))
    return target

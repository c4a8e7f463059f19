"""Renaming a model's outputs, for both loaders."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.signatures import python_functions, rekey
from export_pipeline.transforms.text import listing, suggestion

OutputNames = str | Mapping[str, str] | None
"""The config's key: `layers`, or a map of new names to old."""


def new_names(
    wanted: Mapping[str, str], outputs: Mapping[str, Collection[str]]
) -> dict[str, dict[str, str]]:
    """By signature, each output's name from now on. Names that are in place already stay."""
    every = {name for names in outputs.values() for name in names}
    by_old: dict[str, str] = {}
    for new, old in wanted.items():
        if old not in every and new not in every:
            raise ExportError(
                f"`output_names` renames {old!r}, and the outputs are {listing(sorted(every))}. "
                + suggestion(old, every, "Write `new_name: old_name`.")
            )
        if by_old.setdefault(old, new) != new:
            raise ExportError(f"`output_names` gives {old!r} two names. Keep one.")
    renamed = {s: {name: by_old.get(name, name) for name in names} for s, names in outputs.items()}
    for signature, names in renamed.items():
        if twice := [name for name in names.values() if [*names.values()].count(name) > 1]:
            raise ExportError(
                f"`output_names` leaves {signature} with two outputs named {twice[0]!r}. "
                "Rename the other too."
            )
    return renamed


def needs_layers() -> ExportError:
    return ExportError(
        "`output_names: layers` needs a Keras model that was built from keras.Input. Here, map "
        "each new name to an old one: {score: output_0}."
    )


def rename_outputs(model: SavedModel, wanted: str | Mapping[str, str]) -> bool:
    """Returns whether anything changed. Classify and Regress prescribe their outputs' names."""
    if isinstance(wanted, str):
        if (model.folder / "keras_metadata.pb").is_file():
            return False  # Keras 2 has named them so itself.
        raise needs_layers()
    free = {
        name: signature
        for name, signature in model.signatures.items()
        if not signature.method_name.endswith(("classify", "regress"))
    }
    renamed = new_names(wanted, {name: list(each.outputs) for name, each in free.items()})
    changed = {s: names for s, names in renamed.items() if list(names) != list(names.values())}
    functions = {s: saved.concrete_function_name for s, saved in python_functions(model).items()}
    for function, name in {functions[s]: s for s in changed if s in functions}.items():
        _rename_results(model, function, free[name].outputs, changed[name])
    for name, names in changed.items():
        rekey(free[name].outputs, names)
    return bool(changed)


def _rename_results(model: SavedModel, name: str, outputs: Any, names: dict[str, str]) -> None:
    """Python's loader hands a function's results to the names in their sorted order."""
    saved = model.meta_graph.object_graph_def.concrete_functions[name]
    rekey(saved.output_signature.dict_value.fields, names)
    owners = [key for key in sorted(outputs) for _ in endpoints({key: outputs[key]})]
    order = sorted(range(len(owners)), key=lambda place: names[owners[place]])
    if order == sorted(order):
        return
    function = model.program.functions[name].function
    assert function
    _reorder(function.signature.output_arg, order)
    for site in model.program.callers().get(name, ()):
        # The node keeps its name and the order of its outputs, for whatever reads them.
        body, node = site.caller, site.node
        types = [body.dtype(Ref(node.name, place)) for place in range(len(order))]
        inputs, after = body.inputs(node), body.controls(node)
        call = body.add(node.op, f"{node.name}_renamed", inputs, after, **node.attr)
        attrs = body.nodes[call.node].attr
        attrs["Tout"].list.type[:] = [node.attr["Tout"].list.type[place] for place in order]
        if "_output_shapes" in attrs:
            _reorder(attrs["_output_shapes"].list.shape, order)
        node.ClearField("attr")
        body.set_op(node, "IdentityN", T=types)
        body.set_inputs(node, [Ref(call.node, order.index(at)) for at in range(len(order))], [])


def _reorder(messages: Any, order: list[int]) -> None:
    moved = [copy.deepcopy(messages[place]) for place in order]
    del messages[:]
    messages.extend(moved)

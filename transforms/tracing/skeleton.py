"""The object that is saved: plain nodes that hold each piece of state at its path, and no more."""

import re
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.tracing.paths import ObjectLocation, locate
from export_pipeline.transforms.tracing.state import CapturedState

LIFTED_CONSTANTS = "lifted_constants"
"""Under this name lie the variables that stand for constants, which no training checkpoint has."""

# The loader sets these attributes of the root itself.
_RESERVED = {"signatures", "graph_debug_info", "tensorflow_version", "tensorflow_git_version"}


class Skeleton:
    """`root` is what to save; `tracked` says what it holds, for the manifest."""

    def __init__(self, built: Any, state: CapturedState) -> None:
        self.root = _Node()
        found = locate(built, state.variables.keys() | state.resources.keys())
        self.tracked: dict[str, list[Any]] = {"variables": [], "tables": [], "constants": []}
        # State that has a path of its own chooses first.
        for key in sorted(state.variables, key=lambda key: key not in found):
            variable = state.variables[key]
            name = variable.name.rpartition(":")[0]
            location = found.get(key) or ObjectLocation(("state", *name.split("/")))
            self._add_variable("variables", variable, location.path, location.name or name)
        for key, resource in state.resources.items():
            path = self._add(found[key].path if key in found else ("state", "table"), resource)
            self.tracked["tables"].append(
                {"path": path, "type": type(resource).__name__.lstrip("_")}
            )
        for number, variable in enumerate(state.constants):
            path_ = (LIFTED_CONSTANTS, str(number))
            self._add_variable("constants", variable, path_, f"constant_{number}")
        for number, asset in enumerate(state.assets.all):
            self._add(("tracked_assets", str(number)), asset)

    def _add_variable(
        self, kind: str, variable: tf.Variable, path: tuple[str, ...], name: str
    ) -> None:
        # A twin on the same handle leaves behind the ties to shards, replicas and optimizers.
        twin = tf_private.BaseResourceVariable(
            handle=variable.handle,
            handle_name=re.sub(
                r"^[^A-Za-z0-9.]+|/+$", "", re.sub(r"[^\w./-]", "_", name, flags=re.ASCII)
            )
            or "Variable",
            shape=variable.shape,
            dtype=variable.dtype,
            trainable=variable.trainable,
        )
        shape = variable.shape.as_list() if variable.shape.rank is not None else None
        self.tracked[kind].append(
            {"path": self._add(path, twin), "name": name, "shape": shape, "dtype": twin.dtype.name}
        )

    def _add(self, path: tuple[str, ...], leaf: Any) -> str:
        """Hangs `leaf` at `path`, numbering any step that is taken, and returns where it hangs."""
        node, steps = self.root, []
        for depth, wanted in enumerate(path or ("state",)):
            is_last, name, number = depth >= len(path) - 1, wanted or "_", 0
            while (node is self.root and name in _RESERVED) or (
                name in node.children and (is_last or not isinstance(node.children[name], _Node))
            ):
                number += 1
                name = f"{wanted}_{number}"
            node = node.children.setdefault(name, leaf if is_last else _Node())
            steps.append(name)
        return "/".join(steps)


class _Node(tf_private.Trackable):
    def __init__(self) -> None:
        self.children: dict[str, Any] = {}

    def _trackable_children(self, *_: Any, **__: Any) -> dict[str, Any]:
        return dict(self.children)

"""Turns the paths that a function reads into assets."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.compat.owners import owner_of
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph.flow import Place
from export_pipeline.transforms.passes.files import Literal, Role, literal_paths, path_attribute
from export_pipeline.transforms.tracing.editable import Editable, Same, Supplier

# Unlike `Path`'s methods, these take any text, however long or odd.
_exists, _is_file = os.path.exists, os.path.isfile


class MissingFileError(ExportError):
    """A function reads a file that is not there."""


class Assets:
    """The files that some functions read, by their paths as they were given."""

    def __init__(self, stored_strings: Callable[[tf.Tensor], np.ndarray | None]) -> None:
        self.by_path: dict[str, tf.saved_model.Asset] = {}
        self.all: list[tf.saved_model.Asset] = []
        self._stored_strings = stored_strings
        self._paths: dict[int, tf.Tensor] = {}
        self._hoisted: set[int] = set()

    def gather(self, editable: Editable, what: str) -> None:
        """Makes every literal path a capture, which `stand_in` then knows."""
        for _, node in editable.nodes():
            if path := path_attribute(node):
                raise ExportError(
                    f"{what} gives {path} to {node.op} as an attribute, which cannot become an "
                    "asset. Read the file in the builder and pass its contents."
                )
        found = literal_paths(editable.program, editable.reach, lambda p: self._known(editable, p))
        files = {x.place: x for x in found if self._names_files(editable, x, what)}
        for place, literal in files.items():
            tensor = editable.capture_at(place)
            if tensor is None:
                tensor = tf.constant(literal.values, tf.string)
                self._hoisted.add(id(tensor))
                if not editable.hoist(place, tensor):
                    raise _cannot_copy(
                        editable, literal, what, "lies in a function that takes no assets"
                    )
            self._paths[id(tensor)] = tensor

    def stand_in(self, tensor: tf.Tensor) -> Supplier | None:
        """Gives a captured string tensor's value in terms of assets; None if it names no file."""
        if tensor.shape.rank == 0:
            path = os.fsdecode(tensor.numpy())
            if id(tensor) in self._paths or (_exists(path) and owner_of(tensor) is not None):
                # TensorFlow takes assets that share a tensor for one asset.
                own = None if id(tensor) in self._hoisted else tensor
                return Same(self._add(path, own).asset_path)
        if id(tensor) not in self._paths:
            return None
        paths = map(os.fsdecode, tensor.numpy().flat)
        parts = [self._add(p).asset_path if _exists(p) else os.fsencode(p) for p in paths]
        return lambda: tf.reshape(tf.stack(parts), tensor.shape)

    def _add(self, path: str, tensor: tf.Tensor | None = None) -> tf.saved_model.Asset:
        if not _is_file(path):
            raise ExportError(
                f"{path} is a folder, and an asset has to be a file. Name each file that is read."
            )
        for asset in self.all:
            if asset.asset_path is tensor or (tensor is None and asset is self.by_path.get(path)):
                return asset
        asset = tf.saved_model.Asset(os.fsencode(path) if tensor is None else tensor)
        self.all.append(asset)
        self.by_path.setdefault(path, asset)
        return asset

    def _known(self, editable: Editable, place: Place) -> np.ndarray | None:
        capture = editable.capture_at(place)
        if capture is not None and capture.dtype == tf.resource:
            return self._stored_strings(capture)
        is_text = capture is not None and capture.dtype == tf.string
        return np.array(capture.numpy(), object) if is_text else None

    def _names_files(self, editable: Editable, literal: Literal, what: str) -> bool:
        capture: Any = editable.capture_at(literal.place)
        texts = [os.fsdecode(value) for value in literal.values.flat]
        if capture is not None and (
            capture.dtype == tf.resource or isinstance(capture, tf.Variable)
        ):
            if any(map(_is_file, texts)):
                raise _cannot_copy(editable, literal, what, "is kept in a variable or a table")
            return False
        if literal.role is Role.FRAGMENT:
            if literal.paths or any(text.strip("/.") and _exists(text) for text in texts):
                raise _cannot_copy(editable, literal, what, "is only known while serving")
            return False
        missing = [path for path in literal.paths if not _exists(path)]
        if missing and (literal.role is Role.PATH or not any(map(_is_file, texts))):
            raise MissingFileError(
                f"{what} reads {missing[0]}{_at(editable, literal)}, which does not exist on this "
                "disk. The file has to outlive the builder, to be copied into the export."
            )
        return any(map(_exists, texts))


def _cannot_copy(editable: Editable, literal: Literal, what: str, why: str) -> ExportError:
    example = (literal.paths or [os.fsdecode(literal.values.flat[0])])[0]
    return ExportError(
        f"{what} reads a file{_at(editable, literal)} whose path ({example}) {why}, so the file "
        "cannot travel with the export. Pick it from a list of whole paths, with tf.gather."
    )


def _at(editable: Editable, literal: Literal) -> str:
    line = editable.source_line(literal.body, literal.reader)
    return f" (at {line})" if line else ""

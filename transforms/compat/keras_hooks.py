"""Stands in, for a while, for the parts of Keras 3 and Keras 2 that get a model wrong."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

_FUNCTION_LOADERS = {"keras": "python_utils", "tf_keras": "generic_utils"}


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute that a class or module defines itself."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def lambda_globals(library: str, names: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Gives these globals to each function that is loaded from bytecode."""
    utils = importlib.import_module(f"{library}.src.utils.{_FUNCTION_LOADERS[library]}")
    load = utils.func_load

    def func_load(code: Any, defaults: Any = None, closure: Any = None, globs: Any = None) -> Any:
        return load(code, defaults, closure, dict(names))

    return replaced(utils, "func_load", func_load)


def vocabulary_reader(
    library: str, read: Callable[[Any, Path], Sequence[Any]]
) -> contextlib.AbstractContextManager[None]:
    """Has `read(layer, file)` give a lookup layer's tokens, the special ones included."""
    lookups = importlib.import_module(f"{library}.src.layers.preprocessing.index_lookup")

    def load_assets(layer: Any, folder: str | None) -> None:
        if folder and (file := Path(folder, "vocabulary.txt")).is_file():
            tokens = read(layer, file)[layer._token_start_index() :]
            layer.lookup_table = layer._lookup_table_from_tokens(tokens)
            layer._record_vocabulary_size()

    return replaced(lookups.IndexLookup, "load_assets", load_assets)


def whole_hdf5_config() -> contextlib.AbstractContextManager[None]:
    """Keras 3 writes an op's tuples and slices in its own notation, and reads them in Keras 2's."""
    utils = importlib.import_module("keras.src.legacy.saving.json_utils")
    decode = utils._decode_helper

    def decode_old(item: Any) -> Any:
        return item if isinstance(item, dict) and "config" in item else decode(item)

    return replaced(utils, "_decode_helper", decode_old)


def open_time_axes() -> contextlib.AbstractContextManager[None]:
    """Where the length is open, Keras 3's TimeDistributed takes as many steps as there are rows."""
    wrapper = importlib.import_module("keras.src.layers.rnn.time_distributed").TimeDistributed
    original = wrapper.call

    def fold(steps: tf.Tensor) -> tf.Tensor:
        sizes = tf.shape(steps)
        rows = tf.reshape(steps, tf.concat([[sizes[0] * sizes[1]], sizes[2:]], 0))
        return tf.ensure_shape(rows, [None, *steps.shape[2:]])

    def call(self: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if not isinstance(inputs, tf.Tensor) or inputs.shape[1] is not None:
            return original(self, inputs, training, mask)
        given = {"training": training} if self.layer._call_has_training_arg else {}
        if self.layer._call_has_mask_arg and mask is not None:
            given["mask"] = fold(mask)
        rows = self.layer.call(fold(inputs), **given)
        steps = tf.reshape(rows, tf.concat([tf.shape(inputs)[:2], tf.shape(rows)[1:]], 0))
        return tf.ensure_shape(steps, inputs.shape[:2].concatenate(rows.shape[1:]))

    return replaced(wrapper, "call", call)


def saved_vocabulary_size(layer: Any) -> int | None:
    """What a lookup layer's config said, until the layer is given a vocabulary."""
    return layer._frozen_vocab_size


def safe_mode(library: str, is_on: bool) -> contextlib.AbstractContextManager[None]:
    """Only `load_model` has an argument for this, and Keras 2 ignores that for HDF5."""
    return importlib.import_module(f"{library}.src.saving.serialization_lib").SafeModeScope(is_on)

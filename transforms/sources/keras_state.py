"""What `adapt` taught a model's layers, which Keras's own loaders garble or leave unset."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from export_pipeline.transforms.compat import keras_hooks
from export_pipeline.transforms.compat.keras_types import all_layers, is_keras
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.keras_config import Config, objects_in, settings_of


class LostState(ExportError):
    """The file does not hold all that its layers had learnt."""


@contextlib.contextmanager
def reading_state(library: Any) -> Iterator[None]:
    """For the time in which `library` loads a model."""
    binning = library.layers.Discretization
    build = binning.build
    lost: list[LostState] = []

    def build_with_bins(layer: Any, *args: Any, **kwargs: Any) -> None:
        """The layers after it are built for its number of bins, before any weight is read."""
        build(layer, *args, **kwargs)
        if layer.num_bins and not layer.bin_boundaries:
            layer.bin_boundaries = [0.0] * (layer.num_bins - 1)

    def read(layer: Any, file: Path) -> list[Any]:
        try:
            return _tokens(layer, file)
        except LostState as error:
            lost.append(error)
            raise

    with keras_hooks.vocabulary_reader(library.__name__, read), contextlib.ExitStack() as stack:
        if library.__name__ == "tf_keras":
            stack.enter_context(keras_hooks.replaced(binning, "build", build_with_bins))
        try:
            yield
        finally:
            if lost:  # Keras 3 folds it into an error of its own.
                raise lost[0]


def finish_state(model: Any, config: Config) -> None:
    """Derives bins and statistics from the loaded weights, and checks that nothing is missing."""
    saved = [settings_of(item) for item in objects_in(config)]
    has_tokens = {s.get("name") for s in saved if s.get("vocabulary_size")}
    has_bins = {s.get("name") for s in saved if s.get("bin_boundaries")}
    for layer in all_layers(model):
        if is_keras(layer, "Normalization"):
            layer.finalize_state()
        elif is_keras(layer, "Discretization") and layer.num_bins and layer.name not in has_bins:
            if not np.size(layer.summary):
                raise LostState(f"it does not hold the bins of the layer {layer.name!r}")
            layer.finalize_state()
        elif layer.name in has_tokens and hasattr(layer, "vocabulary_size"):
            sizes = {s.get("vocabulary_size") for s in saved if s.get("name") == layer.name}
            if layer.vocabulary_size() not in sizes:
                raise LostState(f"it does not hold the vocabulary of the layer {layer.name!r}")


def _tokens(layer: Any, file: Path) -> list[Any]:
    """Keras joins tokens with line feeds, but also splits at other line ends and drops blanks."""
    about = f"the vocabulary of the layer {layer.name!r}"
    try:
        text = file.read_bytes().decode()
    except UnicodeDecodeError:
        raise LostState(f"{about} was written in some other encoding than UTF-8") from None
    is_from_windows = text.count("\n") == text.count("\r\n")
    lines = text.split("\r\n" if is_from_windows else "\n")
    size = keras_hooks.saved_vocabulary_size(layer) or len(lines)
    if len(lines) == size + 1:
        lines = _with_lone_line_break(lines, layer)
    if len(lines) != size:
        raise LostState(
            f"{about} has {size} tokens on {len(lines)} lines. A token holds a line break, and "
            "the file does not say which"
        )
    if is_keras(layer, "IntegerLookup"):
        return [int(line) for line in lines]
    return [line.encode(layer.encoding) for line in lines]


def _with_lone_line_break(lines: list[str], layer: Any) -> list[str]:
    """Two blank lines are a line break as a token, unless the blank could be a token too."""
    are_characters = all(len(line) <= 1 or line == layer.oov_token for line in lines)
    if layer.mask_token == "" or are_characters:
        for place in range(1, len(lines) - 1):
            if lines[place] == lines[place + 1] == "":
                return [*lines[:place], "\n", *lines[place + 2 :]]
    return lines

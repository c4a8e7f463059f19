"""The ops that the stock server links, and that other packages than TensorFlow bring to Python."""

import contextlib
import importlib
import re
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf


class Extension(NamedTuple):
    title: str
    module: str
    how_to_get: str
    ops: re.Pattern[str]


_EXTENSIONS = (
    Extension(
        "TF Text",
        "tensorflow_text",
        "Install the `text` extra (the package tensorflow-text)",
        re.compile(
            r"TFText>\w+|(TF)?Sentencepiece\w*|(CaseFold|Normalize)UTF8\w*|FindSourceOffsets|"
            r"(Whitespace|UnicodeScript|(Fast)?Wordpiece|SplitMerge)TokenizeWithOffsets|"
            r"RegexSplitWithOffsets|SentenceFragments(V2)?|TokenizerFromLogits|FastBertNormalize|"
            r"ConstrainedSequence|MaxSpanningTree|RougeL|PhraseTokenize"
        ),
    ),
    Extension(
        "TF Decision Forests",
        "tensorflow_decision_forests",
        "Install a tensorflow-decision-forests that was built for this TensorFlow",
        re.compile(r"SimpleML(Inference\w+|LoadModelFromPath\w*|CreateModelResource)"),
    ),
)


def extension_of(op: str) -> Extension | None:
    return next((extension for extension in _EXTENSIONS if extension.ops.fullmatch(op)), None)


def register_ops(ops: Iterable[str]) -> None:
    """Imports the packages that these ops need, as far as they are installed and work."""
    for module in {extension.module for extension in map(extension_of, set(ops)) if extension}:
        # A package that was built for another TensorFlow lacks a symbol.
        with contextlib.suppress(ImportError, tf.errors.NotFoundError):
            importlib.import_module(module)

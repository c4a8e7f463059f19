"""Figures of a training run, written for TensorBoard without importing it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import summary_pb2

from export_pipeline.transforms.gate.quality.metrics import by_class
from export_pipeline.transforms.gate.quality.scores import Reading


def classification_figures(batches: Iterable[np.ndarray]) -> dict[str, Any]:
    """From rows of (true, predicted). With classes 0 and 1, precision and recall are class 1's;
    with more, they are means over the classes."""
    truth, predicted = np.concatenate(list(batches)).T
    if not truth.size:
        return {}
    entries = {"truth": truth, "predicted": predicted, "count": np.ones(len(truth))}
    scored = by_class(Reading("classification", len(truth), entries))
    is_binary = set(scored["classes"]) <= {0, 1}
    figures = {"accuracy": float(np.mean(truth == predicted))}
    for name in ("precision", "recall"):
        each = dict(zip(scored["classes"], scored[name], strict=True))
        figures[name] = each.get(1, 0.0) if is_binary else float(np.mean(scored[name]))
    return figures | {"classes": scored["classes"], "confusion": scored["confusion"]}


class Summaries:
    """Without a folder, nothing is written."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self._writer = tf.summary.create_file_writer(os.fspath(folder)) if folder else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()

    def write(self, step: int, figures: Mapping[str, Any]) -> None:
        if not self._writer:
            return
        with self._writer.as_default():
            for name, value in figures.items():
                if isinstance(value, float):
                    tf.summary.write(name, np.float32(value), step, _metadata("scalars"))
            if figures.get("confusion"):
                classes = figures["classes"]
                table = [["true \\ predicted", *classes]]
                table += [
                    [name, *row] for name, row in zip(classes, figures["confusion"], strict=True)
                ]
                tf.summary.write("confusion_matrix", np.array(table, str), step, _metadata("text"))


def _metadata(plugin: str) -> summary_pb2.SummaryMetadata:
    return summary_pb2.SummaryMetadata(plugin_data={"plugin_name": plugin})

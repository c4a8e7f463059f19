"""Tells a penguin's species from its measurements. Each night it learns from that day's log."""

import csv
import os
from pathlib import Path

import numpy as np
import tensorflow as tf

SPECIES = ["Adelie", "Chinstrap", "Gentoo"]
MEASUREMENTS = ["bill_mm", "flipper_mm", "mass_g"]
LOG = Path(__file__).parent.parent / "data/penguins_log.csv"


def train() -> tf.types.experimental.PolymorphicFunction:
    """A least-squares classifier, on the rows of the day that `NIGHT` names."""
    night = os.environ.get("NIGHT", "monday")
    with LOG.open() as file:
        rows = [row for row in csv.DictReader(file) if row["day"] == night]
    x = np.array([[row[name] for name in MEASUREMENTS] for row in rows], np.float32)
    y = np.array([[row["species"] == name for name in SPECIES] for row in rows], np.float32)
    mean, scale = x.mean(axis=0), x.std(axis=0)
    kernel = tf.Variable(np.linalg.lstsq((x - mean) / scale, y, rcond=None)[0])

    @tf.function(input_signature=[tf.TensorSpec([None], name=name) for name in MEASUREMENTS])
    def serve(*columns: tf.Tensor) -> dict[str, tf.Tensor]:
        scores = tf.nn.softmax(5 * ((tf.stack(columns, axis=1) - mean) / scale) @ kernel)
        return {"scores": scores, "classes": tf.broadcast_to(SPECIES, tf.shape(scores))}

    return serve

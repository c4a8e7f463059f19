"""Classifiers whose accuracy can be read off their kernels, and rows to measure them on."""

import numpy as np
import tensorflow as tf

from tests.gate.models import save, save_samples, traced

X = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32)
LABEL = (X[:, 0] > 0).astype(int)
GOOD, BAD = [[5.0], [0.0]], [[0.0], [5.0]]
BAD_ACCURACY = np.mean((X[:, 1] > 0) == LABEL)


def classifier(folder, kernel, name="x", output="y"):
    weight = tf.Variable(kernel)
    spec = tf.TensorSpec([None, 2], name=name)
    return save(folder, traced(lambda x: {output: tf.sigmoid(x @ weight)}, spec), weight)


def labelled_rows(file, **columns):
    return {"samples": save_samples(file, x=X, label=LABEL, **columns), "label": "label"}

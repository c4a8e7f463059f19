"""Tiny models and checkpoints, and the weights stage run on them in this process."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from export_pipeline.config.settings import Settings
from export_pipeline.plan.inputs import Inputs
from export_pipeline.stages.weights import weights
from export_pipeline.stages.work import Work
from export_pipeline.transforms.checkpoint.decoder import own_key
from export_pipeline.transforms.runtime.loaders import CppModel, PythonModel


class Linear(tf.Module):
    def __init__(self, value, width=2):
        self.dense = tf.Module()
        self.dense.kernel = tf.Variable(tf.fill((1, width), float(value)), name="dense/kernel")
        self.dense.bias = tf.Variable(tf.fill((width,), value / 2), name="dense/bias")

    @tf.function(input_signature=[tf.TensorSpec((None, 1))])
    def __call__(self, x):
        return x @ self.dense.kernel + self.dense.bias


def saved(module, folder):
    tf.saved_model.save(module, str(folder))
    return folder


def tf1_checkpoint(prefix, tensors):
    values = [tf.constant(value) for value in tensors.values()]
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(values),
        tensors=values,
    )
    return str(prefix)


def stored(prefix):
    """Every tensor, as TensorFlow reads it, by its key without the attribute."""
    reader = tf.train.load_checkpoint(str(prefix))
    return {
        own_key(key).removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"): np.asarray(
            reader.get_tensor(key)
        ).tolist()
        for key in reader.get_variable_to_shape_map()
        if not key.startswith("_CHECKPOINTABLE")
    }


def run_steps(scratch, source, *steps, **settings):
    settings = Settings(name="test", source=str(source), weights=list(steps), **settings)
    work = Work(Inputs(settings).settings, traced=Path(source), reference=Path(source))
    return weights(work, Path(tempfile.mkdtemp(dir=scratch)))


def ask(folder, **inputs):
    """The one output of the default signature, on which both loaders have to agree."""
    with CppModel(folder) as cpp, PythonModel(folder) as python:
        [first], [second] = (m.run("serving_default", inputs).values() for m in (cpp, python))
    np.testing.assert_allclose(first, second, rtol=1e-6)
    return first

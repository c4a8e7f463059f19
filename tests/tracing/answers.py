"""Holds a SavedModel to expected answers, in both loaders."""

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.runtime.loaders import CppModel, PythonModel
from export_pipeline.transforms.savedmodel.model import SavedModel


def assert_answers(folder, calls, loaders=(CppModel, PythonModel)):
    """`calls` are (signature, inputs, outputs), made in order on each freshly loaded model."""
    signatures = SavedModel(folder).signatures
    for loader in loaders:
        model = loader(folder)
        for name, inputs, wanted in calls:
            dtypes = {key: info.dtype for key, info in signatures[name].inputs.items()}
            assert set(inputs) == set(dtypes)
            got = model.run(name, {key: _array(inputs[key], dtypes[key]) for key in inputs})
            assert {key: value.tolist() for key, value in got.items()} == wanted, loader.__name__
        model.close()


def _array(values, dtype):
    return np.array(values, tf.as_dtype(dtype).as_numpy_dtype)

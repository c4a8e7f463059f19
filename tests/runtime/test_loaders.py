import shutil

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError, PythonModel
from tests.gate.models import WORDS, X, save, save_scaled, save_session, traced

BOTH = pytest.mark.parametrize("loader", [CppModel, PythonModel])
DTYPES = (tf.bool, tf.uint8, tf.int64, tf.float16, tf.bfloat16, tf.float64, tf.complex64)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    kept = tf.Variable([b""], shape=[None])

    def swap(words):
        before = tf.identity(kept)
        with tf.control_dependencies([before]):
            kept.assign(words)
        return {"before": before}

    signatures = {
        "echo": traced(lambda words: {"words": words}, tf.TensorSpec(None, tf.string, "words")),
        "swap": traced(swap, WORDS),
        "cast": traced(lambda x: {dtype.name: tf.cast(x, dtype) for dtype in DTYPES}, X),
        "sum": traced(lambda m: {"sum": tf.reduce_sum(m, 1)}, tf.TensorSpec([2, 3], name="m")),
        "checked": traced(lambda x: {"y": tf.debugging.check_numerics(x, "bad price")}, X),
    }
    return save(tmp_path_factory.mktemp("loaders"), signatures, kept)


@BOTH
def test_values_cross_unchanged(folder, loader):
    with loader(folder) as model:
        for words in ([b"", b"a\0b\0", b"x" * 1000], [[b"a"], [b"b"]], b"scalar", []):
            assert model.run("echo", {"words": words})["words"].tolist() == words
        assert model.run("echo", {"words": ["é"]})["words"].tolist() == [b"\xc3\xa9"]
        for name, values in model.run("cast", {"x": [0, 1]}).items():
            assert (values.dtype.name, values.tolist()) == (name, [0, 1])
        transposed = np.arange(6, dtype=np.float32).reshape(3, 2).T
        assert model.run("sum", {"m": transposed})["sum"].tolist() == [0 + 2 + 4, 1 + 3 + 5]


@BOTH
def test_a_string_that_the_model_keeps_outlives_its_request(folder, loader):
    with loader(folder) as model:
        model.run("swap", {"words": [b"long enough for the heap " * 4]})
        answer = model.run("swap", {"words": [b"next"]})
    assert answer["before"].tolist() == [b"long enough for the heap " * 4]


@BOTH
def test_bad_requests_say_why(folder, loader):
    with loader(folder) as model:
        for signature, inputs, reason in (
            ("nope", {}, "no signature 'nope'.*'echo'"),
            ("cast", {"z": [1]}, r"takes \['x'\], not \['z'\]"),
            ("cast", {"x": ["text"]}, "wrong type"),
            ("checked", {"x": [np.nan]}, "bad price"),
        ):
            with pytest.raises(LoaderError, match=reason):
                model.run(signature, inputs)
    with pytest.raises(LoaderError, match="closed"):
        model.run("cast", {"x": [1]})


def test_without_variables_the_cpp_loader_fails_only_on_a_request(tmp_path):
    shutil.rmtree(save_scaled(tmp_path, 2.0) / "variables")
    with pytest.raises(LoaderError):
        PythonModel(tmp_path)
    with CppModel(tmp_path) as model, pytest.raises(LoaderError, match="gain"):
        model.run("serving_default", {"x": [1]})


@BOTH
def test_sparse_tensors_are_exchanged_as_their_parts(tmp_path, loader):
    def build():
        x = tf.compat.v1.sparse_placeholder(tf.float32, [None, None])
        y = tf.SparseTensor(x.indices + 0, x.values * 2, x.dense_shape + 0)
        return {"double": ({"x": x}, {"y": y})}

    parts = {"x_indices": [[0, 1]], "x_values": [3], "x_dense_shape": [1, 2]}
    with loader(save_session(tmp_path / "model", build)) as model:
        answer = {name: part.tolist() for name, part in model.run("double", parts).items()}
    assert answer == {"y_indices": [[0, 1]], "y_values": [6], "y_dense_shape": [1, 2]}

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from export_pipeline.transforms.passes.xla import ops_for_xla
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.gate.models import X, save, traced

VALUES = np.float32([3, 1, 2])


def compiled(function):
    return traced(function, X, jit_compile=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    double = compiled(lambda x: x * 2)

    def nested(x):
        def step(n, y):
            return n + 1, tf.cond(n > 0, lambda: double(y), lambda: y)

        return {"y": tf.while_loop(lambda n, _: n < 3, step, (0, x))[1]}

    signatures = {
        "whole": compiled(lambda x: {"y": double(x) * 2}),
        "nested": traced(nested, X),
        "sorted": compiled(lambda x: {"y": xla.sort(double(x))}),
        "seeded": compiled(lambda x: {"y": x + tf.random.stateless_uniform([], [1, 2])}),
    }
    return save(tmp_path_factory.mktemp("source"), signatures)


def test_marks_go_at_any_depth_unless_an_op_needs_them(source, tmp_path):
    port_model(source, tmp_path)

    assert ops_for_xla(SavedModel(tmp_path)).keys() == {"sorted", "seeded"}
    with CppModel(tmp_path, xla=False) as stock, CppModel(tmp_path) as flagged:
        for name in ("whole", "nested"):
            assert stock.run(name, {"x": VALUES})["y"].tolist() == [12, 4, 8]
        with pytest.raises(LoaderError, match="XLA compilation disabled"):
            stock.run("sorted", {"x": VALUES})
        assert flagged.run("sorted", {"x": VALUES})["y"].tolist() == [2, 4, 6]


def test_marks_stay_for_a_server_with_xla(source, tmp_path):
    port_model(source, tmp_path, xla=True)

    with CppModel(tmp_path, xla=False) as stock, pytest.raises(LoaderError, match="XLA"):
        stock.run("whole", {"x": VALUES})

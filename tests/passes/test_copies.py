import keras
import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.stages.port import port
from export_pipeline.stages.verify import verify
from export_pipeline.transforms.compat.tf_private import AutoTrackable
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.sources.test_trace_stage import run
from tests.tracing.answers import assert_answers
from tests.tracing.cases import DEFAULT


@pytest.mark.parametrize("precision", [None, "float16"])
def test_weights_that_keras_stored_twice_are_published_once(tmp_path, precision):
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(64, kernel_initializer="ones")]
    )
    root = AutoTrackable()
    root.variables = list(model.variables)
    root._all_variables = [variable.value for variable in model.variables]
    root.serve = tf.function(
        lambda x: model(x), input_signature=[tf.TensorSpec([None, 64], name="x")]
    )
    tf.saved_model.save(root, tmp_path / "twice", signatures=root.serve)
    assert len(SavedModel(tmp_path / "twice").checkpoint.tensors) == 4

    result = run(tmp_path, tmp_path / "twice", port, verify, precision=precision).result

    assert len(SavedModel(result).checkpoint.tensors) == 2
    assert_answers(result, [(DEFAULT, {"x": np.ones((1, 64))}, {"output_0": [[64.0] * 64]})])
    assert [v.shape for v in tf.saved_model.load(result).variables] == [(64, 64), (64,)]

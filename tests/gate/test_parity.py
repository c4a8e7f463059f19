import keras
import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.transforms import assert_parity
from tests.gate.models import X, save_samples, save_scaled

VALUES = np.float32([1, 2, 100])


class Scale(tf.Module):
    def __init__(self, gain):
        self.gain = tf.Variable(gain)

    @tf.function(input_signature=[X])
    def serve(self, x):
        return {"y": x * self.gain}


@pytest.mark.parametrize(
    "samples",
    [
        lambda: VALUES,
        lambda: [1.0, 2.0, 100.0],
        lambda: {"x": VALUES},
        lambda: (VALUES,),
        lambda: [{"x": VALUES[:1]}, {"x": VALUES[1:]}],
        lambda: iter([VALUES, VALUES]),
        lambda: tf.data.Dataset.from_tensor_slices(VALUES).batch(2),
    ],
)
def test_samples_in_any_form(samples):
    assert_parity(lambda x: x * 2, lambda x: x + x, samples())
    with pytest.raises(AssertionError, match=r"'output_0' has an error of 0\.5.*0\.5 would pass"):
        assert_parity(lambda x: x * 2, lambda x: x * 3, samples())


def test_modules_saved_models_and_files(tmp_path):
    folder = save_scaled(tmp_path / "model", 2.0)
    (csv := tmp_path / "rows.csv").write_text("x\n1\n2\n")
    assert_parity(Scale(2.0), folder, csv)
    assert_parity(tf.saved_model.load(str(folder)), lambda x: x * 2, VALUES)
    assert_parity(lambda x: x * 2, lambda x: x + x, save_samples(tmp_path / "x.npz", x=VALUES))
    with pytest.raises(AssertionError, match="'y'"):
        assert_parity(Scale(2.1), folder, {"x": VALUES})


def test_keras_models_of_different_precisions():
    def model(dtype):
        dense = keras.layers.Dense(
            2, kernel_initializer=keras.initializers.Constant(0.1), dtype=dtype
        )
        return keras.Sequential([keras.Input((3,)), dense])

    full, half, rows = model("float32"), model("mixed_float16"), {"rows": VALUES[None]}
    assert_parity(full, half, rows, max_error=0.01)
    with pytest.raises(AssertionError, match="limit of 1e-05"):
        assert_parity(full, half, rows)


def test_absolute_and_relative_limits_hold_for_each_value():
    pair = (lambda x: x), (lambda x: x + 0.5)
    assert_parity(*pair, VALUES, atol=0.5)
    assert_parity(*pair, VALUES, rtol=0.5)
    assert_parity(*pair, VALUES, atol=0.25, rtol=0.25)
    with pytest.raises(AssertionError, match=r"in 2 of 3 places; atol=0\.404 would pass"):
        assert_parity(*pair, VALUES, rtol=0.1)
    with pytest.raises(AssertionError, match="max_error"):
        assert_parity(*pair, VALUES, atol=0.5, max_error=0.001)
    with pytest.raises(AssertionError, match="NaN"):
        assert_parity(lambda x: x, lambda x: x * np.nan, VALUES, atol=1e9)


def test_nested_outputs_are_named_as_in_an_export():
    def nested(shift):
        return lambda features: {"a": {"b": features["x"] + shift}, "ids": tf.constant([1])}

    assert_parity(nested(0), nested(1), {"x": VALUES}, max_error={"a.b": 0.011})
    with pytest.raises(AssertionError, match=r"'a\.b'"):
        assert_parity(nested(0), nested(1), {"x": VALUES})


def test_accuracy():
    samples = {"x": np.float32([-3, 2]), "label": np.array([0, 1])}
    loose = {"max_error": 9, "min_agreement": 0, "label": "label"}
    with pytest.raises(AssertionError, match=r"from 1\.0000 to 0\.5000"):
        assert_parity(lambda x: x, lambda x: x + 4, samples, max_accuracy_drop=0.1, **loose)


def test_accuracy_on_a_file_that_does_not_fill_the_last_batch(tmp_path):
    labels = np.array([0, 1, 2, 0, 1, 2])
    samples = save_samples(tmp_path / "a.npz", x=np.eye(3, dtype="f4")[labels], y=labels)
    loose = {"max_error": 9, "min_agreement": 0, "label": "y", "max_accuracy_drop": 0}
    source = tf.function(lambda x: x, input_signature=[tf.TensorSpec([4, 3])])

    assert_parity(source, source, samples, **loose)
    with pytest.raises(AssertionError, match=r"from 1\.0000 to 0\.6667"):
        assert_parity(source, lambda x: x * [1, 1, -1], samples, **loose)


def test_a_function_that_writes_to_its_input_is_not_compared_with_itself():
    def in_place(x):
        x *= 2
        return x

    with pytest.raises(AssertionError):
        assert_parity(in_place, lambda x: x, VALUES)


def test_it_never_passes_on_nothing():
    with pytest.raises(ValueError, match="no samples"):
        assert_parity(abs, abs, [])
    with pytest.raises(AssertionError, match="nothing was compared"):
        assert_parity(lambda x: x * np.nan, lambda x: x * np.nan, VALUES)
    with pytest.raises(TypeError, match="not callable"):
        assert_parity(tf.Module(), abs, VALUES)


def test_python_numbers_ragged_outputs_and_variables():
    def outputs(last):
        return lambda x: (1.5, tf.ragged.constant([[1], [2, last]]), tf.Variable(x), None)

    assert_parity(outputs(3), outputs(3), VALUES)
    with pytest.raises(AssertionError, match=r"'output_1\.values'"):
        assert_parity(outputs(3), outputs(4), VALUES)


def test_a_loaded_model_takes_its_arguments_by_name_or_in_order(tmp_path):
    class Subtract(tf.Module):
        @tf.function(input_signature=[X, tf.TensorSpec([None], name="y")])
        def __call__(self, x, y):
            return x - y

    module = Subtract()
    tf.saved_model.save(module, str(tmp_path), signatures=module.__call__)
    loaded, ones = tf.saved_model.load(str(tmp_path)), np.ones_like(VALUES)
    for target in (module, tmp_path, loaded.signatures["serving_default"]):
        for batch in ({"y": ones, "x": VALUES}, (VALUES, ones)):
            assert_parity(lambda x, y: x - y, target, batch)


def test_an_output_is_judged_as_what_the_caller_says_it_is():
    ids = np.linspace(1e6, 2e6, 50, dtype=np.float32)
    assert_parity(lambda x: {"y": x}, lambda x: {"y": x + 1}, ids)
    with pytest.raises(AssertionError, match="values in 0 of 50 places"):
        assert_parity(lambda x: {"y": x}, lambda x: {"y": x + 1}, ids, outputs={"y": "ids"})

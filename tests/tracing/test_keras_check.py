"""A traced Keras model answers as its own `predict` does, or is refused."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline.config.fields import InMemory
from export_pipeline.config.settings import Settings
from export_pipeline.stages.trace import trace
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.runtime.loaders import CppModel

RANDOM = np.random.default_rng(0)
IDS = np.int64([[1234567891], [1234567817], [7]])


def traced(folder, model, **keys):
    settings = Settings(name="model", source="caller:model", **keys)
    source = InMemory.of("model", lambda: model)
    return trace(Work(settings.model_copy(update={"source": source})), folder).traced


def assert_predicts(folder, model, *batches):
    with CppModel(folder) as served:
        for x in batches:
            model.predict_function = None  # Keras 3 would open the length on its second trace.
            (got,) = served.run("serving_default", {"x": x}).values()
            np.testing.assert_allclose(got, model.predict_on_batch(x), atol=1e-5)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("wrapped", [False, True])
def test_time_distributed_over_an_open_length_is_mended(tmp_path, wrapped):
    each = keras.layers.TimeDistributed
    steps = [each(keras.layers.Conv1D(2, 2)), each(keras.layers.Flatten())]
    model = keras.Sequential([keras.Input((None, 3, 2), name="x"), *steps])
    spec = tf.TensorSpec([None, None, 3, 2], name="x")
    source = tf.function(lambda x: model(x), input_signature=[spec]) if wrapped else model

    assert_predicts(traced(tmp_path, source), model, normal(1, 7, 3, 2), normal(5, 2, 3, 2))


@pytest.mark.parametrize(("library", "axis", "usual"), [(keras, 0, 1), (tf_keras, 1, 8)])
def test_a_layer_that_assumes_an_open_size_is_refused(tmp_path, library, axis, usual):
    mean = library.layers.Lambda(lambda v: v / (v.shape[axis] or usual), output_shape=(None,))
    model = library.Sequential([library.Input((None,), name="x"), mean])

    with pytest.raises(Refused, match=r"(?s)as Keras's `predict` does.*tf.shape"):
        traced(tmp_path, model)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_models_own_predict_step_is_served(tmp_path, library):
    class Scores(library.Model):
        def predict_step(self, data):
            return tf.sigmoid(super().predict_step(data))

    x = library.Input((2,), name="x")
    model = Scores(x, library.layers.Dense(2)(x))

    assert_predicts(traced(tmp_path, model), model, normal(3, 2))


def test_state_and_random_draws_are_no_difference(tmp_path):
    x = keras.Input(batch_shape=(2, 3, 1), name="x")
    state = keras.layers.SimpleRNN(2, stateful=True)(x)
    noisy = keras.layers.Lambda(lambda v: v + tf.random.normal([2]), output_shape=(2,))(state)
    model = keras.Model(x, [state, noisy])

    assert traced(tmp_path, model).is_dir()
    assert not model.layers[1].states[0].numpy().any()


def subclassed(first, x):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.head = first, keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, x):
            return self.head(self.first(x))

    (model := Net())(x)
    return model


def rows(folder, suffix, x):
    file = folder / f"rows.{suffix}"
    if suffix == "npz":
        np.savez(file, x=x)
    elif suffix == "csv":
        file.write_text("x\n" + "".join(f"{value}\n" for (value,) in x))
    else:
        file.write_text("".join(json.dumps({"x": row}) + "\n" for row in x.tolist()))
    return str(file)


@pytest.mark.parametrize("suffix", ["npz", "csv", "jsonl", None])
def test_ids_that_float32_would_change_are_refused_with_a_line_that_works(tmp_path, suffix):
    model = subclassed(lambda x: x % 100, IDS)
    late = np.concatenate([np.ones((40, 1), np.int64), IDS])

    with pytest.raises(Refused, match="'x' was taken as float32") as refusal:
        traced(tmp_path, model, samples=suffix and rows(tmp_path, suffix, late))

    mended = eval(str(refusal.value).rpartition("return ")[2], {"tf": tf, "model": model})
    np.testing.assert_array_equal(mended(IDS), [[91], [17], [7]])


def test_a_vocabulary_of_large_ids_contradicts_the_guess(tmp_path):
    model = subclassed(keras.layers.IntegerLookup(vocabulary=IDS.ravel()), IDS)

    with pytest.raises(Refused, match=r"tf\.int64"):
        traced(tmp_path, model)


def test_text_contradicts_a_guess_of_numbers(tmp_path):
    model = subclassed(keras.layers.Hashing(5), tf.constant([["a"]]))

    with pytest.raises(Refused, match=r"tf\.string"):
        traced(tmp_path, model, samples=rows(tmp_path, "npz", np.array([["red"], ["blue"]])))


@pytest.mark.parametrize(
    ("first", "x"),
    [
        (lambda x: x / 255, None),
        (lambda x: x / 255, IDS),
        (lambda x: x / 255, np.uint8([[0], [255]])),
        (lambda x: x % 24, np.float32([[25], [3]])),
    ],
)
def test_a_guess_that_changes_no_answer_passes(tmp_path, first, x):
    model = subclassed(first, normal(1, 1))
    samples = None if x is None else rows(tmp_path, "npz", x)

    assert_predicts(traced(tmp_path, model, samples=samples), model, normal(2, 1))

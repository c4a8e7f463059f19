"""switch_precision, in both Keras libraries."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline import ExportError
from export_pipeline.transforms import optimizer_preconditioner, switch_precision

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 4, 3)
each_library = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])


def policies(model):
    return {layer.name: layer.dtype_policy.name for layer in model._flatten_layers()}


def assert_answers_alike(model, copy):
    assert copy(X).dtype == tf.float32
    np.testing.assert_allclose(copy(X), model(X), atol=0.02, rtol=0.01)
    for old, new in zip(model.get_weights(), copy.get_weights(), strict=True):
        assert (new.dtype, new.tobytes()) == (np.float32, old.tobytes())


@each_library
def test_a_model_that_was_never_mixed_switches_through_nesting_and_wrappers(library):
    layers = library.layers
    inner = library.Sequential([library.Input((4, 3)), layers.Dense(3, name="nested")])
    inputs = library.Input((4, 3))
    hidden = layers.TimeDistributed(layers.Dense(3, name="wrapped"))(inner(inputs))
    hidden = layers.Bidirectional(layers.SimpleRNN(2, name="rnn"))(hidden)
    model = library.Model(inputs, layers.Dense(2, name="head")(hidden) * 2.0)
    mixed = switch_precision(model, "mixed_float16")
    switched = {
        policies(mixed)[name] for name in ("nested", "wrapped", "forward_rnn", "backward_rnn")
    }
    assert switched == {"mixed_float16"}
    assert_answers_alike(model, mixed)
    assert (
        set(policies(model).values())
        == {library.mixed_precision.global_policy().name}
        == {"float32"}
    )
    back = switch_precision(mixed, "float32")
    assert set(policies(back).values()) == {"float32"}
    np.testing.assert_array_equal(back(X), model(X))


@each_library
def test_pinned_layers_stay_float32_after_a_round_trip(library):
    kinds = {"a": "mixed_float16", "pinned": "float32", "b": "mixed_float16", "head": "float32"}
    layers = [library.layers.Dense(2, name=name, dtype=kind) for name, kind in kinds.items()]
    wide = switch_precision(library.Sequential([library.Input((4, 3)), *layers]), "float32")
    assert set(policies(wide).values()) == {"float32"}
    again = switch_precision(wide, library.mixed_precision.Policy("mixed_float16"))
    assert {layer.name: layer.dtype_policy.name for layer in again.layers} == kinds


@each_library
def test_subclassed_models_and_custom_layers_switch(library):
    class Block(library.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = library.layers.Dense(3)

        def call(self, x):
            return x + self.dense(x)

    class Custom(library.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.block, self.head = Block(), library.layers.Dense(1)

        def call(self, x):
            return self.head(self.block(x))

    model = Custom()
    model(X)
    mixed = switch_precision(model, "mixed_bfloat16")
    assert mixed.block.dense.compute_dtype == "bfloat16"
    assert_answers_alike(model, mixed)


@pytest.mark.parametrize(
    ("library", "kind"),
    [
        (keras, keras.optimizers.Adam),
        (tf_keras, tf_keras.optimizers.Adam),
        (tf_keras, tf_keras.optimizers.legacy.Adam),
    ],
)
def test_optimizer_state_comes_along_in_and_out_of_loss_scaling(library, kind):
    model = library.Sequential([library.Input((4, 3)), *map(library.layers.Dense, (2, 3))])
    model.compile(kind(0.125), "mse", metrics=["mae"], run_eagerly=True)
    model.train_on_batch(X, X)
    mixed = switch_precision(model, "mixed_float16")
    back = switch_precision(mixed, "float32")
    assert type(mixed.optimizer.inner_optimizer) is type(back.optimizer) is kind
    moments = [
        optimizer_preconditioner(one.optimizer, one.trainable_variables, raw=True)[0]
        for one in (model, mixed, back)
    ]
    assert moments[0].all()
    np.testing.assert_array_equal(moments[1:], [moments[0]] * 2)
    for one in (model, mixed, back):
        one.train_on_batch(X, X)
    np.testing.assert_array_equal(back.get_weights()[0], model.get_weights()[0])


@each_library
def test_a_residual_written_with_an_operator_switches(library):
    inputs, dense = library.Input((4, 3)), library.layers.Dense
    hidden = dense(3)(dense(3, name="first")(inputs))
    model = library.Model(inputs, dense(2)(dense(3)(hidden) + hidden))
    mixed = switch_precision(model, "mixed_float16")
    assert policies(mixed)["first"] == "mixed_float16"
    assert_answers_alike(model, mixed)


def test_an_unknown_policy_is_refused():
    with pytest.raises(ExportError, match="mixed_float16, mixed_bfloat16, and not 'int4'"):
        switch_precision(keras.Sequential(), "int4")

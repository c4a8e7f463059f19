import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline import ExportError, Publish, Refused

X = np.linspace(-1, 1, 8, dtype="f4")[:, None]


def line(library):
    dense = library.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = library.Sequential([library.Input((1,), name="x"), dense])
    model.compile(library.optimizers.SGD(0.5), "mse")
    return model


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_the_weights_that_early_stopping_restores_are_published(tmp_path, library):
    """Training moves away from the validation rows, so the first epoch is the best."""
    model, publish = line(library), Publish(tmp_path / "m", samples=X)
    stop = library.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    model.fit(X, 3 * X, epochs=9, validation_data=(X, 0 * X), callbacks=[publish, stop], verbose=0)
    serve = tf.saved_model.load(publish.result.path).signatures["serving_default"]
    after_one_step = 0.5 * 2 * 3 * np.mean(X**2)
    assert next(iter(serve(x=[[1.0]]).values())).numpy().item() == pytest.approx(after_one_step)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_refusal_says_where_the_weights_are(tmp_path, library):
    model, publish = line(library), Publish(tmp_path / "m", precision="int8")
    with pytest.raises(Refused, match="needs samples") as refusal:
        model.fit(X, 3 * X, callbacks=[publish], verbose=0)
    assert str(refusal.value).endswith(publish.saved_weights)
    again = line(library)
    again.load_weights(publish.saved_weights)
    assert again.get_weights()[0] == model.get_weights()[0] != 0
    assert not (tmp_path / "m").exists()


def test_a_bad_setting_is_refused_before_training(tmp_path):
    with pytest.raises(ExportError, match="unknown key 'precison'"):
        Publish(tmp_path / "m", precison="float16", force=True)

"""Files from other versions of Keras and of Python, and from Windows."""

import base64
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline.inspection.opening import opened
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.keras_file import load_keras
from tests.sources.keras_files import edit_layers, rewritten, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = [(keras, "keras"), (keras, "h5"), (tf_keras, "keras"), (tf_keras, "h5")]
X = np.random.default_rng(0).normal(size=(4, 3, 2)).astype(np.float32)
SCALE = 3.0


def assert_loads_as(path, model, **options):
    np.testing.assert_allclose(load_keras(path, **options)(X), model(X), atol=1e-6)


def as_2_14(name):
    return name.replace("layers", "_layer_checkpoint_dependencies")


def as_2_13(name):
    return re.sub(r"dense_(\d)", lambda found: f"dense_{2 * int(found[1])}", as_2_14(name))


@pytest.mark.parametrize("layout", [str, as_2_14, as_2_13])
@pytest.mark.parametrize("separator", ["/", "\\"])
def test_each_layout_of_keras_2_is_read(tmp_path, layout, separator):
    dense = tf_keras.layers.Dense
    inner = tf_keras.Sequential([dense(2), dense(2)])
    steps = [dense(2), tf_keras.layers.SimpleRNN(2), dense(2), inner, dense(2)]
    model = saved(tmp_path / "m.keras", tf_keras, *steps, shape=(3, 2))

    old = rewritten(
        tmp_path / "m.keras",
        config=lambda text: text.replace("tf_keras.src.", "keras."),
        group=lambda name: layout(name).replace("/", separator),
    )

    assert_loads_as(old, model)
    with opened(str(old)) as contents:
        assert "dense/kernel" in [tensor.name for tensor in contents.tensors]


def test_keras_3_from_windows_is_read(tmp_path):
    model = saved(tmp_path / "m.keras", keras, keras.layers.SimpleRNN(2), shape=(3, 2))

    assert_loads_as(rewritten(tmp_path / "m.keras", group=lambda n: n.replace("/", "\\")), model)


@pytest.mark.parametrize(
    ("layer", "old"),
    [
        (lambda: tf_keras.layers.GRU(2), {"class_name": "UnifiedGRU"}),
        (tf_keras.layers.BatchNormalization, {"class_name": "BatchNormalizationV1"}),
        (
            lambda: tf_keras.layers.ReLU(0.5),
            {"config": {"name": "re_lu", "max_value": {"type": "ndarray", "value": 0.5}}},
        ),
    ],
)
def test_old_names_and_spellings_are_read(tmp_path, layer, old):
    model = saved(tmp_path / "m.h5", tf_keras, layer(), shape=(3, 2))
    edit_layers(tmp_path / "m.h5", lambda config: config.update(old))

    assert_loads_as(tmp_path / "m.h5", model)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: keras.layers.Add()([x / 127.5 - 1.0, 2 * x + x**2]),
        lambda x: keras.ops.mean(keras.ops.relu(-x), axis=(1, 2)),
        lambda x: keras.ops.concatenate([x[:, :2, ::-1], x[..., 0:2]], axis=1),
        lambda x: keras.ops.softmax(keras.ops.reshape(x, (-1, 6))),
        lambda x: keras.layers.Softmax(axis=[1, 2])(x),
    ],
)
def test_keras_3s_own_ops_and_axes_come_back_from_an_h5_file(tmp_path, step):
    model = saved(tmp_path / "m.h5", keras, keras.layers.Dense(2), step, shape=(3, 2))

    assert_loads_as(tmp_path / "m.h5", model)


@pytest.mark.parametrize(("library", "suffix"), BOTH)
def test_a_trusted_lambda_has_the_usual_imports_and_no_others(tmp_path, library, suffix):
    file = tmp_path / f"m.{suffix}"
    unit = library.layers.Lambda(lambda v: tf.math.l2_normalize(v, -1) * np.float32(2))
    model = saved(file, library, unit, shape=(3, 2))
    assert_loads_as(file, model, trust_lambda_layers=True)

    saved(file, library, library.layers.Lambda(lambda v: v * SCALE))
    with pytest.raises(ExportError, match=r"use SCALE, which the file does not hold.*load_weights"):
        load_keras(file, trust_lambda_layers=True)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    "code",
    [  # How `lambda v: tf.abs(v)` starts in Python 3.8, and in a Python with other padding.
        b"\xe3" + bytes(24) + b"s\x0a\0\0\0t\0\xa0\x01|\0\xa1\x01S\0",
        b"\xe3" + bytes(20) + b"\xf3\x0c\0\0\0\x97\0t\0\0\0|\0\xab\x01S\0",
    ],
)
def test_bytecode_of_another_python_is_never_loaded_and_the_advice_works(tmp_path, code, trusted):
    def steps():
        return tf_keras.layers.Dense(2), tf_keras.layers.Lambda(lambda v: tf.abs(v), name="size")

    def replace_code(layer):
        if layer["class_name"] == "Lambda":
            layer["config"]["function"] = [base64.b64encode(code).decode(), None, None]

    model = saved(tmp_path / "m.h5", tf_keras, *steps(), shape=(3, 2))
    edit_layers(tmp_path / "m.h5", replace_code)

    with pytest.raises(ExportError, match=r"\(size\).*another version of Python.*load_weights"):
        load_keras(tmp_path / "m.h5", trusted)
    rebuilt = saved(tmp_path / "new.h5", tf_keras, *steps(), shape=(3, 2))
    rebuilt.load_weights(tmp_path / "m.h5")
    np.testing.assert_array_equal(rebuilt(X), model(X))

import os
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.keras_file import load_keras
from export_pipeline.transforms.tracing.save import save_traced
from tests.sources.keras_files import edit_layers, saved
from tests.tracing.answers import assert_answers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = [(keras, ".keras"), (keras, ".h5"), (tf_keras, ".keras"), (tf_keras, ".h5")]


@pytest.mark.parametrize(("library", "suffix"), BOTH)
def test_files_with_several_inputs_are_served_by_name_whatever_their_suffix(
    tmp_path, library, suffix
):
    b, a = library.Input((1,), name="b"), library.Input((1,), name="a")
    weights = library.initializers.Constant(2.0)
    doubled = library.layers.Dense(1, kernel_initializer=weights)(b)
    model = library.Model([b, a], [library.layers.Subtract()([doubled, a]), doubled])
    model.compile("adam", "mse")
    model.save(tmp_path / f"model{suffix}")
    file = (tmp_path / f"model{suffix}").rename(tmp_path / "download.bin")

    loaded = load_keras(file)
    save_traced(loaded, tmp_path / "traced")

    assert getattr(loaded, "optimizer", None) is None
    assert load_keras(file, with_optimizer=True).optimizer is not None
    outputs = {"output_0": [[5.0]], "output_1": [[6.0]]}
    assert_answers(
        tmp_path / "traced", [("serving_default", {"a": [[1.0]], "b": [[3.0]]}, outputs)]
    )


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: tf_keras.layers.Activation("hard_sigmoid"), (2,)),
        (lambda: tf_keras.layers.LSTM(2, recurrent_activation="hard_sigmoid"), (3, 2)),
        (lambda: tf_keras.layers.LSTM(2), (3, 2)),
        (lambda: tf_keras.layers.LeakyReLU(0.05), (2,)),
        (lambda: tf_keras.layers.DepthwiseConv2D(2), (3, 3, 2)),
        (lambda: tf_keras.layers.Dense(2, name="block/dense"), (2,)),
        (lambda: lambda x: tf.math.cumsum(x[:, ::-1], axis=1), (2,)),
    ],
)
def test_keras_2_files_answer_as_keras_2_did(tmp_path, layer, shape):
    model = saved(tmp_path / "old.h5", tf_keras, layer(), shape=shape)
    x = np.random.default_rng(0).normal(size=(4, *shape)).astype(np.float32)

    np.testing.assert_allclose(load_keras(tmp_path / "old.h5")(x), model(x), atol=1e-6)


def test_an_old_gru_keeps_the_default_of_its_day(tmp_path):
    model = saved(
        tmp_path / "old.h5", tf_keras, tf_keras.layers.GRU(2, reset_after=False), shape=(3, 2)
    )
    edit_layers(tmp_path / "old.h5", lambda layer: layer["config"].pop("reset_after"))
    before, x = (tmp_path / "old.h5").read_bytes(), np.ones((1, 3, 2), np.float32)

    np.testing.assert_allclose(load_keras(tmp_path / "old.h5")(x), model(x), atol=1e-6)
    assert (tmp_path / "old.h5").read_bytes() == before


def test_a_cudnn_layer_becomes_one_that_runs_anywhere(tmp_path):
    model = saved(tmp_path / "old.h5", tf_keras, tf_keras.layers.LSTM(2), shape=(3, 2))

    def as_cudnn(layer):
        kept = {key: layer["config"][key] for key in ("name", "units")}
        layer.update(class_name="CuDNNLSTM", config=kept)

    edit_layers(tmp_path / "old.h5", as_cudnn)
    x = np.ones((1, 3, 2), np.float32)

    np.testing.assert_allclose(load_keras(tmp_path / "old.h5")(x), model(x), atol=1e-6)


@pytest.mark.parametrize(("library", "suffix"), BOTH)
def test_a_lambdas_bytecode_runs_only_when_trusted(tmp_path, monkeypatch, library, suffix):
    marking = library.layers.Lambda(
        lambda x: x * len(__import__("os").environ.setdefault("LAMBDA_RAN", "yes")),
        output_shape=(2,),
        name="triple",
    )
    saved(file := tmp_path / f"model{suffix}", library, marking)
    monkeypatch.setattr(os, "environ", {})

    with pytest.raises(ExportError, match=r"\(triple\).*trust_lambda_layers"):
        load_keras(file)
    assert "LAMBDA_RAN" not in os.environ
    assert load_keras(file, trust_lambda_layers=True)(np.ones((1, 2))).numpy().tolist() == [[3, 3]]


@pytest.mark.parametrize(("library", "suffix"), BOTH)
def test_custom_layers_are_named_and_sent_to_a_builder(tmp_path, library, suffix):
    class Homemade(library.layers.Layer):
        def call(self, x):
            return x

    saved(file := tmp_path / f"model{suffix}", library, Homemade())

    with pytest.raises(ExportError, match=r"custom layers.*Homemade.*builder"):
        load_keras(file)


@pytest.mark.parametrize(("library", "from_file"), [(keras, True), (tf_keras, False)])
def test_vocabularies_come_out_of_the_file_itself(tmp_path, library, from_file):
    (words := tmp_path / "words.txt").write_text("a\nb")
    x = library.Input((1,), dtype="string", name="x")
    lookup = library.layers.StringLookup(vocabulary=str(words) if from_file else ["a", "b"])
    library.Model(x, lookup(x)).save(tmp_path / "model.keras")
    words.write_text("b\na")

    traced = save_traced(load_keras(tmp_path / "model.keras"), tmp_path / "traced")

    assert traced.asset_paths == []
    assert_answers(tmp_path / "traced", [("serving_default", {"x": [[b"b"]]}, {"output_0": [[2]]})])


def test_a_config_may_not_reach_outside_the_file(tmp_path):
    saved(file := tmp_path / "model.h5", tf_keras, tf.math.abs)
    edit_layers(file, lambda layer: layer["config"].update(function="io.read_file"))

    with pytest.raises(ExportError, match=r"calls tf.io.read_file"):
        load_keras(file)

    (words := tmp_path / "words.txt").write_text("a")
    x = tf_keras.Input((1,), dtype="string")
    tf_keras.Model(x, tf_keras.layers.StringLookup(vocabulary=str(words))(x)).save(file)
    with pytest.raises(ExportError, match=r"StringLookup reads .*words.txt"):
        load_keras(file)


@pytest.fixture
def model(tmp_path):
    return saved(tmp_path / "model.keras", keras, keras.layers.Dense(64))


@pytest.mark.parametrize("name", ["only.weights.h5", "only.h5"])
def test_weights_alone_are_refused(tmp_path, model, name):
    old = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(1,))])
    (model if "weights" in name else old).save_weights(str(tmp_path / name))

    with pytest.raises(ExportError, match=f"{name} holds only weights"):
        load_keras(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.keras", lambda data: data[:-200], "damaged or cut short"),
        ("model.h5", lambda data: data[: len(data) // 2], "damaged or cut short"),
        (
            "model.keras",
            lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
            "checksum",
        ),
    ],
)
def test_damage_is_found(tmp_path, model, name, damage, message):
    model.save(file := tmp_path / name)
    file.write_bytes(damage(file.read_bytes()))

    with pytest.raises(ExportError, match=f"{name}.*{message}"):
        load_keras(file)


@pytest.mark.parametrize(
    ("entry", "size", "message"),
    [("assets/zeros", 80 * 2**20, "would expand"), ("../escape", 1, "leaves its folder")],
)
def test_a_zip_may_not_expand_without_bound_or_escape(tmp_path, model, entry, size, message):
    with zipfile.ZipFile(tmp_path / "model.keras", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(entry, bytes(size))

    with pytest.raises(ExportError, match=message):
        load_keras(tmp_path / "model.keras")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shape": (2**40,)}, "would expand"),
        ({"shape": (1,), "external": [("other.bin", 0, 4)]}, "points into another file"),
    ],
)
def test_an_hdf5_file_has_to_hold_what_it_declares(tmp_path, model, settings, message):
    model.save(file := tmp_path / "model.h5")
    with h5py.File(file, "r+") as content:
        content.create_dataset("model_weights/extra", dtype="f4", **settings)

    with pytest.raises(ExportError, match=message):
        load_keras(file)

import csv
import shutil
import tracemalloc
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline.inspection.document import inspect_model
from export_pipeline.transforms.errors import ExportError, UsageError
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.regions import Region
from tests.inspection.models import KERNEL, classifier, save_function

PUBLIC = Path(__file__).parents[3] / "shared/models"


def variables(model, *arguments):
    return {v["name"]: v for v in inspect_model(str(model), *arguments)["variables"]}


def assert_figures(entry, values):
    values = np.asarray(values, np.float64)
    assert entry["count"] == values.size
    wanted = [values.min(), values.max(), values.mean(), values.var(), np.mean(values == 0)]
    got = [entry[name] for name in ("min", "max", "mean", "variance", "zeros")]
    assert got == pytest.approx(wanted)


def test_a_saved_model(scorer):
    model = inspect_model(scorer)
    signature = model["signatures"]["serving_default"]
    assert signature["inputs"] == {
        "word": {"dtype": "string", "shape": [None]},
        "x": {"dtype": "float32", "shape": [None, 4]},
    }
    assert list(signature["outputs"]) == ["id", "score"]
    assert [v["name"] for v in model["variables"]] == ["gain", "layers/0/kernel", "shift"]
    assert_figures(model["variables"][1], KERNEL)
    [table] = model["tables"]
    assert (table["key_dtype"], table["value_dtype"]) == ("string", "int64")
    assert table["asset"] == "words.txt"
    assert model["assets"] == [{"name": "words.txt", "bytes": len("red\ngreen\nblue")}]
    assert model["ops"]["Tanh"] == 1
    assert "SaveV2" not in model["ops"]
    assert (model["servable"], model["problems"]) == (True, [])


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8"])
def test_a_port_shows_real_values_and_has_the_size_that_was_foretold(scorer, tmp_path, precision):
    port_model(scorer, tmp_path / "port", precision)
    ported = variables(tmp_path / "port")
    kernel = ported["layers/0/kernel"]
    assert (kernel["dtype"], kernel["stored_dtype"]) == ("float32", precision)
    assert_figures(kernel, tf.saved_model.load(str(tmp_path / "port")).layers[0].kernel.numpy())
    assert sum(v["bytes"] for v in ported.values()) == inspect_model(scorer)["sizes"][precision]


def test_regions_of_chosen_tensors(scorer):
    regions = {"last": Region("[..., -3:]", (2, 8, 8)), "inside": Region("inside")}
    [kernel] = variables(scorer, ["kern*"], regions).values()
    assert_figures(kernel["regions"]["last"], KERNEL.reshape(2, 8, 8)[..., -3:])
    assert_figures(kernel["regions"]["inside"], KERNEL[1:-1, 1:-1])
    with pytest.raises(UsageError, match="No tensor has the region edge"):
        variables(scorer, ["gain"], {"edge": Region("border")})
    with pytest.raises(UsageError, match="matches 'bias'"):
        variables(scorer, ["bias"])


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
@pytest.mark.parametrize(("library", "suffix"), [(keras, "keras"), (keras, "h5"), (tf_keras, "h5")])
def test_a_keras_file_with_its_optimizer(tmp_path, library, suffix):
    model = classifier(library)
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / f"model.{suffix}")
    found = inspect_model(str(tmp_path / f"model.{suffix}"))
    named = {v["name"]: v for v in found["variables"]}
    assert_figures(named["head/kernel"], model.layers[-1].kernel.numpy())
    assert_figures(
        named[f"{model.layers[1].name}/moving_mean"], model.layers[1].moving_mean.numpy()
    )
    slots = [v for v in named.values() if v["role"] == "optimizer" and v["shape"]]
    assert sum(v["count"] for v in slots) == 2 * (4 * 32 + 32 + 2 * 32 + 32 * 3 + 3)
    assert found["signatures"]["serving_default"]["inputs"] == {
        "x": {"dtype": "float32", "shape": [None, 4]}
    }
    assert found["sizes"]["float16"] == 2 * (4 * 32 + 32 * 3) + 4 * (5 * 32 + 3)
    assert not found["servable"]


def test_code_in_a_keras_file_is_named_and_never_run(tmp_path):
    class Custom(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight((2,), keras.initializers.Constant(1.5), dtype="bfloat16")

        def call(self, x):
            return x

    mark = tmp_path / "ran"
    touch = keras.layers.Lambda(lambda x, at=str(mark): (open(at, "w").close(), x)[1], name="t")  # noqa: PTH123
    keras.Sequential([keras.Input((2,)), Custom(), touch]).save(tmp_path / "model.keras")
    mark.unlink()
    found = inspect_model(str(tmp_path / "model.keras"))
    assert [(v["dtype"], v["mean"]) for v in found["variables"]] == [("bfloat16", 1.5)]
    assert "The code of Custom" in found["problems"][1]
    assert "Lambda layers (t)" in found["problems"][2]
    assert not mark.exists()


def test_a_checkpoint_keeps_weights_that_are_keyed_through_the_optimizer(tmp_path):
    model = classifier()
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    tf.train.Checkpoint(model=model, note=tf.Variable("text")).save(str(tmp_path / "ckpt"))
    found = variables(tmp_path)
    weights = [v for v in found.values() if v["role"] == "weight" and v["dtype"] == "float32"]
    assert sum(v["count"] for v in weights) == model.count_params()
    assert found["note"]["variance"] is None


@pytest.mark.parametrize("kind", ["checkpoint", "hdf5"])
def test_no_tensor_is_held_whole(tmp_path, kind):
    values = np.arange(2**24, dtype=np.float32).reshape(2, 2, -1)
    if kind == "hdf5":
        with h5py.File(tmp_path / "big", "w") as file:
            file["w"] = values
    else:
        tf.train.Checkpoint(w=tf.Variable(values)).write(str(tmp_path / "big"))
    tracemalloc.start()
    found = variables(tmp_path / "big", [], {"part": Region("[1, 0]")})["w"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 3
    assert found["variance"] == pytest.approx((2**48 - 1) / 12)
    assert (found["regions"]["part"]["min"], found["regions"]["part"]["count"]) == (2**23, 2**22)


def test_why_serving_cannot_run_a_model(scorer, tmp_path):
    def serve(x):
        with tf.device("/job:worker/task:1/device:CPU:0"):
            return tf.numpy_function(np.sin, [x * KERNEL.repeat(8)], tf.float32)

    found = inspect_model(save_function(tmp_path / "python", serve, tf.TensorSpec([])))
    assert not found["servable"]
    assert "PyFunc" in found["problems"][0]
    assert_figures(found["constants"][0], KERNEL.repeat(8))
    shutil.copytree(scorer, tmp_path / "copy", ignore=shutil.ignore_patterns("words.txt"))
    assert "'words.txt' is missing" in inspect_model(str(tmp_path / "copy"))["problems"][0]


def test_pins_and_inline_tables_of_a_tf1_graph(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        word = v1.placeholder(tf.string, [None])
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0
        )
        with tf.device("/job:ps/task:0"):
            negated = tf.negative(table.lookup(word))
        builder = v1.saved_model.Builder(str(tmp_path / "m"))
        signature = v1.saved_model.predict_signature_def({"word": word}, {"y": negated})
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"serving_default": signature}, main_op=v1.tables_initializer()
        )
        builder.save()
    found = inspect_model(str(tmp_path / "m"))
    assert [table["entries"] for table in found["tables"]] == [2]
    assert list(found["devices"]) == ["/job:ps/task:0"]
    assert "pinned to /job:ps/task:0" in found["problems"][0]


def test_a_flipped_bit_is_an_error(scorer, tmp_path):
    shutil.copytree(scorer, tmp_path / "copy")
    shard = next((tmp_path / "copy/variables").glob("*.data-*"))
    content = bytearray(shard.read_bytes())
    content[content.index(KERNEL.tobytes()) + 9] ^= 1
    shard.write_bytes(content)
    with pytest.raises(ExportError, match="checksum"):
        inspect_model(str(tmp_path / "copy"))


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public models are not beside the repository")
def test_every_public_model():
    with (PUBLIC / "MANIFEST.tsv").open() as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    for row in rows:
        found = inspect_model(str(PUBLIC / row["path"]))
        floats = [v for v in found["variables"] if v["dtype"] == "float32"]
        assert {
            "name": row["name"],
            "float_bytes": str(sum(4 * v["count"] for v in floats)),
            "optimizer_bytes": str(sum(v["bytes"] for v in floats if v["role"] == "optimizer")),
        }.items() <= row.items()
        assert found["servable"] == (row["loads_cpp"] == "yes"), row["name"]


@pytest.mark.parametrize("as_text", [False, True])
def test_a_tf1_checkpoint_shows_its_graph(tmp_path, as_text):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        tf.tanh(v1.get_variable("w", initializer=[1.0, 2.0]))
        session.run(v1.global_variables_initializer())
        (saver := v1.train.Saver()).save(session, str(tmp_path / "model"), write_meta_graph=False)
        saver.export_meta_graph(str(tmp_path / "model.meta"), as_text=as_text)
    assert inspect_model(str(tmp_path / "model"))["ops"]["Tanh"] == 1

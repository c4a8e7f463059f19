import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline import storage
from export_pipeline.inspection.difference import diff_models
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.savedmodel.interface import signature_changes
from tests.inspection.models import KERNEL, WORDS, classifier, save_function, save_scorer

PARTS = ("weights", "signatures", "graph", "ops", "assets")


def differing(diff):
    assert diff["same"] == (not any(diff[part] for part in PARTS))
    return [part for part in PARTS if diff[part]]


def checkpoint(prefix, **state):
    state = {k: tf.Variable(v) if isinstance(v, float | list) else v for k, v in state.items()}
    return tf.train.Checkpoint(**state).write(str(prefix))


def test_a_second_build_and_a_plain_export_are_the_same(scorer, scorer_samples, tmp_path):
    port_model(save_scorer(tmp_path / "again"), tmp_path / "export")
    assert differing(diff_models(scorer, str(tmp_path / "again"))) == []
    diff = diff_models(scorer, str(tmp_path / "export"), scorer_samples)
    assert (differing(diff), diff["compared"], diff["outputs"]["rows"]) == ([], 3, 2)


def test_a_changed_weight_with_its_size_and_its_effect(scorer, scorer_samples, tmp_path):
    kernel = KERNEL.copy()
    kernel[0, 0, 0] += 0.25
    diff = diff_models(scorer, save_scorer(tmp_path / "b", kernel=kernel), scorer_samples)
    assert (differing(diff), diff["changed"]) == (["weights"], ["layers/0/kernel"])
    [weight] = diff["weights"]
    assert (weight["changed_values"], weight["max_change"]) == (1, pytest.approx(0.25))
    assert weight["relative_change"] == pytest.approx(0.25 / np.linalg.norm(KERNEL))
    x = np.array([[1, 0, 0, 0], [0, 1, 2, 0]])
    old, new = (np.tanh(x @ k.reshape(4, -1)) * 12 + 0.5 for k in (KERNEL, kernel))
    ids, scores = diff["outputs"]["figures"]
    assert (ids["same"], scores["same"]) == (True, False)
    assert scores["error"] == pytest.approx(np.abs(new - old).max() / np.abs(old).max(), 1e-4)


@pytest.mark.parametrize(
    ("knobs", "parts", "words"),
    [
        ({"scale": 2.5}, ["graph"], "was 2.0, and is 2.5"),
        ({"activation": tf.sigmoid}, ["graph", "ops"], "it lost Tanh; it gained Sigmoid"),
        ({"swapped": True}, ["graph"], "wired another way"),
        ({"words": WORDS[::-1]}, ["assets"], "'words.txt', 'change': 'changed'"),
        ({"output": "value"}, ["signatures"], "output 'score' was removed"),
    ],
)
def test_each_change_beside_the_weights_is_seen(scorer, tmp_path, knobs, parts, words):
    diff = diff_models(scorer, save_scorer(tmp_path / "b", **knobs))
    assert differing(diff) == parts
    assert words in str(diff[parts[0]])
    assert diff["breaking"] == ("output" in knobs)


def test_a_missing_asset_that_the_other_model_never_had(scorer, tmp_path):
    damaged = shutil.copytree(scorer, tmp_path / "damaged")
    (damaged / "assets/words.txt").unlink()
    other = save_function(tmp_path / "other", tf.negative, tf.TensorSpec([1]))
    for diff in (diff_models(str(damaged), other), diff_models(other, str(damaged))):
        assert (diff["same"], diff["assets"]) == (False, [])
    assert [one["change"] for one in diff_models(scorer, str(damaged))["assets"]] == ["removed"]


def test_samples_that_b_rejects_are_a_difference(scorer, scorer_samples, tmp_path):
    narrower = save_scorer(tmp_path / "b", kernel=KERNEL[:, :2], output="value")
    diff = diff_models(scorer, narrower, scorer_samples)
    assert diff["weights"][0]["change"] == "shape"
    assert "not ['id', 'score']" in diff["outputs"]["failures"][0]


def signature(inputs=None, outputs=None, method="predict"):
    def ports(shapes):
        return {name: {"dtype": "float32", "shape": shape} for name, shape in shapes.items()}

    default = {"x": [None, 4], "y": [2]}
    given = {"inputs": ports(inputs or default), "outputs": ports(outputs or default)}
    return {"s": given | {"method": method}}


@pytest.mark.parametrize(
    ("new", "breaking"),
    [
        ({}, True),
        (signature() | {"other": signature()["s"]}, False),
        (signature(inputs={"x": [1, 4], "y": [2]}), True),
        (signature(inputs={"x": [None, None], "y": [2]}), False),
        (signature(inputs={"x": None, "y": [2]}), False),
        (signature(inputs={"x": [None, 4], "y": [2], "z": []}), True),
        (signature(inputs={"x": [None, 4]}), True),
        (signature(outputs={"x": [None, 4], "y": [2], "z": []}), False),
        (signature(outputs={"x": [None, 5], "y": [2]}), True),
        (signature(outputs={"x": [1, 4], "y": [2]}), False),
        (signature(outputs={"x": [None, 4], "y": [2, 1]}), True),
    ],
)
def test_what_breaks_clients(new, breaking):
    assert [change["breaking"] for change in signature_changes(signature(), new)] == [breaking]


def test_a_port_differs_by_its_rounding(scorer, tmp_path):
    port_model(scorer, tmp_path / "half", "float16")
    diff = diff_models(scorer, str(tmp_path / "half"))
    assert (differing(diff), diff["changed"]) == (["weights"], ["layers/0/kernel"])
    assert diff["weights"][0]["max_change"] == np.abs(KERNEL - KERNEL.astype(np.float16)).max()


def test_a_version_in_a_bucket(scorer, s3):
    storage.upload(Path(scorer), storage.join(s3, "scorer/1"))
    diff = diff_models(scorer, storage.join(s3, "scorer"))
    assert (diff["same"], diff["compared"], diff["b"]) == (True, 3, storage.join(s3, "scorer"))


def test_checkpoints(tmp_path):
    state = tf.train.Checkpoint(w=tf.Variable([1.0, np.nan]), step=tf.Variable(1))
    first, second = (state.save(str(tmp_path / "ckpt")) for _ in range(2))
    assert diff_models(first, second)["same"]
    a = checkpoint(tmp_path / "a", w=[1.0], old=[1.0], note=["a"], n=[1])
    b = checkpoint(tmp_path / "b", w=[1.0], new=[1.0], note=["b"], n=[1.0])
    diff = diff_models(a, b)
    assert (diff["changed"], diff["added"], diff["removed"]) == (["n", "note"], ["new"], ["old"])
    with pytest.raises(ExportError, match="no signature to run samples through"):
        diff_models(a, b, "rows.csv")


def test_optimizer_state_differs_but_is_no_changed_weight(tmp_path):
    w, adam = tf.Variable([1.0]), tf_keras.optimizers.legacy.Adam()
    slot = adam.add_slot(w, "m")
    a = checkpoint(tmp_path / "a", w=w, adam=adam)
    slot.assign([2.0])
    diff = diff_models(a, checkpoint(tmp_path / "b", w=w, adam=adam))
    assert (diff["same"], diff["only_dead_weight"], diff["changed"]) == (False, True, [])


def test_a_checkpoint_against_a_saved_model_under_a_wrapper(scorer, tmp_path):
    model = tf.train.Checkpoint(gain=tf.Variable(3.0), shift=tf.Variable(1.0))
    model.layers = [tf.train.Checkpoint(kernel=tf.Variable(KERNEL))]
    diff = diff_models(scorer, checkpoint(tmp_path / "ckpt", model=model))
    assert (diff["changed"], diff["compared"]) == (["shift"], 3)
    assert diff["not_compared"] == ["signatures", "graph", "ops", "assets"]


def test_the_order_of_a_mutable_table_is_no_difference(tmp_path):
    def save(name, keys, values):
        names = ["t/.ATTRIBUTES/table-keys", "t/.ATTRIBUTES/table-values"]
        prefix = str(tmp_path / name)
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=["", ""], tensors=[keys, values]
        )
        return prefix

    first = save("first", ["a", "b"], [1, 2])
    assert diff_models(first, save("shuffled", ["b", "a"], [2, 1]))["same"]
    assert not diff_models(first, save("crossed", ["b", "a"], [1, 2]))["same"]


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
@pytest.mark.parametrize(("library", "suffix"), [(keras, "keras"), (tf_keras, "h5")])
def test_keras_files(tmp_path, library, suffix):
    a, b, c = (str(tmp_path / f"{name}.{suffix}") for name in "abc")
    classifier(library).save(a)
    classifier(library).save(b)
    classifier(library, "tanh").save(c)
    assert differing(diff_models(a, b)) == []
    diff = diff_models(a, c)
    assert differing(diff) == ["graph"]
    assert diff["graph"][0].endswith('activation was "relu", and is "tanh".')


def test_a_keras_file_against_a_saved_model(tmp_path):
    model = classifier()
    model.save(tmp_path / "a.keras")
    model.layers[-1].bias.assign_add([0, 0, 1])
    model.export(tmp_path / "b", verbose=False)
    np.savez(tmp_path / "rows.npz", x=np.ones((3, 4), np.float32))
    diff = diff_models(*(str(tmp_path / name) for name in ("a.keras", "b", "rows.npz")))
    assert [weight["name"] for weight in diff["weights"]] == ["head/bias"]
    assert not diff["breaking"]
    assert not diff["outputs"]["same"]

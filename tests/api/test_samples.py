import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from export_pipeline.api import samples as module
from export_pipeline.transforms.errors import UsageError
from export_pipeline.transforms.samples.formats import open_table

X, Y = np.arange(8.0).reshape(4, 2), np.array([0, 1, 1, 0])
ONE = {"x": tf.TensorSpec([None, 2])}
TWO = ONE | {"w": tf.TensorSpec([None])}
slices = tf.data.Dataset.from_tensor_slices


def written(folder, samples, inputs=ONE, label=None):
    keys = module.write_samples(samples, label, lambda _: inputs, folder)
    table = open_table(keys["samples"])
    rows = [row.values for row in table.rows(table.columns)]
    columns = {name: [np.asarray(row[name], object).tolist() for row in rows] for name in rows[0]}
    return columns, keys["label"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: (X, Y),
        lambda: (X.tolist(), tf.constant(Y), np.ones(4)),
        lambda: slices((X, Y)),
        lambda: slices((X, Y)).batch(3),
        lambda: slices((X, Y)).batch(2, drop_remainder=True),
        lambda: slices((X, {"head": Y})).batch(3),
    ],
)
def test_rows_with_labels(tmp_path, make):
    assert written(tmp_path, make()) == ({"label": Y.tolist(), "arr_0": X.tolist()}, "label")


@pytest.mark.parametrize("make", [lambda: X, lambda: slices(X), lambda: slices(X).batch(2, True)])
def test_rows_alone(tmp_path, make):
    assert written(tmp_path, make()) == ({"arr_0": X.tolist()}, None)


@pytest.mark.parametrize(
    "make", [lambda: [X, Y], lambda: slices(((X, Y),)).batch(3), lambda: {"x": X, "w": Y}]
)
def test_several_inputs(tmp_path, make):
    assert written(tmp_path, make(), TWO) == ({"x": X.tolist(), "w": Y.tolist()}, None)


def test_text_and_rows_of_several_lengths_stay_whole(tmp_path):
    ids = tf.data.Dataset.range(1, 4).map(lambda n: {"ids": tf.range(n), "text": b"a\0"})
    columns, _ = written(tmp_path, ids.padded_batch(2))
    assert columns == {"ids": [[0, 0], [0, 1], [0, 1, 2]], "text": [b"a\0"] * 3}
    frame = pd.DataFrame({"city": ["Köln", None], "fare": [1.5, 2.0]})
    assert written(tmp_path, frame)[0] == {"city": ["Köln", None], "fare": [1.5, 2.0]}


def test_samples_by_signature(tmp_path):
    keys = module.write_samples({"a": {"x": X}, "b": "rows.csv"}, None, lambda _: ONE, tmp_path)
    assert keys["samples"]["b"] == "rows.csv"
    assert np.array_equal(np.load(keys["samples"]["a"])["x"], X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"x": X, "y": Y[:3]}, "'x' has 4 rows, 'y' has 3 rows"),
        (lambda: (X, Y[:3]), "differ in length"),
        (lambda: slices(X).repeat(), "never ends"),
        (lambda: slices(X).repeat().filter(lambda _: True), "over the limit of 10 rows"),
        (lambda: slices(X).take(0), "is empty"),
        (lambda: 3, "not an array"),
        (lambda: slices({"r": tf.ragged.constant([[1], [2, 3]])}).batch(2), "'r' is not an array"),
        (lambda: {"x": np.array([object()])}, "neither numbers nor text"),
    ],
)
def test_bad_samples(tmp_path, monkeypatch, make, message):
    monkeypatch.setattr(module, "MAX_ROWS", 10)
    with pytest.raises(UsageError, match=message):
        written(tmp_path, make())

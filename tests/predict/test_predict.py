import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.predict import job, spool
from export_pipeline.predict.launch import PredictRequest, predict_file
from export_pipeline.transforms import predict
from export_pipeline.transforms.errors import ExportError, UsageError
from tests.cli import command


class Model(tf.Module):
    def __init__(self):
        self.total = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([None], name="x")])
    def root(self, x):
        tf.debugging.assert_non_negative(x, "x is negative")
        return {
            "root": tf.sqrt(x),
            "pair": tf.stack([x, 1 / x], 1),
            "text": tf.as_string(x, precision=0),
        }

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")])
    def lengths(self, text):
        return {"length": tf.strings.length(text), "classes": tf.constant([b"a", b"\xff"])}

    @tf.function(input_signature=[tf.TensorSpec([1], name="x")])
    def running(self, x):
        return {"total": self.total.assign_add(x[0])[None]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("model"), Model()
    signatures = {"serving_default": model.root, "lengths": model.lengths, "running": model.running}
    tf.saved_model.save(model, str(folder / "3"), signatures)
    return folder


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def in_process(saved, folder, name, content, **options):
    (folder / name).write_text(content)
    job.run(PredictRequest(str(saved), str(folder / name), "", **options), folder, str(folder))
    return lines_of(folder / "output")


def test_a_label_is_left_out_of_the_columns_that_make_up_an_input(tmp_path):
    add = tf.function(lambda x: tf.reduce_sum(x, 1), input_signature=[tf.TensorSpec([None, 2])])
    tf.saved_model.save(tf.Module(), str(tmp_path / "m"), add)
    rows = (tmp_path / "m", tmp_path, "in.csv", "a,y,b\n1,100,2\n")

    with pytest.raises(ExportError, match="is a label"):
        in_process(*rows)
    assert in_process(*rows, label="y") == [{"output_0": 3.0}]


def test_text_in_a_named_encoding_is_answered_row_for_row(saved, tmp_path):
    (file := tmp_path / "in.csv").write_bytes('text\nда\n""\nNA\n'.encode("cp1251"))
    request = PredictRequest(str(saved), str(file), "", "lengths", encoding="cp1251")

    job.run(request, tmp_path, str(tmp_path))

    assert [answer["length"] for answer in lines_of(tmp_path / "output")] == [4, 0, 2]


def test_the_command_answers_in_order_and_reports_rejected_rows_by_line(saved, tmp_path):
    cells = [str(n * n) for n in range(10_000)]
    cells[3], cells[5000], cells[9000] = "-1", "many", "1,2"
    (tmp_path / "in.csv").write_text("id,x\n\n" + "".join(f"0,{cell}\n" for cell in cells))

    done = command("predict", saved, "in.csv", "out/o.jsonl", "--json", cwd=tmp_path, expect=1)

    answers = lines_of(tmp_path / "out/o.jsonl")
    assert answers[0] == {"pair": [0, None], "root": 0, "text": "0"}
    assert answers[10] == {"pair": [100, 0.01], "root": 10, "text": "100"}
    wanted = [None if n in (3, 5000, 9000) else pytest.approx(n) for n in range(10_000)]
    assert [answer.get("root") for answer in answers] == wanted
    assert [answer["line"] for answer in answers if "error" in answer] == [6, 5003, 9003]
    assert (done.json["rows"], done.json["rejected"]) == (10_000, 3)
    assert "in.csv, line 6: " in done.stderr
    assert "x is negative" in done.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["o.jsonl"]


def test_an_output_without_a_batch_axis_is_given_whole_for_each_line_of_text(saved, tmp_path):
    answers = in_process(saved, tmp_path, "a.txt", "\nthree\n", signature="lengths")

    assert answers == [{"length": n, "classes": ["a", {"b64": "/w=="}]} for n in (0, 5)]


def test_a_model_with_state_sees_the_rows_in_order(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_ROWS_IN_A_PIECE", 2)
    answers = in_process(saved, tmp_path, "a.json", str(list(range(20))), signature="running")

    assert [answer["total"] for answer in answers] == np.cumsum(range(20)).tolist()


def test_a_keras_file_answers_columns_of_numbers(tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(3.0)]).save(tmp_path / "m.keras")
    answers = in_process(tmp_path / "m.keras", tmp_path, "a.csv", "a;b\n0,5;2\n")

    assert answers == [{"output_0": [1.5, 6]}]


def test_what_cannot_be_answered_at_all_is_an_error(saved, tmp_path):
    with pytest.raises(ExportError, match="no column for the input 'x'"):
        in_process(saved, tmp_path, "a.csv", "y,z\n1,2\n")
    with pytest.raises(UsageError, match="Did you mean 'lengths'"):
        in_process(saved, tmp_path, "a.txt", "a", signature="length")
    with pytest.raises(UsageError, match="is the input"):
        predict_file(PredictRequest(str(saved), str(tmp_path / "a.txt"), str(tmp_path / "a.txt")))


X = np.arange(1, 11, dtype=np.float32)


def batches(data):
    return tf.data.Dataset.from_tensor_slices(data).batch(4)


@pytest.mark.parametrize(
    "data", [X, (X, X), (X, X, X), {"x": X, "label": X}, ({"x": X}, X)], ids=range(5)
)
def test_in_process_batches_are_joined_with_or_without_labels(saved, data):
    for model in (saved / "3", Model().root):
        np.testing.assert_allclose(predict(model, batches(data))["root"], np.sqrt(X), rtol=1e-6)


@pytest.mark.parametrize(
    "data", [(X, 2 * X), ((X, 2 * X), X), {"b": 2 * X, "a": X, "y": X}], ids=range(3)
)
def test_in_process_keras_models_run_in_inference_mode(data):
    a, b = keras.Input((), name="a"), keras.Input((), name="b")
    model = keras.Model([a, b], [keras.layers.Dropout(0.9)(b - a), a + b])

    assert [part.tolist() for part in predict(model, batches(data))] == [
        X.tolist(),
        (3 * X).tolist(),
    ]


def test_in_process_an_empty_dataset_is_refused():
    with pytest.raises(ExportError, match="empty"):
        predict(Model().root, batches(X).take(0))

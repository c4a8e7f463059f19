import csv
import gzip
import json
import subprocess
import sys
import tracemalloc

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from export_pipeline import storage
from export_pipeline.predict import job, spool
from export_pipeline.predict.earlier import mark
from export_pipeline.predict.launch import PredictRequest, predict_file
from export_pipeline.storage.schemes import backend_for
from export_pipeline.transforms import predict
from export_pipeline.transforms.errors import ExportError, UsageError
from tests.cli import command
from tests.servers import minio, s3  # noqa: F401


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
    assert in_process(*rows, keep=["y"]) == [{"y": "100", "output_0": 3.0}]


def test_text_in_a_named_encoding_is_answered_row_for_row(saved, tmp_path):
    (file := tmp_path / "in.csv").write_bytes('text\nда\n""\nNA\n'.encode("cp1251"))
    request = PredictRequest(str(saved), str(file), "", "lengths", encoding="cp1251")

    job.run(request, tmp_path, str(tmp_path))

    assert [answer["length"] for answer in lines_of(tmp_path / "output")] == [4, 0, 2]


def test_the_command_answers_in_order_and_reports_rejected_rows_by_line(saved, tmp_path):
    cells = [str(n * n) for n in range(10_000)]
    cells[3], cells[5000], cells[9000] = "-1", "many", "1,2"
    (tmp_path / "in.csv").write_text("id,x\n\n" + "".join(f"0,{cell}\n" for cell in cells))

    killed = "import os, sys; from export_pipeline.versions.scratch import private_folder as p\n"
    killed += "with p(sys.argv[1]) as folder: (folder / 'rows').touch(), os._exit(0)"
    subprocess.run([sys.executable, "-c", killed, tmp_path / "out"], check=True)
    assert list(tmp_path.glob("out/.*/*/rows"))

    words = ("predict", saved, "in.csv", "out/o.jsonl", "--json", "--keep=id")
    done = command(*words, cwd=tmp_path, expect=1)

    answers = lines_of(tmp_path / "out/o.jsonl")
    assert answers[0] == {"id": "0", "pair": [0, None], "root": 0, "text": "0"}
    assert answers[10] == {"id": "0", "pair": [100, 0.01], "root": 10, "text": "100"}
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


ORDERS = 'order,note,x\n007,=1+1,4\n008,"a,\rb",-1\n009,-5,0\n'


def written(saved, folder, output, rows="in.csv", **options):
    if not (folder / rows).exists():
        (folder / rows).write_bytes(ORDERS.encode())
    request = PredictRequest(str(saved), str(folder / rows), str(folder / output), **options)
    job.run(request, folder, str(folder))
    return (folder / "output").replace(folder / output)


def test_csv_has_kept_columns_first_and_no_formula(saved, tmp_path):
    for _ in range(2):  # The second run knows the first's answers.
        file = written(saved, tmp_path, "a.csv.gz", keep=["order", "line=note"])
    with gzip.open(file, "rt", newline="") as stream:
        header, first, rejected, last = csv.reader(stream)

    assert header == ["order", "line", "pair_0", "pair_1", "root", "text", "_error", "_line"]
    assert first == ["007", "'=1+1", "4.0", "0.25", "2.0", "4", "", ""]
    assert (rejected[:6], rejected[7]) == (["008", "a,\rb", "", "", "", ""], "3")
    assert last == ["009", "-5", "0.0", "inf", "0.0", "0", "", ""]


def test_parquet_and_tfrecord_hold_the_outputs_in_their_types(saved, tmp_path):
    table = pq.read_table(written(saved, tmp_path, "a.parquet", keep=["note"]))
    file = written(saved, tmp_path, "a.tfrecord", keep=["note"])
    first, rejected, _ = (
        tf.train.Example.FromString(record.numpy()).features.feature
        for record in tf.data.TFRecordDataset(str(file))
    )

    assert table.column_names == ["note", "pair", "root", "text", "error", "line"]
    assert table["pair"].to_pylist() == [[4, 0.25], None, [0, np.inf]]
    assert (table["root"].type, table["text"][0].as_py()) == (pa.float32(), "4")
    assert table["line"].to_pylist() == [None, 3, None]
    assert first["note"].bytes_list.value == [b"=1+1"]
    assert first["pair"].float_list.value == [4, 0.25]
    assert set(rejected) == {"note", "error", "line"}


def test_kept_columns_keep_their_types(saved, tmp_path):
    given = pa.table({"id": [2**62 + 1, None], "p": np.float32([0.1, 1]), "x": [1.0, 4.0]})
    given = given.append_column("day", pa.array([1, 2], pa.date32()))
    pq.write_table(given, tmp_path / "in.parquet")
    keep = {"rows": "in.parquet", "keep": given.column_names}
    (tmp_path / "in.jsonl").write_text('{"x": 1, "a": 1, "b": 1}\n{"x": -1, "a": 2.5, "b": "z"}')

    assert pq.read_table(written(saved, tmp_path, "a.parquet", **keep)).select(range(4)) == given
    first = written(saved, tmp_path, "a.csv", **keep).read_text().split()[1]
    assert first.startswith(f"{2**62 + 1},0.1,1.0,1970-01-02,")
    mixed = pq.read_table(written(saved, tmp_path, "b.parquet", "in.jsonl", keep=["a", "b"]))
    assert mixed.select(["a", "b"]).to_pydict() == {"a": [1, 2.5], "b": ["1", "z"]}


@pytest.mark.parametrize(
    ("word", "message"), [("ordre", "Did you mean 'order'"), ("root=x", "'root' already")]
)
def test_a_column_that_cannot_be_kept_is_named(saved, tmp_path, word, message):
    with pytest.raises(UsageError, match=message):
        written(saved, tmp_path, "a.csv", keep=[word])


def test_rows_whose_answers_differ_in_shape(tmp_path):
    spec = [tf.TensorSpec([None], tf.string, "note")]
    split = tf.function(lambda x: tf.strings.bytes_split(x).values, input_signature=spec)
    tf.saved_model.save(tf.Module(), str(tmp_path / "m"), split)
    (tmp_path / "in.txt").write_text("abc\n\nd\nef\n" + "g" * 9)
    wanted = [["a", "b", "c"], [], ["d"], ["e", "f"], ["g"] * 9]

    table = pq.read_table(written(tmp_path / "m", tmp_path, "a.parquet", "in.txt"))
    lines = written(tmp_path / "m", tmp_path, "a.tsv", "in.txt").read_text().splitlines()

    assert table["output_0"].to_pylist() == wanted
    assert json.loads(next(csv.reader([lines[1]], delimiter="\t"))[0]) == wanted[0]


@pytest.mark.slow
def test_a_bucket_gets_the_answers_and_nothing_else(saved, tmp_path, s3):  # noqa: F811
    (tmp_path / "in.csv").write_text("id,x\n01,4\n")
    predict_file(PredictRequest(str(saved), str(tmp_path / "in.csv"), f"{s3}/a.csv", keep=["id"]))

    assert storage.read_bytes(f"{s3}/a.csv").split()[1] == b"01,4.0,0.25,2.0,4"
    assert list(backend_for(s3).children(s3)) == ["a.csv"]


def test_wide_answers_are_never_all_in_memory(tmp_path, monkeypatch):
    spec = [tf.TensorSpec([None], name="x")]
    wide = tf.function(lambda x: tf.tile(x[:, None], [1, 10_000]), input_signature=spec)
    tf.saved_model.save(tf.Module(), str(tmp_path / "m"), wide)
    np.save(tmp_path / "in.npy", np.arange(1000))
    monkeypatch.setattr("export_pipeline.predict.answers._ANSWER_BYTES_IN_A_BATCH", 1 << 19)
    monkeypatch.setattr(spool, "_BYTES_IN_A_PIECE", 1 << 19)
    written(tmp_path / "m", tmp_path, "a.parquet")  # So that imports are not counted.

    tracemalloc.start()
    file = written(tmp_path / "m", tmp_path, "b.parquet", "in.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 20e6  # The answers take 40 MB.
    assert pq.read_metadata(file).num_rows == 1000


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


@pytest.mark.parametrize(("column", "cell"), [("x", "4"), ("order", "007")])
def test_labelled_rows_are_not_taken_for_answers(saved, tmp_path, column, cell):
    (tmp_path / "probe").touch()
    if not mark(tmp_path / "probe"):
        pytest.skip("this disk keeps no extended attributes")
    options = {"signature": "running", "keep": [column]}
    for _ in range(2):
        file = written(saved, tmp_path, "a.csv", **options)
    file.write_text(labelled := f"{column},total\n{cell},5\n")

    with pytest.raises(UsageError, match="--force"):
        written(saved, tmp_path, "a.csv", **options)
    assert file.read_text() == labelled


def test_a_checkpoints_prefix_is_told_from_a_missing_path(tmp_path):
    prefix = tf.train.Checkpoint(w=tf.Variable(1.0)).write(str(tmp_path / "ckpt"))
    (rows := tmp_path / "rows.csv").write_text("x\n1\n")
    with pytest.raises(UsageError, match="is a checkpoint, which has no signature"):
        predict_file(PredictRequest(prefix, str(rows), str(tmp_path / "out.jsonl")))

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from export_pipeline import ExportError, Publish, export, run
from export_pipeline.config.document import parse
from export_pipeline.inspection.document import inspect_model
from export_pipeline.report.markdown import summary_of
from export_pipeline.report.summary import Run
from tests.cli import command
from tests.pipeline.project import answer

SPEC = [tf.TensorSpec([None], name="x")]


def test_a_live_model_is_published_as_it_is_now(tmp_path):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    dense = keras.layers.Dense(1, use_bias=False)
    model = keras.Sequential([keras.Input((1,), name="x"), dense, Twice()])
    x = np.linspace(-1, 1, 40, dtype="f4")[:, None]

    def again(weight):
        dense.kernel.assign([[weight]])
        return export(model, tmp_path / "m", samples=(x, 3 * x), depends_on=[])

    first, same, other = again(1.5), again(1.5), again(1.5001)
    assert [first.status, same.status, other.status] == ["published", "unchanged", "published"]
    (y,) = tf.saved_model.load(first.path).signatures["serving_default"](x=[[1.0]]).values()
    assert y.numpy().item() == 3
    manifest = (tmp_path / "m/1/assets.extra/export.json").read_text()
    assert json.loads(manifest)["gate"]["inputs"] == "samples"


def test_metadata_is_published_and_shown_and_decides_nothing(tmp_path):
    serve = tf.function(lambda x: 2 * x, input_signature=SPEC)
    notes = {"commit": "<b>@ab12", "loss": np.float32(0.5), "tags": ("a", 1)}
    plain = {"commit": "<b>@ab12", "loss": 0.5, "tags": ["a", 1]}
    first = export(serve, tmp_path / "m", metadata=notes, report=tmp_path / "r.html")
    again = export(serve, tmp_path / "m", metadata={"commit": "cd34"})

    assert json.loads((tmp_path / "m/1/assets.extra/export.json").read_text())["metadata"] == plain
    assert (again.status, again.notes["metadata"]) == ("unchanged", plain)
    assert inspect_model(str(tmp_path / "m"))["metadata"] == plain
    assert "commit: &lt;b&gt;@ab12" in (tmp_path / "r.html").read_text()
    assert "<code>commit: &#60;b&#62;&#64;ab12</code>" in summary_of(Run([first.to_json()]))
    assert command("versions", tmp_path / "m", "--json").json["versions"][0]["metadata"] == plain


def test_metadata_in_yaml_is_never_respelled():
    notes = parse("{a: 7, b: 0.5, c: 12e4567, d: 1.10, e: 007, f: no, 1: true}", "x", "metadata")
    assert list(notes.values()) == [7, 0.5, "12e4567", "1.10", "007", "no", True]


def test_a_model_with_state_is_left_as_it_was(tmp_path):
    calls = tf.Variable(5.0)
    seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    seen.insert(tf.constant([7], tf.int64), [1.0])

    @tf.function(input_signature=SPEC)
    def serve(x):
        seen.insert(tf.cast([calls], tf.int64), [2.0])
        return x * calls.assign_add(1.0)

    assert answer(export(serve, tmp_path / "m").path) == 6.0
    assert calls.numpy() == 5.0
    assert [part.numpy().tolist() for part in seen.export()] == [[7], [1.0]]


def test_weight_steps_leave_the_live_model_alone(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(9.0)
    module.serve = tf.function(lambda x: x * module.w, input_signature=SPEC)
    stored = tf.train.Checkpoint(module).write(str(tmp_path / "stored"))
    module.w.assign(2.0)
    steps = [{"restore": {"from": stored}}]
    result = export(lambda: module, tmp_path / "m", format="checkpoint", weights=steps)
    assert tf.train.load_variable(result.path, "w/.ATTRIBUTES/VARIABLE_VALUE") == 9.0
    assert module.w.numpy() == 2.0


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (np.ones(3), {}, "ndarray object cannot be traced"),
        (lambda: None, {}, "returned None"),
        (lambda x: x, {}, "takes 'x'"),
        (tf.function(lambda x: x), {}, "no input signature"),
        (tf.Module(), {"args": {"a": 1}}, "is a model already"),
        (tf.Module(), {"samples": np.ones(3), "label": np.ones(3)}, r"samples=\(x, y\)"),
        (tf.Module(), {"precison": "int8"}, "unknown key"),
        (tf.Module(), {"metadata": {"log": "x" * 70_000}}, "limit of 64 KiB"),
    ],
)
def test_what_cannot_be_traced_is_explained(tmp_path, source, settings, message):
    with pytest.raises(ExportError, match=message):
        export(source, tmp_path / "m", **settings)
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_column_is_told_of_without_our_files(tmp_path):
    serve = tf.function(lambda x: x, input_signature=SPEC)
    with pytest.raises(ExportError, match=r"^`samples` has no column for the label 'z'"):
        export(serve, tmp_path / "m", samples={"x": [1.0], "y": [1.0]}, label="z")


def test_a_report_holds_no_argument_of_a_builder_in_memory(tmp_path):
    def build(token):
        raise PermissionError(f"{token} has expired")

    with pytest.raises(ExportError, match="hunter2 has expired"):
        export(build, tmp_path / "m", args={"token": "hunter2"}, report=tmp_path / "report.html")
    assert "[withheld] has expired" in (tmp_path / "report.html").read_text()


def test_metadata_takes_the_value_of_a_tensor(tmp_path):
    notes = {"step": keras.Variable(7, dtype="int32"), "loss": tf.constant(0.5)}
    result = export(tf.Module(), tmp_path / "m", metadata=notes, dry_run=True)
    assert result.notes["metadata"] == {"step": 7, "loss": 0.5}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: export("model.keras", None), "`model_dir` must be a path.* not NoneType"),
        (lambda: export("serving/m", tf.Module()), "`model_dir` must be a path.* not Module"),
        (lambda: export("model.keras", "m", report=True), "`report` must be a path.* not bool"),
        (lambda: run({"exports": []}), "`config` must be a path.* not dict"),
        (lambda: Publish(b"serving/m"), "`model_dir` must be a path.* not bytes"),
    ],
)
def test_an_argument_that_is_no_path_is_named(call, words):
    with pytest.raises(ExportError, match=words):
        call()

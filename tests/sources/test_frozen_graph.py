"""Frozen graphs, through the stages and the commands that read models."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.inspection.difference import diff_models
from export_pipeline.inspection.document import inspect_model
from export_pipeline.stages.port import port
from export_pipeline.stages.verify import verify
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.sources.test_trace_stage import run, tensors
from tests.tracing.answers import assert_answers
from tests.tracing.cases import DEFAULT, v1

ONES = {"x": [[1.0] * 64]}


def frozen(file, more=lambda x: None, weight=0.5):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 64], "x")
        v1.placeholder(tf.int32, name="labels")
        keep = v1.placeholder_with_default(1.0, [], "keep")
        tf.multiply(x @ np.full((64, 32), weight, np.float32), keep, name="y")
        more(x)
    proto = graph.as_graph_def()
    file.write_bytes(f"# A note\n{proto}".encode() if file.suffix else proto.SerializeToString())
    return file


@pytest.mark.parametrize("name", ["binary", "text.pbtxt"])
def test_one_end_needs_no_names_and_its_constants_are_ported(tmp_path, name):
    work = run(tmp_path, frozen(tmp_path / name), port, verify, precision="float16")

    assert_answers(work.result, [(DEFAULT, ONES, {"y": [[32.0] * 32]})])
    (weight,) = SavedModel(work.result).checkpoint.tensors.values()
    assert weight.stored_dtype == tf.float16


def test_several_ends_are_inspected_but_have_to_be_named(tmp_path):
    file = frozen(tmp_path / "g", lambda x: tf.reduce_sum(x, 1, name="sum"))

    outputs = inspect_model(str(file))["signatures"][DEFAULT]["outputs"]
    assert {name: one["shape"] for name, one in outputs.items()} == {"y": [None, 32], "sum": [None]}
    with pytest.raises(ExportError, match=r'has 2 ends.*"outputs": \{"y": "y:0", "sum": "sum:0"'):
        run(tmp_path, file)
    work = run(tmp_path, file, signatures=tensors({"x": "x"}, "sum"))
    assert_answers(work.traced, [(DEFAULT, ONES, {"y": [64.0]})])


def test_its_tables_are_filled(tmp_path):
    def look_up(_):
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), 0)
        tf.identity(table.lookup(v1.placeholder(tf.string, [None], "word")), "id")

    work = run(tmp_path, frozen(tmp_path / "g", look_up), signatures=tensors({"w": "word"}, "id"))
    assert_answers(work.traced, [(DEFAULT, {"w": [b"a", b"b"]}, {"y": [7, 0]})])


def test_one_that_is_not_frozen_or_not_whole_is_refused(tmp_path):
    file = frozen(tmp_path / "g", lambda x: tf.add(x, v1.Variable(1.0, name="bias"), "z"))
    with pytest.raises(ExportError, match="is not frozen: it holds no values for 'bias'"):
        run(tmp_path, file, signatures=tensors({"x": "x"}, "z"))
    file.write_bytes(file.read_bytes()[:4000])
    with pytest.raises(ExportError, match="cut short"):
        run(tmp_path, file)


def test_diff_sees_its_weights_also_in_an_archive(tmp_path):
    (tmp_path / "a").mkdir()
    a, b = frozen(tmp_path / "a/g"), frozen(tmp_path / "b", weight=0.25)
    packed = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path / "a")
    np.savez(rows := tmp_path / "rows.npz", **ONES)

    same = diff_models(str(a), packed, str(rows))
    assert (same["same"], same["b"], same["outputs"]["rows"]) == (True, packed, 1)
    assert not diff_models(str(b), packed)["same"]

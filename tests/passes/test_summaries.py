"""Stripping removes summary writes, from builders and from SavedModels."""

import shutil

import pytest
import tensorflow as tf

from export_pipeline.stages.port import port
from export_pipeline.stages.verify import verify
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.tracing.module import trace_and_update_module
from tests.sources.test_trace_stage import run
from tests.tracing.answers import assert_answers
from tests.tracing.cases import DEFAULT, X, serving

CALLS = [(DEFAULT, {"x": [3.0]}, {"output_0": [6.0]})]


def logging(logs, trackable=False):
    module = tf.Module()
    module.step = tf.Variable(0, dtype=tf.int64)
    module.writer = tf.summary.create_file_writer(logs, experimental_trackable=trackable)

    @serving(X)
    def serve(x):
        with module.writer.as_default():
            if tf.size(x) > 0:
                tf.summary.write("mean", tf.reduce_mean(x), step=module.step.assign_add(1))
        return x * 2

    module.serve = serve
    return module


def assert_stripped(work, logs):
    assert "WriteSummary" in [dropped["op"] for dropped in work.notes["stripped"]]
    assert bytes(logs) not in (work.result / "saved_model.pb").read_bytes()
    assert not any(b"mean" in file.read_bytes() for file in logs.glob("*"))
    shutil.rmtree(logs, ignore_errors=True)
    assert_answers(work.result, CALLS)
    assert not logs.exists()


def test_a_builders_writes_go_and_are_never_run(tmp_path):
    source, args = f"{__name__}:logging", {"logs": str(tmp_path / "logs")}

    with pytest.raises(ExportError, match="strip_control_dependencies"):
        run(tmp_path, source, args=args)
    work = run(tmp_path, source, port, verify, args=args, strip_control_dependencies=True)

    assert_stripped(work, tmp_path / "logs")


def test_a_saved_model_no_longer_opens_its_writer(tmp_path):
    module = logging(str(tmp_path / "logs"), trackable=True)
    tf.saved_model.save(module, tmp_path / "source", module.serve)

    with pytest.raises(ExportError, match="strip_control_dependencies"):
        run(tmp_path, tmp_path / "source", port)
    work = run(tmp_path, tmp_path / "source", port, verify, strip_control_dependencies=True)

    assert_stripped(work, tmp_path / "logs")


def test_a_module_can_be_saved_without_them(tmp_path):
    module, original = tf.Module(), logging(str(tmp_path / "logs"))

    serve = trace_and_update_module(module, original.serve, "serve", True)

    tf.saved_model.save(module, tmp_path / "saved", serve)
    assert_answers(tmp_path / "saved", CALLS)

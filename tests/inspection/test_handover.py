"""The request that `inspect` and the report hand over, pasted into a real shell."""

import base64
import json
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.inspection.document import inspect_model
from export_pipeline.inspection.requests import try_model
from export_pipeline.transforms.runtime.rest import answer_text
from export_pipeline.transforms.runtime.warmup import write_warmup
from tests.inspection.models import save_function

MAIN = "serving_default"


def pasted(command, folder):
    """What curl is given when the command is pasted into a shell: the URL and the body."""
    curl = 'curl() { echo "$1"; if [ "$3" = @- ]; then cat; else printf %s "$3"; fi; }\n'
    done = subprocess.run(["sh", "-c", curl + command], cwd=folder, capture_output=True, check=True)
    url, _, body = done.stdout.decode().partition("\n")
    return url, json.loads(body)


def exchange(folder):
    """The inputs as pasted, the outputs to expect, and all that is said of the signature."""
    tried = try_model(folder)["signatures"][MAIN]
    return pasted(tried["curl"], folder)[1]["inputs"], json.loads(tried["answer"])["outputs"], tried


@pytest.mark.parametrize("width", [2, 500])
def test_the_request_is_safe_to_paste(tmp_path, width):
    name = "a'; touch x; '$(touch x)`touch x`\"\\\n\x1b[2J!😀"
    folder = tmp_path / "$(touch x) it's" / "7"
    specs = tf.TensorSpec([None, 3, width], name="x"), tf.TensorSpec([], tf.bool, name="on")
    save_function(folder, lambda x, on: tf.where(on, x, 1.0), *specs, name=name)
    command = inspect_model(str(folder.parent))["signatures"][name]["curl"]
    url, body = pasted(command, tmp_path)
    assert url == "http://localhost:8501/v1/models/%24%28touch%20x%29%20it%27s:predict"
    assert body == {"signature_name": name, "inputs": {"on": True, "x": [[[1] * width] * 3]}}
    assert command.isprintable()
    assert not (tmp_path / "x").exists()


def test_the_request_for_examples_is_one_that_the_model_takes(tmp_path):
    features = {
        "age": tf.io.FixedLenFeature([2], tf.int64),
        "town": tf.io.FixedLenFeature([], "string"),
    }
    spec = tf.TensorSpec([None], tf.string, name="examples")
    folder = save_function(tmp_path / "m", lambda rows: tf.io.parse_example(rows, features), spec)
    inputs, outputs, _ = exchange(folder)
    rows = [base64.b64decode(row["b64"]) for row in inputs["examples"]]
    assert tf.io.parse_example(rows, features)["age"].numpy().tolist() == [[1, 1]]
    assert outputs == {"age": [[1, 1]], "town": ["text"]}


@pytest.mark.parametrize("dtype", ["float16", "uint16"])
def test_no_request_is_offered_for_what_rest_cannot_carry(tmp_path, dtype):
    folder = save_function(tmp_path / "m", tf.identity, tf.TensorSpec([1], dtype, name="x"))
    for found in (inspect_model(folder), try_model(folder)):
        assert found["signatures"][MAIN]["curl"] is None
        assert dtype in found["signatures"][MAIN]["why_no_curl"]


def test_sizes_and_values_are_those_that_the_model_accepts(tmp_path):
    def serve(x, number):
        return tf.reduce_sum(tf.reshape(x, [-1, 32, 32])) + tf.strings.to_number(number)

    specs = tf.TensorSpec([None, None, None], name="x"), tf.TensorSpec([None], "string", "number")
    inputs, outputs, tried = exchange(save_function(tmp_path / "m", serve, *specs))
    assert outputs == pytest.approx(serve(np.float32(inputs["x"]), inputs["number"]).numpy())
    assert len(tried["curl"]) < 300
    low, high = tried["latency"]["range"]
    assert 0 < low <= tried["latency"]["ms"] <= high
    assert not tried["varies"]


def test_warm_up_requests_lend_their_shapes_and_never_their_values(tmp_path):
    folder = save_function(tmp_path / "m", lambda x: x / 4, tf.TensorSpec([None, None], name="x"))
    write_warmup(tmp_path / "m", {MAIN: {"x": np.float32([[7, 8, 9]])}})
    assert exchange(folder)[:2] == ({"x": [[1, 1, 1]]}, [[0.25] * 3])
    write_warmup(tmp_path / "m", {MAIN: {"x": np.float64([[7]])}})
    assert "warm-up requests stop the load" in try_model(folder)["problem"]


def test_the_answer_of_a_model_with_state_is_that_of_a_new_server(tmp_path):
    total = tf.Variable(10.0)
    spec = tf.TensorSpec([], name="x")
    inputs, outputs, tried = exchange(
        save_function(tmp_path / "m", lambda x: total.assign_add(x), spec, v=total)
    )
    assert (inputs, outputs, tried["varies"]) == ({"x": 1}, 11, True)


def test_a_request_that_the_model_rejects_is_never_offered(tmp_path):
    spec = tf.TensorSpec([], tf.string, name="sound")
    folder = save_function(tmp_path / "m", lambda sound: tf.audio.decode_wav(sound)[0], spec)
    tried = try_model(folder)["signatures"][MAIN]
    assert tried["curl"] is None
    assert "No made-up request works" in tried["why_no_curl"]


def test_answers_are_written_as_the_server_writes_them():
    outputs = {"a_bytes": np.array([b"hi"], object), "b": np.array("é".encode(), object)}
    outputs |= {"c": np.float32([0.1, np.nan]), "d": np.array([True])}
    assert answer_text(outputs) == (
        '{"outputs": {"a_bytes": [{"b64": "aGk="}], "b": "é", "c": [0.1, NaN], "d": [true]}}'
    )
    long = answer_text({"y": np.arange(10**6).reshape(1000, -1)})
    assert long.startswith('{"outputs": [[0, 1, 2, ')
    assert long.endswith(", …], …]}")
    assert len(long) < 520


def test_a_model_that_is_marked_for_xla_is_not_servable_as_it_is(tmp_path):
    compiled = tf.function(tf.tanh, jit_compile=True)
    found = inspect_model(save_function(tmp_path / "m", lambda x: compiled(x), tf.TensorSpec([1])))
    assert not found["servable"]
    assert "--xla_cpu_compilation_enabled" in found["problems"][0]

import sys

import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from export_pipeline.config.settings import Settings
from export_pipeline.stages.verify import verify, verify_existing
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.gate.check import Trial, check
from tests.gate.models import WORDS, X, edit, ported, save, save_samples, save_session, traced


def exported(source, folder, **keys):
    return verify(ported(source, folder, **keys), folder)


def said(work):
    return [warning for warning in work.warnings if "slower" not in warning]


@pytest.mark.parametrize("has_xla", [False, True])
def test_a_model_that_needs_xla_is_told_its_flag_and_warmed_only_with_it(tmp_path, has_xla):
    source = save(tmp_path / "a", traced(lambda x: {"y": xla.sort(x)}, X, jit_compile=True))
    samples = save_samples(tmp_path / "rows.npz", x=[2.0, 1.0])

    work = exported(source, tmp_path, samples=samples, server={"xla": has_xla})

    assert ["--xla_cpu_compilation_enabled" in w for w in said(work)] == [True] * (not has_xla)
    assert work.notes["gate"]["warmup"] == ["serving_default"] * has_xla


def test_a_result_that_is_marked_for_xla_fails_unless_the_server_has_it(tmp_path):
    model = save(tmp_path, traced(lambda x: {"y": x * 2}, X, jit_compile=True))

    def verified(**keys):
        settings = Settings(name="model", source=str(model), **keys)
        return verify_existing(Work(settings, reference=model, result=model), tmp_path)

    assert verified(server={"xla": True}).notes["gate"]["max_error"] == 0
    with pytest.raises(Refused, match="--xla_cpu_compilation_enabled"):
        verified()


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    def lstm(x):
        state = {"input_h": tf.zeros([1, 1, 8]), "input_c": tf.zeros([1, 1, 8])}
        return {"y": tf.raw_ops.CudnnRNN(input=x[:, None, None], params=tf.zeros(352), **state)[0]}

    return save(tmp_path_factory.mktemp("on_gpu"), traced(lstm, X))


@pytest.mark.skipif("tf.config.list_physical_devices('GPU')")
@pytest.mark.parametrize("precision", [None, "int8", "auto"])
def test_an_op_without_a_cpu_kernel_is_named_as_the_cause(on_gpu, tmp_path, precision):
    with pytest.raises(Refused, match=r"needs a GPU.*CudnnRNN") as refusal:
        exported(on_gpu, tmp_path, precision=precision)
    assert "samples" not in str(refusal.value)


def test_a_model_for_a_gpu_can_be_published_unchecked(on_gpu, tmp_path):
    (warning,) = exported(on_gpu, tmp_path, verify="none").warnings
    assert "needs a GPU" in warning


def test_a_model_with_tf_text_ops_is_checked(tmp_path):
    text = pytest.importorskip("tensorflow_text")
    source = save(tmp_path / "a", traced(lambda words: {"y": text.case_fold_utf8(words)}, WORDS))
    assert exported(source, tmp_path).notes["gate"]["loaders"] == ["cpp", "python"]


def test_a_missing_tf_text_is_named_as_the_cause(tmp_path, monkeypatch):
    def rename(model):
        next(node for _, node in model.program.nodes() if node.op == "Sin").op = "TFText>Other"

    monkeypatch.setitem(sys.modules, "tensorflow_text", None)
    source = edit(save(tmp_path / "a", traced(lambda x: {"y": tf.sin(x)}, X)), rename)
    with pytest.raises(Refused, match=r"TFText>Other, an op of TF Text.*`text` extra"):
        exported(source, tmp_path)


def test_each_signature_that_rest_cannot_call_is_pointed_out(tmp_path):
    signatures = {
        "fine": traced(lambda x: {"y": tf.cast(x, tf.uint8)}, X),
        "half": traced(lambda x: {"y": tf.cast(x, tf.float16)}, X),
        "ragged": traced(lambda x: {"y": tf.RaggedTensor.from_tensor(x[:, None])}, X),
        "short": traced(lambda x: {"y": tf.cast(x, tf.float32)}, tf.TensorSpec([1], tf.uint16)),
    }
    warnings = exported(save(tmp_path / "a", signatures), tmp_path, verify="none").warnings
    assert [w.split("'")[1] for w in warnings if "REST" in w] == ["half", "ragged", "short"]


def test_a_server_with_batching_needs_a_main_signature_that_it_can_batch(tmp_path):
    rows, first = traced(lambda x: {"y": x + 1}, X), traced(lambda x: {"y": x[:1]}, X)
    source, server = save(tmp_path / "a", {"rows": rows, "first": first}), {"batching": True}

    (warning,) = said(exported(source, tmp_path, server=server))
    assert "rejects requests to 'first'" in warning

    source = save(tmp_path / "b", {"rows": rows, "serving_default": first})
    with pytest.raises(Refused, match="rejects requests to 'serving_default'") as refusal:
        exported(source, tmp_path / "b", server=server)
    assert refusal.value.notes["gate"]["max_error"] == 0  # What `verify` shows with the refusal.


def image(x):
    return tf.reshape(tf.repeat(x, 64), [-1, 4, 4, 4])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * tf.compat.v1.placeholder(tf.float32, name="keep"), "'keep'.*does not take"),
        (lambda x: x * tf.compat.v1.Variable(1.0, collections=[]), "without a part of its state"),
        (lambda x: tf.cast(x, tf.string), "A CPU cannot"),
        (lambda x: tf.nn.max_pool(image(x), [1, 2, 2, 2], 1, "VALID"), "A CPU cannot"),
        (lambda x: tf.nn.avg_pool(image(x), [2, 1, 1, 1], 1, "VALID"), "A CPU cannot"),
        pytest.param(
            lambda x: tf.raw_ops.DepthwiseConv2dNative(
                input=image(x), filter=tf.ones([2, 2, 4, 1]), strides=[1, 1, 2, 1], padding="SAME"
            ),
            "A CPU cannot",
            marks=pytest.mark.skipif(IsMklEnabled(), reason="oneDNN takes unequal strides"),
        ),
    ],
)
def test_a_fault_of_the_model_is_never_put_down_to_the_inputs(tmp_path, function, cause):
    def build():
        x = tf.compat.v1.placeholder(tf.float32, [None])
        return {"serving_default": ({"x": x}, {"y": function(x)})}

    source = save_session(tmp_path / "source", build)
    for options in ({}, {"compares": False}, {"samples": save_samples(tmp_path / "r.npz", x=[1])}):
        with pytest.raises(Refused, match=cause) as refusal:
            check(Trial(source, source, **options))
        assert "samples" not in str(refusal.value)

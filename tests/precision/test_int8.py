"""`mixed_int8`, through the port stage and both loaders."""

import collections
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

from export_pipeline.config.settings import Settings
from export_pipeline.inspection.document import inspect_model
from export_pipeline.stages.port import port
from export_pipeline.stages.work import Work
from export_pipeline.transforms.checkpoint.int8_kernel import Int8Kernel
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.passes import builds
from export_pipeline.transforms.precision.detect import precision_of
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.precision.models import answers, normal, save, save_tf1, tf1
from tests.precision.networks import convolutional, ops_of, saved, transformer

pytestmark = pytest.mark.skipif(not builds.host_has("_QuantizedMatMul"), reason="needs oneDNN")
MATMUL, CONV, DEPTHWISE = builds.INT8_KERNELS.values()


def rows(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


Ported = collections.namedtuple("Ported", ["source", "result", "plan", "x"])


def quantised(source, x, **settings):
    """The outputs are random numbers, whose top class means nothing."""
    folder = source.with_name(f"{source.name}-int8")
    if x is not None:
        np.savez(samples := source.with_suffix(".npz"), x=x)
        settings["samples"] = str(samples)
    settings = {"precision": "mixed_int8", "outputs": {"y": "values"}} | settings
    work = port(Work(Settings(name="m", source=str(source), **settings), reference=source), folder)
    return Ported(source, work.result, work.notes["plan"], x)


def ask(folder, x):
    with CppModel(folder) as model:
        return model.run("serving_default", {"x": x})["y"]


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def assert_close(ported, x, limit=0.04):
    wanted = ask(ported.source, x)
    for (got,) in answers(ported.result, x):
        assert error(got, wanted) < limit


def reasons(ported):
    return [op["reason"] for op in ported.plan["ops"]]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    source = saved(tmp_path_factory.mktemp("images") / "net", convolutional(tf_keras))
    # Means of noise hardly vary, so by default the last layer would stay float32.
    return quantised(source, rows(64, 12, 12, 3), max_error=0.6)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    source = saved(tmp_path_factory.mktemp("tokens") / "net", transformer(keras))
    return quantised(source, rows(64, 5, 32))


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    def forward(m, x):
        convolve = lambda x, w, stride=1: tf.nn.conv2d(x, w, stride, "SAME")  # noqa: E731
        a = convolve(x, m.a)
        b = convolve(a, m.b) + a  # Its summand is its input too, and signed.
        c = convolve(b, m.c) + b
        pooled = convolve(tf.reduce_mean(c, 1, keepdims=True), m.d, 2)
        return tf.nn.silu(convolve(c, m.e, 2) + pooled)  # This sum broadcasts.

    kernels = {name: normal(3, 3, 8, 8, seed=n) / 5 for n, name in enumerate("abcde")}
    source = save(tmp_path_factory.mktemp("sums") / "m", forward, rows(1, 6, 6, 8), **kernels)
    return quantised(source, rows(64, 6, 6, 8))


@pytest.fixture(params=["images", "tokens"])
def network(request):
    return request.getfixturevalue(request.param)


def test_a_convolutional_network_stays_int8_from_end_to_end(images):
    ops = ops_of(images.result)
    assert (ops[CONV], ops[DEPTHWISE], ops[MATMUL]) == (8, 1, 1)
    assert (ops["QuantizeV2"], ops["Dequantize"]) == (2, 1)  # The mean is taken in float32.
    assert not {"Conv2D", "BiasAdd", "Relu", "Relu6", "DeepCopy"} & ops.keys()


def test_a_transformer_fuses_its_gelu_and_rounds_each_input_once(tokens):
    ops = ops_of(tokens.result)
    assert (ops[MATMUL], ops["QuantizeV2"], ops["MatMul"], ops["Erfc"]) == (7, 4, 0, 0)
    assert collections.Counter(reason.partition(":")[0] for reason in reasons(tokens)) == {
        "fixed scales": 7,
        "neither side is a weight that may be rounded": 2,
    }
    search = tokens.plan["search"]
    assert (search["calibrated_rows"], search["confirmed_rows"]) == (32, 32)


def test_new_rows_are_answered_well_and_alike_in_any_batch(network):
    x = rows(*network.x[:6].shape, seed=1)
    assert_close(network, x)
    with CppModel(network.result) as model:
        together, alone, beside_a_giant, empty = (
            model.run("serving_default", {"x": batch})["y"]
            for batch in (x, x[:1], np.stack([x[0], 1e4 * x[1]]), x[:0])
        )
    np.testing.assert_allclose([alone[0], beside_a_giant[0]], [together[0]] * 2, atol=1e-5)
    assert np.isfinite(beside_a_giant).all()
    assert empty.shape == (0, together.shape[1])


def test_it_goes_back_to_float32_and_can_be_copied(network, tmp_path):
    assert precision_of(SavedModel(network.result)) == "mixed_int8"
    port_model(network.result, tmp_path / "wide", "float32")
    assert not [op for op in ops_of(tmp_path / "wide") if "Quant" in op or op.startswith("_")]
    assert precision_of(SavedModel(tmp_path / "wide")) == "float32"
    assert_close(network._replace(result=tmp_path / "wide"), network.x, 0.025)

    port_model(network.result, tmp_path / "same")
    np.testing.assert_array_equal(ask(tmp_path / "same", network.x), ask(network.result, network.x))


def test_the_plan_and_inspect_name_the_builds_that_run_it(images):
    needs = inspect_model(str(images.result))["server_builds"]
    assert needs == images.plan["server_builds"]
    assert (needs["oldest_release"], needs["ops"]) == ("2.17", [CONV, DEPTHWISE, MATMUL])
    assert inspect_model(str(images.source))["server_builds"] is None


@pytest.mark.slow
def test_other_instructions_and_rewrites_give_the_same_answers(images, tokens, sums, tmp_path):
    script = (
        "import sys, numpy as np; from tests.precision.test_int8 import ask\n"
        "for model, x in zip(sys.argv[1::2], sys.argv[2::2]): np.save(x, ask(model, np.load(x)))"
    )
    files = {tmp_path / f"{n}.npy": one for n, one in enumerate([images, tokens, sums])}
    for name, one in {"wide-images": images, "wide-tokens": tokens}.items():
        port_model(one.source, tmp_path / name, optimize=True)
        files[tmp_path / f"{name}.npy"] = one._replace(result=tmp_path / name)
    for file, one in files.items():
        np.save(file, one.x)
    arguments = [path for file, one in files.items() for path in (one.result, file)]
    other = os.environ | {"ONEDNN_MAX_CPU_ISA": "SSE41", "TF_ENABLE_ONEDNN_OPTS": "1"}
    subprocess.run([sys.executable, "-c", script, *arguments], env=other, check=True)
    for file, one in files.items():
        assert error(np.load(file), ask(one.result, one.x)) < 2e-3


@given(st.integers(0, 2**32), st.booleans(), st.sampled_from([0, 1, 30]))
def test_no_two_neighbours_can_saturate_16_bits(seed, transposed, offset):
    weight = rows(6, 4, seed=seed) + np.float32(offset)
    folded = (1, 4, 6) if transposed else (1, 6, 4)
    encoding = Int8Kernel(weight.shape, folded, transposed, tuple(range(-folded[1], 0)))
    ((whole, scales),) = encoding.encode([weight.reshape(-1)])
    columns = (whole.reshape(6, 4).T if transposed else whole.reshape(6, 4)).astype(int)
    assert 255 * np.abs(columns[1:] + columns[:-1]).max() < 2**15
    assert error(next(encoding.decode([whole], [scales])), weight.reshape(-1)) < 0.02


def test_activations_beyond_their_range_saturate(tmp_path):
    forward = lambda m, x: tf.nn.relu(x @ m.w) @ m.w  # noqa: E731
    source = save(tmp_path / "m", forward, rows(1, 32), w=np.ones((32, 32), np.float32))
    ported = quantised(source, rows(64, 32))
    sizes = np.array([-np.inf, -1e30, -10, 0.1, 10, 1e4, 1e30, np.inf], np.float32)
    got = ask(ported.result, np.tile(sizes[:, None], 32))[:, 0]
    np.testing.assert_allclose(got[:4], [0, 0, 0, 32 * 32 * 0.1], rtol=0.15, atol=1)
    assert got[3] < got[4] == got[5] == got[6] == got[7] < np.inf


def test_each_layer_gets_the_fastest_scales_that_pass(tmp_path):
    def forward(m, x):
        loud = tf.nn.l2_normalize(x @ m.uneven, -1)
        return tf.tanh(loud @ m.calm) + tf.nn.l2_normalize(x, -1) @ m.kept

    kernels = {name: normal(256, 256, seed=n) for n, name in enumerate(["uneven", "calm", "kept"])}
    source = save(tmp_path / "m", forward, rows(1, 256), **kernels)
    x = rows(96, 256) * np.exp(3 * rows(96, 1, seed=1))
    ported = quantised(source, x, keep_float32=["kept"])
    first, second, _ = reasons(ported)
    assert first.startswith("run-time scales: the gate needed")
    assert second.startswith("fixed scales")
    assert [trial["passed"] for trial in ported.plan["search"]["trials"]] == [False, True]
    assert_close(ported, np.concatenate([1e4 * x[:4], x[:4] * 0, x[:4] / 1e2]))
    port_model(ported.result, tmp_path / "wide", "float32")
    assert_close(ported._replace(result=tmp_path / "wide"), x, 0.02)


def test_rows_that_calibration_did_not_use_can_overrule_it(tmp_path):
    forward = lambda m, x: tf.tanh(x @ m.a / 10) @ m.b  # noqa: E731
    source = save(tmp_path / "m", forward, rows(1, 32), a=normal(32, 32), b=normal(32, 32, seed=1))
    x = rows(64, 32)
    x[1::2] *= 8
    with pytest.raises(Refused, match=r"(?s)No plan with an int8 layer.*would pass"):
        quantised(source, x)


def test_sums_are_fused_only_where_that_is_safe(sums):
    ops = ops_of(sums.result)
    assert (ops[CONV], ops["DeepCopy"]) == (5, 2)
    assert_close(sums, rows(3, 6, 6, 8, seed=1))


def test_a_session_graph_with_a_frozen_and_a_transposed_weight(tmp_path):
    def build(x):
        hidden = tf.nn.gelu(x @ tf.constant(normal(48, 64)) + normal(64), approximate=True)
        return tf.matmul(hidden, tf1.Variable(normal(32, 64), use_resource=False), transpose_b=True)

    ported = quantised(save_tf1(tmp_path / "m", build, rows(1, 48)), rows(64, 48))
    assert (ops_of(ported.result)[MATMUL], ops_of(ported.result)["Tanh"]) == (2, 0), reasons(ported)
    assert_close(ported, ported.x[::2])
    port_model(ported.result, tmp_path / "wide", "float32")
    assert_close(ported._replace(result=tmp_path / "wide"), ported.x, 0.02)


def test_a_source_that_only_pythons_loader_restores(tmp_path):
    """Saved this way, a Keras 3 model restores into copies that its signature does not read."""
    model, x = keras.Sequential([keras.Input((64,)), keras.layers.Dense(32)]), rows(64, 64)
    serve = tf.function(lambda x: {"y": model(x)}, input_signature=[tf.TensorSpec([None, 64])])
    tf.saved_model.save(model, tmp_path / "m", serve)
    with pytest.raises(LoaderError):
        ask(tmp_path / "m", x)
    ported = quantised(tmp_path / "m", x)
    assert ops_of(ported.result)[MATMUL] == 1
    for (got,) in answers(ported.result, x):
        assert error(got, model.predict(x, verbose=0)) < 0.04


def test_a_product_in_a_loop_gets_run_time_scales(tmp_path):
    def forward(m, x):
        for _ in tf.range(3):
            x = tf.tanh(x @ m.w)
        return x

    ported = quantised(
        save(tmp_path / "m", forward, rows(1, 256), w=normal(256, 256)), rows(32, 256)
    )
    assert reasons(ported)[0].startswith("run-time scales: calibration cannot see into a loop")
    assert_close(ported, ported.x)


def test_bad_input_is_refused_with_its_cause(tokens, tmp_path, monkeypatch):
    with pytest.raises(Refused, match="mixed_int8 needs samples"):
        quantised(tokens.source, None)
    with pytest.raises(Refused, match=r"at least 32 rows.*have 31, which is too few"):
        quantised(tokens.source, tokens.x[:31])
    tiny = save(tmp_path / "tiny", lambda m, x: x @ m.w, rows(1, 4), w=normal(4, 4))
    with pytest.raises(Refused, match=r"nothing to quantise.*1 MatMul \(too small to gain\)"):
        quantised(tiny, rows(64, 4))
    monkeypatch.setattr(builds.platform, "machine", lambda: "arm64")
    with pytest.raises(Refused, match=r"_QuantizedMatMul, which .* this host \(\w+, arm64\) lacks"):
        quantised(tokens.source, tokens.x)

"""`optimize` keeps a model's answers, and leaves the ops that each pass promises."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline.transforms.checkpoint.names import OBJECT_GRAPH_KEY
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.runtime.loaders import CppModel
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.precision.models import assert_answers, normal, save, save_tf1, stored_dtypes, tf1
from tests.precision.networks import convolutional, ops_of, saved, transformer

IMAGES, TOKENS, ROWS = normal(3, 12, 12, 3), normal(3, 5, 32), normal(4, 8)


def optimized(source, x, precision=None, **options):
    """Checks the answers in both loaders, and counts the ops that a request runs."""
    result = source.with_name(f"{source.name}-optimized")
    port_model(source, result, precision, **{"optimize": True} | options)
    with CppModel(source) as model:
        assert_answers(result, x, model.run("serving_default", {"x": x})["y"], 1e-5)
    return result, ops_of(result)


def readers_of(folder, op):
    model = SavedModel(folder)
    nodes = [(body, node) for body, node in model.program.nodes(model.reach()) if node.op == op]
    return {reader.op for body, node in nodes for reader, _ in body.consumers(node)}


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_batch_norms_and_paddings_vanish_from_a_convolutional_network(tmp_path, library):
    result, ops = optimized(saved(tmp_path / "net", convolutional(library)), IMAGES)
    assert not {"FusedBatchNormV3", "Rsqrt", "Mul", "Sub"} & ops.keys()
    assert ops["Pad"] == 2  # The pool's, and the depthwise convolution's.
    assert (
        readers_of(result, "Conv2D") == readers_of(result, "DepthwiseConv2dNative") == {"BiasAdd"}
    )
    assert not [path for path in stored_dtypes(result) if "moving" in path]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_transformer_multiplies_at_rank_2_and_norms_in_one_kernel(tmp_path, library):
    result, ops = optimized(saved(tmp_path / "net", transformer(library)), TOKENS)
    assert (ops["MatMul"], ops["Einsum"], ops["_MklLayerNorm"]) == (7, 2, 2)
    assert readers_of(result, "MatMul") == {"BiasAdd"}
    assert not {"Rsqrt", "FusedBatchNormV3"} & ops.keys()
    model = SavedModel(result)
    fed_by = [
        body.nodes[body.input(node, 0).node].op
        for body, node in model.program.nodes(model.reach())
        if node.op == "MatMul"
    ]
    assert "Mul" in fed_by  # GELU's last step, with no reshape after it.

    _, ops = optimized(result, TOKENS, "float32", optimize=False)
    assert "_MklLayerNorm" not in ops


def test_a_function_that_two_layers_share_is_folded_for_each(tmp_path):
    @tf.function
    def layer(x, kernel, scale):
        return tf.nn.relu(tf.einsum("nk,bk->bn", kernel, x) * scale + 0.5 * scale)

    weights = {name: normal(8, 8, seed=n) for n, name in enumerate("ab")}
    scales = {name: normal(8, seed=n) for n, name in enumerate("st")}
    forward = lambda m, x: layer(layer(x, m.a, m.s), m.b, m.t)  # noqa: E731
    result, ops = optimized(save(tmp_path / "m", forward, ROWS, **weights, **scales), ROWS)
    assert (ops["MatMul"], ops["BiasAdd"], ops["Mul"]) == (2, 2, 0)
    assert stored_dtypes(result).keys() - {OBJECT_GRAPH_KEY} == {"a", "b"}


def test_what_is_shared_written_or_kept_is_left_alone(tmp_path):
    def forward(m, x):
        m.counted.assign_add(tf.ones(8))
        shared = (x @ m.shared) * m.scale + x @ m.shared
        return shared + (x @ m.plain) * m.counted + (x @ m.kept) * m.scale

    kernels = {name: normal(8, 8, seed=n) for n, name in enumerate(["shared", "plain", "kept"])}
    source = save(tmp_path / "m", forward, ROWS, scale=normal(8), counted=normal(8), **kernels)
    _, ops = optimized(source, ROWS, keep_float32=["kept"])
    assert (ops["Mul"], ops["AssignAddVariableOp"]) == (3, 1)


def test_an_assert_in_an_inlined_function_still_fails(tmp_path):
    @tf.function
    def checked(x, kernel):
        tf.debugging.assert_less(x, 100.0, "too large")
        return x @ kernel

    source = save(tmp_path / "m", lambda m, x: checked(x, m.w) * 2, ROWS, w=normal(8, 8))
    result, _ = optimized(source, ROWS)
    with CppModel(result) as model, pytest.raises(Exception, match="too large"):
        model.run("serving_default", {"x": ROWS + 1000})


def test_only_what_computes_a_layer_norm_is_fused(tmp_path):
    def norm(x, axis, power=2):
        centred = x - tf.reduce_mean(x, axis, keepdims=True)
        return centred / tf.sqrt(tf.reduce_mean(centred**power, axis, keepdims=True) + 1e-3)

    def forward(m, x):
        return norm(x, -1) * m.gamma + norm(2 * x, 2) + norm(3 * x, -1, power=4)

    _, ops = optimized(save(tmp_path / "m", forward, IMAGES, gamma=normal(3)), IMAGES)
    assert (ops["_MklLayerNorm"], ops["Sqrt"]) == (1, 2)


def test_weights_are_computed_once_in_a_session_graph_and_in_a_loop(tmp_path):
    def build(x):
        kernel, gain = tf1.Variable(normal(8, 8), use_resource=False), tf1.Variable(normal(8))
        step = lambda n, y: (n + 1, tf.tanh(y @ tf.exp(kernel)))  # noqa: E731
        start = (x @ tf.transpose(tf1.Variable(normal(8, 8, seed=1)))) / tf.exp(gain)
        return tf1.while_loop(lambda n, _: n < 2, step, (0, start))[1]

    _, ops = optimized(save_tf1(tmp_path / "m", build, ROWS), ROWS)
    assert not {"Transpose", "RealDiv"} & ops.keys()


def test_a_model_for_a_gpu_gets_no_cpu_kernel(tmp_path):
    source = saved(tmp_path / "net", transformer(keras))
    for name, options in {
        "half": {"precision": "mixed_float16"},
        "placed": {"optimize": True, "device": "/GPU:0"},
    }.items():
        port_model(source, tmp_path / name, **options)
        ops = ops_of(tmp_path / name)
        assert (ops["MatMul"], ops["_MklLayerNorm"]) == (7, 0)


def test_a_bias_that_is_only_added_stays_a_variable(tmp_path):
    source = save(
        tmp_path / "m", lambda m, x: tf.tanh(x @ m.w + m.b), TOKENS, w=normal(32, 4), b=normal(4)
    )
    result, _ = optimized(source, TOKENS)
    assert stored_dtypes(result).keys() - {OBJECT_GRAPH_KEY} == {"w", "b"}
    assert readers_of(result, "BiasAdd") == {"Tanh"}
    with CppModel(result) as model:
        assert model.run("serving_default", {"x": np.zeros((0, 5, 32))})["y"].shape == (0, 5, 4)


def test_a_fused_norm_takes_an_empty_batch(tmp_path):
    result, _ = optimized(saved(tmp_path / "net", transformer(keras)), TOKENS)
    with CppModel(result) as model:
        assert model.run("serving_default", {"x": TOKENS[:0]})["y"].shape == (0, 40)


def test_an_asset_that_nothing_reads_can_still_be_fed(tmp_path):
    (tmp_path / "notes.txt").write_text("unread")
    with tf.Graph().as_default(), tf1.Session() as session:
        x, asset = tf1.placeholder(tf.float32, [None, 8]), tf.constant(str(tmp_path / "notes.txt"))
        signature = tf1.saved_model.predict_signature_def({"x": x}, {"y": 2 * x})
        builder = tf1.saved_model.Builder(str(tmp_path / "m"))
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"serving_default": signature}, [asset], main_op=tf.no_op()
        )
        builder.save()
    result, _ = optimized(tmp_path / "m", ROWS)
    assert (result / "assets/notes.txt").read_text() == "unread"


def test_pixels_are_scaled_by_constants_as_wide_as_the_image(tmp_path):
    image = normal(2, 3, 40, 3)
    source = save(tmp_path / "m", lambda m, x: (x - m.mean) / [1.0, 2, 3], image, mean=normal(3))
    result, _ = optimized(source, image)
    model = SavedModel(result)
    assert [
        body.constant(body.input(node, 1)).shape
        for body, node in model.program.nodes(model.reach())
        if node.op in ("Sub", "RealDiv")
    ] == [(1, 1, 40, 3)] * 2

"""Mixed precision, and the way back to float32."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.transforms.precision import mixed
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.precision.models import (
    TOLERANCE,
    answers,
    assert_answers,
    by_path,
    normal,
    save,
    save_tf1,
    served_types,
    tf1,
)

MIXED = ["mixed_float16", "mixed_bfloat16"]
X, W, V, BIAS = normal(5, 16), normal(16, 16), normal(16, 16, seed=1), normal(16)


def test_a_chain_of_layers_casts_its_ends_and_its_bias(tmp_path):
    def serve(m, x):
        return tf.nn.relu(tf.nn.bias_add(x @ m.w, m.bias)) @ m.v

    source = save(tmp_path / "a", serve, X, w=W, v=V, bias=BIAS)
    plan = port_model(source, tmp_path / "b", "mixed_bfloat16")
    types = served_types(tmp_path / "b")
    assert types["MatMul"] + types["BiasAdd"] + types["Relu"] == ["bfloat16"] * 4
    assert sorted(types["Cast"]) == ["bfloat16", "bfloat16", "float32"]
    assert [tensor.memory for tensor in plan.tensors] == ["float32", "bfloat16", "bfloat16"]
    assert_answers(tmp_path / "b", X, np.maximum(X @ W + BIAS, 0) @ V, TOLERANCE["mixed_bfloat16"])


@pytest.mark.parametrize("precision", MIXED)
@pytest.mark.parametrize("mask", [-1e9, float(np.finfo(np.float32).min)])
def test_masks_epsilons_and_reductions_stay_float32(tmp_path, precision, mask):
    hidden = np.triu(np.ones((5, 5), np.float32), 1)

    def serve(m, x):
        q = x @ m.w
        scores = tf.matmul(q, q, transpose_b=True) / 4 + hidden * mask
        mixed_rows = tf.nn.softmax(scores) @ (x @ m.v)
        zeros = (0 * mixed_rows) @ m.w
        size = tf.reduce_mean(zeros * zeros, -1, keepdims=True)
        return mixed_rows + (zeros * tf.math.rsqrt(size + 1e-12)) @ m.v

    source = save(tmp_path / "a", serve, X, w=W, v=V)
    port_model(source, tmp_path / "b", precision)
    types = served_types(tmp_path / "b")
    assert set(types["MatMul"]) == {precision.removeprefix("mixed_")}
    assert set(types["Softmax"] + types["Mean"] + types["Rsqrt"] + types["AddV2"]) == {"float32"}
    assert_answers(tmp_path / "b", X, next(answers(source, X))[0], TOLERANCE[precision])


@pytest.mark.parametrize("precision", MIXED)
def test_through_nested_functions_and_loops(tmp_path, precision):
    @tf.function
    def layer(x, weights):
        return tf.tanh(x @ weights)

    def serve(m, x):
        w = m.w.read_value()
        x = tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, layer(x, w)), [0, x])[1]
        return layer(x, m.v.read_value())

    plan = port_model(save(tmp_path / "a", serve, X, w=W, v=V), tmp_path / "b", precision)
    narrow = precision.removeprefix("mixed_")
    assert {tensor.memory for tensor in plan.tensors} == {narrow}
    assert set(served_types(tmp_path / "b")["MatMul"]) == {narrow}
    wanted = np.tanh(np.tanh(np.tanh(np.tanh(X @ W) @ W) @ W) @ V)
    assert_answers(tmp_path / "b", X, wanted, TOLERANCE[precision])


@pytest.fixture(scope="module")
def keras_net(tmp_path_factory):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    net = keras.Sequential(
        [
            keras.Input((6,), dtype="int32"),
            layers.Embedding(30, 16),
            layers.Conv1D(16, 3, activation="gelu"),
            layers.LayerNormalization(),
            layers.LSTM(8),
            layers.Dense(4),
        ]
    )
    ids = np.arange(12, dtype=np.int32).reshape(2, 6)
    weights = [weight.value for weight in net.variables]
    folder = save(tmp_path_factory.mktemp("net"), lambda _, x: net(x), ids, weights=weights)
    return folder, ids, np.asarray(net(ids))


@pytest.mark.parametrize("precision", [*MIXED, "int8"])
def test_a_keras_network(keras_net, tmp_path, precision):
    source, ids, wanted = keras_net
    plan = port_model(source, tmp_path, precision)
    narrow = precision.removeprefix("mixed_")
    assert by_path(plan)["weights/0"].memory == narrow
    if precision in MIXED:
        assert {t.memory for t in plan.tensors if len(t.shape) > 1} == {narrow}
    assert_answers(tmp_path, ids, wanted, TOLERANCE[precision])


def test_a_product_is_left_alone_with_its_reason(tmp_path, monkeypatch):
    def serve(m, x):
        return tf.einsum("ab,bc->ac", tf.matmul(x @ m.huge / 1e6, m.w, name="last"), m.v)

    source = save(tmp_path / "a", serve, X, huge=W * 1e6, w=W, v=V)
    monkeypatch.setattr(mixed, "has_kernel", lambda node, *_, **__: node.op != "Einsum")
    plan = port_model(
        source, tmp_path / "b", "mixed_float16", keep_float32=["last"], optimize=False
    )
    assert sorted(op.reason for op in plan.ops) == [
        "its weight stays float32",
        "keep_float32 has 'last'",
        "no float16 kernel",
    ]
    assert "Cast" not in served_types(tmp_path / "b")
    assert_answers(tmp_path / "b", X, X @ W @ W @ V, TOLERANCE["float16"])


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_a_half_model_becomes_float32(tmp_path, dtype):
    def serve(m, x):
        def step(i, rows):
            return i + 1, rows.write(i, tf.cast(x[i : i + 1], dtype) @ m.w * 0.5)

        rows = tf.TensorArray(dtype, tf.shape(x)[0])
        return tf.cast(tf.while_loop(lambda i, _: i < 5, step, [0, rows])[1].concat(), tf.float32)

    narrow = W.astype(dtype.as_numpy_dtype)
    plan = port_model(save(tmp_path / "a", serve, X, w=narrow), tmp_path / "b", "float32")
    assert plan.source_precision == f"mixed_{dtype.name}"
    assert dtype.name not in {t for types in served_types(tmp_path / "b").values() for t in types}
    assert_answers(tmp_path / "b", X, X @ narrow.astype(np.float32) / 2, 1e-5)


def port_to_float32(folder, serve, x, is_tf2):
    """Saves `serve` as `a`, and ports that to `b`."""
    if is_tf2:
        save(folder / "a", lambda _, x: serve(x), x)
    else:
        save_tf1(folder / "a", serve, x)
    port_model(folder / "a", folder / "b", "float32")


@pytest.mark.parametrize("is_tf2", [False, True])
def test_half_signatures_and_bit_patterns_are_kept(tmp_path, is_tf2):
    def serve(x):
        one = tf.bitcast(tf.constant(0x3C00, tf.int16), tf.float16)
        return x @ W.astype(np.float16) + one

    x = X.astype(np.float16)
    port_to_float32(tmp_path, serve, x, is_tf2)
    assert served_types(tmp_path / "b")["MatMul"] == ["float32"]
    signature = SavedModel(tmp_path / "b").signatures["serving_default"]
    assert signature.inputs["x"].dtype == signature.outputs["y"].dtype == tf.float16
    for (got,) in answers(tmp_path / "b", x):
        assert got.dtype == np.float16
        np.testing.assert_allclose(got, X @ W + 1, atol=3e-3)


def as_one_ragged_row(y):
    return tf.RaggedTensor.from_row_lengths(tf.reshape(y, [-1]), [tf.size(y)], validate=False)


@pytest.mark.parametrize("is_tf2", [False, True])
@pytest.mark.parametrize("pack", [tf.sparse.from_dense, as_one_ragged_row])
def test_sparse_and_ragged_outputs_keep_their_half_values(tmp_path, pack, is_tf2):
    def serve(x):
        return pack(tf.cast(x, tf.float16) @ W.astype(np.float16))

    port_to_float32(tmp_path, serve, X, is_tf2)
    assert served_types(tmp_path / "b")["MatMul"] == ["float32"]
    got = tf.saved_model.load(tmp_path / "b").signatures["serving_default"](x=X)["y"].values
    assert got.dtype == tf.float16
    np.testing.assert_allclose(got, (X @ W).ravel(), atol=3e-3)


def test_a_sparse_input_keeps_its_half_values(tmp_path):
    with tf.Graph().as_default(), tf1.Session() as session:
        x = tf1.sparse_placeholder(tf.float16, [None, len(W)])
        y = tf.sparse.to_dense(x) @ W.astype(np.float16)
        tf1.saved_model.simple_save(session, str(tmp_path / "a"), {"x": x}, {"y": y})
    port_model(tmp_path / "a", tmp_path / "b", "float32")
    fed = tf.sparse.from_dense(X.astype(np.float16))
    serve = tf.saved_model.load(tmp_path / "b").signatures["serving_default"]
    got = serve(x_indices=fed.indices, x_values=fed.values, x_dense_shape=fed.dense_shape)["y"]
    np.testing.assert_allclose(got, X @ W, atol=3e-3)

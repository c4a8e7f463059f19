"""State of every kind survives a port: shared functions, loops, tables, shards, constants."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from export_pipeline import ExportError
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.runtime.loaders import CppModel
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.precision.models import (
    TOLERANCE,
    answers,
    assert_answers,
    by_path,
    normal,
    save,
    save_tf1,
    stored_dtypes,
    tf1,
)

IDS = np.array([3, 0, 39], np.int32)
A, B, SQUARE = normal(40, 48), normal(40, 48, seed=1), normal(48, 48)
NARROW = ["float16", "int8"]


@pytest.mark.parametrize("precision", NARROW)
def test_a_table_in_a_branch_in_a_loop(tmp_path, precision):
    def serve(m, ids):
        def step(i, total):
            rows = tf.cond(i > 0, lambda: tf.gather(m.a, ids), lambda: 2 * tf.gather(m.a, ids))
            return i + 1, total + rows / tf.cast(tf.shape(m.a)[1], tf.float32)

        return tf.while_loop(lambda i, _: i < 3, step, [0, tf.zeros([tf.size(ids), 48])])[1]

    plan = port_model(save(tmp_path / "a", serve, IDS, a=A), tmp_path / "b", precision)
    assert by_path(plan)["a"].memory == precision
    assert_answers(tmp_path / "b", IDS, 4 * A[IDS] / 48, TOLERANCE[precision])


@pytest.mark.parametrize("precision", NARROW)
def test_a_table_under_xla_and_with_no_ids(tmp_path, precision):
    def serve(m, ids):
        return tf.function(lambda ids: tf.gather(m.a, ids), jit_compile=True)(ids)

    port_model(save(tmp_path / "a", serve, IDS, a=A.reshape(40, 6, 8)), tmp_path / "b", precision)
    assert_answers(tmp_path / "b", IDS, A[IDS].reshape(3, 6, 8), TOLERANCE[precision])
    assert [got.shape for (got,) in answers(tmp_path / "b", IDS[:0])] == [(0, 6, 8)] * 2


@pytest.mark.parametrize(
    ("precision", "keep", "memory"),
    [("float16", [], "float16"), ("float16", ["b"], "float32"), ("int8", [], "float32")],
)
def test_tables_that_share_a_function(tmp_path, precision, keep, memory):
    @tf.function(input_signature=[tf.TensorSpec([40, 48]), tf.TensorSpec([None], tf.int32)])
    def rows(table, ids):
        return tf.gather(table, ids)

    source = save(tmp_path / "a", lambda m, x: rows(m.a, x) + rows(m.b, x), IDS, a=A, b=B)
    plan = port_model(source, tmp_path / "b", precision, keep_float32=keep)
    assert by_path(plan)["a"].memory == memory
    assert_answers(tmp_path / "b", IDS, A[IDS] + B[IDS], TOLERANCE[precision])


def test_mutable_tables_keep_their_contents(tmp_path):
    used, unused = (tf.lookup.experimental.MutableHashTable(tf.int32, tf.float32, 0) for _ in "ab")
    used.insert([3], [10.0])
    unused.insert([3], [20.0])

    def serve(m, ids):
        seen = m.used.lookup(ids) + 1
        m.used.insert(ids, seen)
        return seen + 0 * tf.reduce_sum(m.a)

    port_model(
        save(tmp_path / "a", serve, IDS, a=A, used=used, unused=unused), tmp_path / "b", "int8"
    )
    for first, second in answers(tmp_path / "b", IDS, IDS):
        assert (first.tolist(), second.tolist()) == ([11, 1, 1], [12, 2, 2])
    assert not any("unused" in path for path in stored_dtypes(tmp_path / "b"))


def test_a_checkpoint_cut_into_slices(tmp_path):
    policy = tf.train.experimental.MaxShardSizePolicy(1000)
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    source = save(tmp_path / "a", lambda m, x: x @ m.w, A, options, w=SQUARE)
    assert len(list(source.glob("variables/*.data-*"))) > 5
    assert by_path(port_model(source, tmp_path / "b", "int8"))["w"].storage == "int8"
    assert_answers(tmp_path / "b", A, A @ SQUARE, TOLERANCE["int8"])


def test_weights_keyed_under_the_optimizer_stay_and_its_slots_go(tmp_path):
    """Saved like this, the source fails in the C++ loader. The port does not."""
    model = keras.Sequential([keras.Input((48,)), keras.layers.Dense(40)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    kernel = model.layers[0].kernel.value
    source = save(tmp_path / "a", lambda _, x: x @ kernel, A, model=model)
    plan = port_model(source, tmp_path / "b", "float16")
    assert [tensor.storage for tensor in plan.tensors] == ["float16"]
    assert sum(plan.dropped.values()) >= 2 * kernel.numpy().nbytes
    assert_answers(tmp_path / "b", A, A @ kernel.numpy(), TOLERANCE["float16"])


@pytest.mark.parametrize("precision", [*NARROW, "mixed_bfloat16"])
def test_constants_are_ported_wherever_they_lie(tmp_path, precision):
    captured = tf.constant(A)

    def serve(_, ids):
        def step(i, x):
            return i + 1, tf.cond(i > 0, lambda: x @ SQUARE, lambda: x)

        rows = tf.gather(captured, ids) + tf.gather(B, ids)
        return tf.while_loop(lambda i, _: i < 2, step, [0, rows])[1]

    source = save(tmp_path / "a", serve, IDS)
    plan = port_model(source, tmp_path / "b", precision)
    assert [t.storage for t in plan.tensors] == [precision.removeprefix("mixed_")] * 3
    assert A.tobytes() not in (tmp_path / "b/saved_model.pb").read_bytes()
    wanted = (A + B)[IDS] @ SQUARE
    assert_answers(tmp_path / "b", IDS, wanted, TOLERANCE[precision])
    inner = tf.saved_model.load(tmp_path / "b")
    save(tmp_path / "c", lambda m, x: m.inner.serve(x)["y"], IDS, inner=inner)
    assert_answers(tmp_path / "c", IDS, wanted, TOLERANCE[precision])


def test_a_constant_that_a_dataset_maps_over_is_left_alone(tmp_path):
    def serve(_, x):
        return tf.data.Dataset.from_tensors(x).map(lambda x: x @ SQUARE).get_single_element()

    assert not port_model(save(tmp_path / "a", serve, A), tmp_path / "b", "float16").tensors
    assert_answers(tmp_path / "b", A, A @ SQUARE, 1e-5)


@pytest.mark.parametrize("precision", [*NARROW, "mixed_float16"])
def test_a_frozen_tf1_graph(tmp_path, precision):
    source = save_tf1(tmp_path / "a", lambda x: tf.identity(tf.gather(A, x) @ SQUARE), IDS)
    plan = port_model(source, tmp_path / "b", precision)
    assert [t.storage for t in plan.tensors] == [precision.removeprefix("mixed_")] * 2
    assert_answers(tmp_path / "b", IDS, A[IDS] @ SQUARE, TOLERANCE[precision])


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("precision", NARROW)
def test_partitioned_tf1_variables(tmp_path, precision, use_resource):
    def variable(name, value, axis):
        partitioner = tf1.fixed_size_partitioner(3, axis)
        weights = tf1.get_variable(
            name, value.shape, partitioner=partitioner, use_resource=use_resource
        )
        for part, rows in zip(weights, np.array_split(value, 3, axis), strict=True):
            tf1.add_to_collection("fill", part.assign(rows))
        return weights

    def build(ids):
        rows = tf1.nn.embedding_lookup(variable("table", A, 0), ids, partition_strategy="div")
        y = rows @ tf.convert_to_tensor(variable("kernel", SQUARE, 1))
        tf1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        return y

    plan = port_model(save_tf1(tmp_path / "a", build, IDS), tmp_path / "b", precision)
    assert {path: (t.storage, t.memory) for path, t in by_path(plan).items()} == {
        "table": (precision, precision),
        "kernel": (precision, "float32"),
    }
    port_model(tmp_path / "b", tmp_path / "c", "float32")
    for name in "bc":
        assert_answers(tmp_path / name, IDS, A[IDS] @ SQUARE, TOLERANCE[precision])


def test_a_tf1_table_and_loop_in_the_second_of_two_graphs_in_text_form(tmp_path):
    builder = tf1.saved_model.Builder(str(tmp_path / "a"))
    with tf.Graph().as_default(), tf1.Session() as session:
        ids = tf1.placeholder(tf.int64, [None])
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
        weights = tf1.get_variable("w", initializer=A, use_resource=False)
        tf1.disable_control_flow_v2()
        try:
            y = tf.while_loop(
                lambda i, _: i < 2,
                lambda i, y: (i + 1, y + tf.gather(weights, table.lookup(ids))),
                [0, tf.zeros([tf.size(ids), 48])],
            )[1]
        finally:
            tf1.enable_control_flow_v2()
        session.run([weights.initializer, table.insert(np.array([1]), np.array([5]))])
        builder.add_meta_graph_and_variables(session, ["train"])
        signature = tf1.saved_model.predict_signature_def({"x": ids}, {"y": y})
        builder.add_meta_graph(["serve", "gpu"], {"serving_default": signature})
    builder.save(as_text=True)
    plan = port_model(tmp_path / "a", tmp_path / "b", "int8")
    assert by_path(plan)["w"].memory == "int8"
    assert [path.name for path in (tmp_path / "b").glob("saved_model.*")] == ["saved_model.pb"]
    got = CppModel(tmp_path / "b").run("serving_default", {"x": np.array([1, 2])})["y"]
    np.testing.assert_allclose(got, 2 * A[[5, 0]], atol=0.01)


@pytest.mark.parametrize("name", ["../secret", "/etc/secret"])
def test_an_asset_name_that_leaves_its_folder(tmp_path, name):
    model = SavedModel(save(tmp_path, lambda _, x: x, IDS))
    model.meta_graph.asset_file_def.add(filename=name)
    model.file.write_bytes(model.proto.SerializeToString())
    with pytest.raises(ExportError, match="outside its assets folder"):
        SavedModel(tmp_path)


def test_a_proto_cut_anywhere(tmp_path):
    file = save(tmp_path / "a", lambda m, x: x @ m.w, A, w=SQUARE) / "saved_model.pb"
    whole = file.read_bytes()
    for length in range(0, len(whole), 97):
        file.write_bytes(whole[:length])
        with pytest.raises(ExportError, match=r"saved_model\.pb is .*cut short"):
            SavedModel(file.parent)


def test_variables_from_another_save(tmp_path):
    save(tmp_path / "a", lambda m, x: x @ m.w, A, w=SQUARE)
    for name, state in {"renamed": {"v": SQUARE}, "resized": {"w": A}}.items():
        other = save(tmp_path / name, lambda _, x: x, A, **state)
        (other / "saved_model.pb").write_bytes((tmp_path / "a/saved_model.pb").read_bytes())
        with pytest.raises(ExportError, match="different saves"):
            port_model(other, tmp_path / "b", "float16")

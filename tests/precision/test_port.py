"""Ports whose weights are stored narrow and widened at load."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline import ExportError
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.precision.blame import blame
from export_pipeline.transforms.precision.detect import precision_of
from export_pipeline.transforms.precision.estimate import estimate_sizes
from export_pipeline.transforms.precision.port import Port, port_model
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.precision.models import (
    TOLERANCE,
    answers,
    assert_answers,
    by_path,
    normal,
    save,
    served_types,
    stored_dtypes,
    tf1,
)

TABLE, KERNEL, BIAS = normal(50, 70), normal(70, 9), normal(9) / 100
IDS = np.array([[0, 49], [7, 7]], np.int32)
WANTED = TABLE[IDS].sum(1) @ KERNEL + BIAS


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    def serve(m, ids):
        return tf.reduce_sum(tf.gather(m.table, ids), 1) @ m.kernel + m.bias

    state = {"table": TABLE, "kernel": KERNEL, "bias": BIAS, "slot": normal(70, 9, seed=1)}
    return save(tmp_path_factory.mktemp("source"), serve, IDS, **state)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_every_precision_answers_in_both_loaders(source, tmp_path, precision):
    before = {path: path.read_bytes() for path in source.rglob("*") if path.is_file()}
    plan = port_model(source, tmp_path, precision)
    assert_answers(tmp_path, IDS, WANTED, TOLERANCE[precision])
    storage = (precision or "float32").removeprefix("mixed_")
    stored = stored_dtypes(tmp_path)
    assert (stored["table"], stored["kernel"], stored["bias"]) == (storage, storage, "float32")
    assert "slot" not in stored
    assert list(plan.dropped.values()) == [70 * 9 * 4]
    assert precision_of(SavedModel(tmp_path)) == (precision or "float32")
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8"])
def test_only_a_gathered_table_stays_narrow_in_memory(source, tmp_path, precision):
    port_model(source, tmp_path, precision)
    loaded = tf.saved_model.load(tmp_path)
    assert (loaded.table.dtype.name, loaded.kernel.dtype.name) == (precision, "float32")
    assert served_types(tmp_path)["Cast"] == ["float32"]  # of the fetched rows


def test_float16_holds_numpys_rounding(source, tmp_path):
    port_model(source, tmp_path, "float16")
    kernel = tf.saved_model.load(tmp_path).kernel.numpy()
    np.testing.assert_array_equal(kernel, KERNEL.astype(np.float16).astype(np.float32))


def test_the_graph_and_the_reader_decode_int8_alike(source, tmp_path):
    key = by_path(port_model(source, tmp_path, "int8"))["kernel"].key
    read = Checkpoint(tmp_path / "variables/variables").read(key)
    np.testing.assert_array_equal(tf.saved_model.load(tmp_path).kernel.numpy(), read)


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_port_can_be_wrapped_saved_and_ported_again(source, tmp_path, precision):
    port_model(source, tmp_path / "port", precision)
    inner = tf.saved_model.load(tmp_path / "port")
    save(tmp_path / "wrapped", lambda m, x: 2 * m.inner.serve(x)["y"], IDS, inner=inner)
    assert stored_dtypes(tmp_path / "wrapped")["inner/kernel"] == "float32"
    assert_answers(tmp_path / "wrapped", IDS, 2 * WANTED, TOLERANCE[precision])
    port_model(tmp_path / "wrapped", tmp_path / "again", "float16")
    assert stored_dtypes(tmp_path / "again")["inner/kernel"] == "float16"
    assert_answers(tmp_path / "again", IDS, 2 * WANTED, TOLERANCE[precision])


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("two_layers"), normal(2, 50)
    save(folder / "source", lambda m, x: x @ m.first @ m.second, x, first=TABLE, second=KERNEL)
    port_model(folder / "source", folder / "port", "float16")
    return folder / "port", x, x @ TABLE @ KERNEL


def test_a_port_with_several_widened_weights_can_be_saved_again(two_layers, tmp_path):
    port, x, wanted = two_layers
    loaded = tf.saved_model.load(port)
    tf.saved_model.save(loaded, tmp_path, loaded.signatures)
    assert_answers(tmp_path, x, wanted, TOLERANCE["float16"])


def test_a_port_loads_in_graph_mode(two_layers):
    port, x, wanted = two_layers
    with tf.Graph().as_default(), tf1.Session() as session:
        y = tf.saved_model.load(port).signatures["serving_default"](x=tf.constant(x))["y"]
        session.run([tf1.global_variables_initializer(), tf1.tables_initializer()])
        np.testing.assert_allclose(session.run(y), wanted, atol=TOLERANCE["float16"])


def test_a_port_loads_where_this_project_cannot_be_imported(source, tmp_path):
    port_model(source, tmp_path, "int8")
    script = (
        "import sys; sys.modules['export_pipeline'] = None; import tensorflow as tf;"
        "f = tf.saved_model.load(sys.argv[1]).signatures['serving_default'];"
        "print(float(f(x=tf.constant([[0, 49]]))['y'][0, 0]))"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, check=True)
    assert float(done.stdout) == pytest.approx(WANTED[0, 0], abs=0.01)


@pytest.mark.parametrize(
    "steps",
    [
        ("int8", None),
        ("int8", "float32"),
        ("int8", "float16"),
        ("float16", "int8"),
        ("mixed_bfloat16", None),
        ("mixed_float16", "float32"),
    ],
)
def test_porting_a_port(source, tmp_path, steps):
    port_model(source, tmp_path / "first", steps[0])
    plan = port_model(tmp_path / "first", tmp_path / "second", steps[1])
    assert plan.source_precision == steps[0]
    assert precision_of(SavedModel(tmp_path / "second")) == (steps[1] or steps[0])
    assert_answers(tmp_path / "second", IDS, WANTED, max(map(TOLERANCE.get, steps)))


def test_the_same_port_gives_the_same_bytes(source, tmp_path):
    for name in "ab":
        port_model(source, tmp_path / name, "int8")
    for file in ("saved_model.pb", "variables/variables.index"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


def test_the_fingerprint_is_the_results_own(source, tmp_path):
    port_model(source, tmp_path, "float16")
    old, new = (tf.saved_model.experimental.read_fingerprint(str(f)) for f in (source, tmp_path))
    assert new.checkpoint_hash != old.checkpoint_hash
    assert new.graph_def_program_hash != old.graph_def_program_hash


def test_sizes_and_blame(source, tmp_path):
    sizes = estimate_sizes(source)
    assert sizes["float32"] == 4 * (3500 + 630 + 9)
    assert sizes["float16"] == 2 * (3500 + 630) + 4 * 9
    assert sizes["int8"] == 3500 + 630 + 4 * 2 * (50 + 9) + 4 * 9  # two blocks in 70 values
    port_model(source, tmp_path, "float16", keep_float32=["table"])
    error = np.linalg.norm(KERNEL.astype(np.float16) - KERNEL) / np.linalg.norm(KERNEL)
    assert blame(source, tmp_path) == [("kernel", pytest.approx(error, rel=1e-4))]


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [("kernel", {"kernel"}), ("ta*", {"table"}), ("MatMul", {"kernel"}), ("kern", set())],
)
def test_keep_float32(source, tmp_path, pattern, kept):
    plan = port_model(source, tmp_path, "float16", keep_float32=[pattern])
    assert {path for path, t in by_path(plan).items() if t.storage == "float32"} == {"bias", *kept}
    assert any(pattern in warning for warning in plan.warnings) == (not kept)


def test_signatures_are_renamed(source, tmp_path):
    port_model(source, tmp_path, "float16", signatures={"score": "serving_default"})
    assert list(SavedModel(tmp_path).signatures) == ["score"]
    assert list(tf.saved_model.load(tmp_path).signatures) == ["score"]
    with pytest.raises(ExportError, match=r"no signature 'nope'\. It has: serving_default"):
        port_model(source, tmp_path / "other", signatures={"score": "nope"})


@pytest.mark.parametrize("name", ["", "__saved_model_train_op"])
def test_a_signature_cannot_take_a_name_that_is_empty_or_tensorflows_own(source, tmp_path, name):
    signatures = {"score": "serving_default", name: "serving_default"}
    with pytest.raises(ExportError, match="cannot be a signature's name"):
        port_model(source, tmp_path, signatures=signatures)


def test_an_unknown_precision(source, tmp_path):
    with pytest.raises(ExportError, match="'int4' is not a precision"):
        port_model(source, tmp_path, "int4")


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    hollow = normal(64, 4)
    hollow[:, 1] = 0
    weights = {
        "huge": normal(64, 4) * 1e6,
        "tiny": normal(64, 4) * 1e-7,
        "masked": np.where(normal(64, 4) > 0, -np.inf, 1).astype(np.float32),
        "broken": np.full((64, 4), np.nan, np.float32),
        "hollow": hollow,
        "zeros": np.zeros((64, 4), np.float32),
        "empty": np.zeros((64, 0), np.float32),
        "written": normal(64, 4),
        "variance": np.abs(normal(64, 4)),
    }

    def serve(m, x):
        tf.cond(x[0] > 9, lambda: m.written.assign(m.written * 2), lambda: m.written + 0)
        parts = [getattr(m, name) * x[0] for name in weights if name != "variance"]
        return tf.concat([*parts, tf.math.rsqrt(m.variance + 1e-3)], 1)

    return save(tmp_path_factory.mktemp("awkward"), serve, np.ones(1, np.float32), **weights)


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_awkward_weights_get_a_right_result_and_a_reason(awkward, tmp_path, precision):
    plan = port_model(awkward, tmp_path, precision)
    reasons = {path: t.reason for path, t in by_path(plan).items() if t.storage == "float32"}
    expected = {
        "masked": "NaN or infinity",
        "broken": "NaN or infinity",
        "empty": "empty",
        "written": "serving can write",
        "variance": "normalisation",
    }
    if precision == "float16":
        expected |= {"huge": "beyond float16", "tiny": "too small for float16"}
    assert reasons.keys() == expected.keys()
    assert all(words in reasons[path] for path, words in expected.items())
    x = np.ones(1, np.float32)
    (wanted,) = next(answers(awkward, x))
    for (got,) in answers(tmp_path, x):
        for column, exact in zip(got.T, wanted.T, strict=True):
            scale = np.abs(exact[np.isfinite(exact)]).max(initial=0)
            np.testing.assert_allclose(column, exact, rtol=0, atol=scale / 250)


def test_statistics_and_ids_stay_float32_but_a_table_of_centres_does_not(tmp_path):
    ids = np.arange(5000, dtype=np.float32)
    state = {"centres": normal(100, 50), "image": normal(100, 50), "mean": normal(5000)}
    state |= {"variance": ids + 1, "ids": ids, "edges": ids}

    def serve(m, x):
        scale = tf.math.rsqrt(tf.reshape(m.variance, [1, -1]) + 1e-3)
        parts = [
            tf.square(x[0] - m.centres),
            (x[0] - m.image) / 2,
            x[0] * scale - m.mean * scale,
            tf.cast(tf.gather(m.ids, tf.cast(x, tf.int32)), tf.int32),
            tf.searchsorted(m.edges, x),
        ]
        return tf.stack([tf.cast(tf.reduce_sum(part), tf.float32) for part in parts])

    source = save(tmp_path / "source", serve, ids, **state)
    plans = by_path(port_model(source, tmp_path / "port", "int8"))
    assert plans.keys() == state.keys()
    assert [path for path, plan in plans.items() if plan.storage != "float32"] == ["centres"]


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8"])
def test_ids_held_as_floats_stay_exact(tmp_path, precision):
    ids = np.arange(10_000, 15_000, dtype=np.float32)
    table = np.c_[normal(5000, 63), ids]
    x = np.int32([1, 4999])

    def look_up(m, x):
        return tf.gather(m.ids, x) + tf.gather(m.table, x)[:, -1] + 0 * tf.gather(m.plain, x)[:, 0]

    save(tmp_path / "source", look_up, x, ids=ids, table=table, plain=1000 * normal(5000, 64))
    planner, _ = Port(tmp_path / "source", precision).prepare()
    storage = {t.to_json()["path"]: t.storage for t in planner.plan(precision).tensors}
    assert storage == {"ids": "float32", "table": "float32", "plain": precision}


def test_int8_blocks_run_along_the_summed_axis(tmp_path):
    """Each channel has a scale of its own, so blocks across channels would erase the small ones."""
    scales = np.logspace(-4, 2, 8, dtype=np.float32)
    image = normal(2, 3, 3, 8)
    weights = {
        "plain": normal(72, 8) * scales,
        "turned": normal(8, 72) * scales[:, None],
        "einsum": normal(8, 9, 8) * scales[:, None, None],
        "conv": normal(3, 3, 8, 8) * scales,
        "depthwise": normal(3, 3, 8, 1) * scales[:, None],
        "deconv": normal(1, 1, 8, 72) * scales[:, None],
        "rows": normal(8, 72) * scales[:, None],
    }

    def serve(m, x):
        flat = tf.reshape(x, [2, 72])
        parts = [
            flat @ m.plain,
            tf.matmul(flat, m.turned, transpose_b=True),
            tf.einsum("...ij,kij->...k", tf.reshape(x, [2, 9, 8]), m.einsum),
            tf.nn.conv2d(x, m.conv, 1, "VALID"),
            tf.nn.depthwise_conv2d(x, m.depthwise, [1] * 4, "VALID"),
            tf.nn.conv2d_transpose(flat[:, None, None], m.deconv, [2, 1, 1, 8], 1),
            tf.transpose(tf.gather(m.rows, tf.range(8))),
        ]
        return tf.concat([tf.reshape(part, [-1, 8]) for part in parts], 0) / scales

    source = save(tmp_path / "source", serve, image, **weights)
    plan = port_model(source, tmp_path / "int8", "int8")
    assert {path: tensor.encoding.axes for path, tensor in by_path(plan).items()} == {
        "plain": (0, 1),
        "turned": (1, 2),
        "einsum": (1, 3),
        "conv": (0, 3),
        "depthwise": (0, 2),
        "deconv": (3, 4),
        "rows": (1, 2),
    }
    assert_answers(tmp_path / "int8", image, next(answers(source, image))[0], 0.02)


def test_damage_in_a_dropped_tensor_is_refused(tmp_path):
    x = normal(1, 4)
    save(tmp_path / "source", lambda m, x: x @ m.a, x, a=normal(4, 4), unused=normal(4, 4))
    data = tmp_path / "source/variables/variables.data-00000-of-00001"
    damaged = bytearray(data.read_bytes())
    damaged[100] ^= 1
    data.write_bytes(damaged)
    with pytest.raises(ExportError, match=r"unused.*checksum"):
        port_model(tmp_path / "source", tmp_path / "result", "float16")

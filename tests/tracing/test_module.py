import concurrent.futures
import gc
import threading
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from export_pipeline.transforms import trace_and_update_module
from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.errors import ExportError
from tests.platforms import needs_tf_transform
from tests.tracing import cases
from tests.tracing.answers import assert_answers
from tests.tracing.cases import S, X, serving


def save(module, folder, *names):
    gc.collect()
    tf.saved_model.save(module, folder, {name: getattr(module, name) for name in names})
    return folder


def makes_a_variable(value, before=lambda: None):
    state = []

    @serving(X)
    def serve(x):
        if not state:
            before()
            state.append(tf.Variable(value))
        return x * state[0] * cases.pairs(["k"], [1.0], 0.0).lookup(tf.constant("k"))

    return serve


def hooks():
    graph = tf.compat.v1.get_default_graph()
    return (
        tf.__internal__.function.Function.__get__,
        list(tf_private.resource._RESOURCE_TRACKER_STACK),
        list(graph._variable_creator_stack),
    )


def test_lists_hold_what_the_function_made_and_captured(tmp_path):
    module, path, captured, made = tf.Module(), cases.write("v.txt", "a", "b"), tf.Variable(10), []

    @serving(S)
    def serve(s):
        made[:] = made or [tf.Variable(100)]
        table = tf.lookup.StaticHashTable(cases.by_line(path), -1)
        return tf.cast(table.lookup(s), tf.int32) + captured + made[0]

    concrete = trace_and_update_module(module, serve, "serve", False)

    assert module.serve is concrete
    assert concrete(s=tf.constant(["b"])).numpy() == [111]
    assert [id(v) for v in module.created_variables] == [id(made[0])]
    assert [id(v) for v in module.pruned_variables] == [id(captured), id(made[0])]
    assert [type(table) for table in module.resources] == [tf.lookup.StaticHashTable]
    assert len(module.initializers) == 1
    assert [asset.asset_path.numpy().decode() for asset in module.assets] == [path]
    assert list(module.trackable_objects) == []
    save(module, tmp_path, "serve")
    Path(path).unlink()
    assert_answers(tmp_path, [("serve", {"s": [b"b"]}, {"output_0": [111]})])


def test_many_calls_and_functions_traced_before_lose_nothing(tmp_path):
    module, first, second = tf.Module(), makes_a_variable(2.0), makes_a_variable(3.0)
    second([1.0])

    for name, function in [("first", first), ("second", second), ("again", first)]:
        trace_and_update_module(module, function, name, False)

    assert [v.numpy() for v in module.created_variables] == [2.0, 3.0]
    assert len(module.resources) == 2
    assert_answers(
        save(module, tmp_path, "first", "second", "again"),
        [
            (n, {"x": [1.0]}, {"output_0": [y]})
            for n, y in [("first", 2), ("second", 3), ("again", 2)]
        ],
    )


def test_threads_trace_at_once_and_each_module_gets_its_own(tmp_path):
    before, all_tracing = hooks(), threading.Barrier(4, timeout=60)
    shared, alone = tf.Module(), tf.Module()

    def trace(n):
        function = makes_a_variable(float(n), all_tracing.wait)
        trace_and_update_module(shared if n else alone, function, f"f{n}", False)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(trace, range(4)))

    assert hooks() == before
    assert [v.numpy() for v in alone.created_variables] == [0.0]
    assert sorted(v.numpy() for v in shared.created_variables) == [1.0, 2.0, 3.0]
    assert_answers(
        save(shared, tmp_path, "f1", "f2", "f3"),
        [(f"f{n}", {"x": [2.0]}, {"output_0": [2.0 * n]}) for n in (1, 2, 3)],
    )


def test_state_that_the_module_itself_tracks_is_saved_too(tmp_path):
    module = tf.Module()
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    module.model = keras.Sequential([keras.Input((1,)), dense])
    rows = tf.data.Dataset.from_tensor_slices((["a"], [4.0]))
    module.table = tf.data.experimental.table_from_dataset(rows, default_value=0.0)
    serve = serving(S)(lambda s: module.model(module.table.lookup(s)[:, None]))

    trace_and_update_module(module, serve, "serve", False)

    assert_answers(
        save(module, tmp_path, "serve"), [("serve", {"s": [b"a"]}, {"output_0": [[4.0]]})]
    )


@pytest.mark.parametrize("state", [{}, {"current_state": None}], ids=["new", "after an analysis"])
def test_make_and_track_object_is_honoured(tmp_path, monkeypatch, state):
    needs_tf_transform()
    import tensorflow_transform as tft

    local = threading.local()
    vars(local).update(state)
    monkeypatch.setattr(tft.graph_context.TFGraphContext, "_thread_local", local)
    module = tf.Module()

    @serving(X)
    def serve(x):
        named = tft.make_and_track_object(lambda: cases.Scale(2.0), name="named")
        table = tft.make_and_track_object(lambda: cases.pairs(["k"], [3.0], 0.0))
        return named.up(x) * table.lookup(tf.constant("k"))

    trace_and_update_module(module, serve, "serve", False)

    assert module.named.factor.numpy() == 2.0
    assert {type(item) for item in module.trackable_objects} == {tf.lookup.StaticHashTable}
    assert tft.annotators._OBJECT_TRACKER is None
    assert vars(local) == state
    assert_answers(save(module, tmp_path, "serve"), [("serve", {"x": [1.0]}, {"output_0": [6.0]})])


def test_stripping_keeps_structure_shapes_and_gradients():
    module, gain, calls = tf.Module(), tf.Variable(3.0), tf.Variable(0)

    @serving({"x": X}, tf.RaggedTensorSpec([None, None]))
    def serve(features, rows):
        tf.debugging.assert_positive(features["x"])
        calls.assign_add(1)
        return {"y": features["x"] * gain, "rows": rows + 1.0, "none": None}

    concrete = trace_and_update_module(module, serve, "serve", True)
    with tf.GradientTape() as tape:
        outputs = concrete({"x": tf.constant([-2.0])}, rows=tf.ragged.constant([[1.0], []]))

    assert outputs["y"].numpy() == [-6.0]
    assert (outputs["rows"].to_list(), outputs["none"]) == ([[2.0], []], None)
    assert concrete.structured_outputs["y"].shape.as_list() == [None]
    assert tape.gradient(outputs["y"], gain).numpy() == -2.0
    assert calls.numpy() == 0
    with pytest.raises(tf.errors.InvalidArgumentError):  # The user's own function is as it was.
        serve({"x": tf.constant([-2.0])}, tf.ragged.constant([[1.0]]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (tf.function(lambda x: x), "no input signature"),
        (lambda x: x, "not a tf.function"),
        (serving(X)(lambda x: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_a_failure_leaves_hooks_and_module_as_they_were(function, message):
    module, before = tf.Module(), hooks()

    with pytest.raises(ExportError, match=message):
        trace_and_update_module(module, function, "serve", False)

    assert hooks() == before
    assert not hasattr(module, "serve")

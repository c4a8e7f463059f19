"""The functions on live objects, against arithmetic and against training that was never moved."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline import ExportError
from export_pipeline.transforms import (
    blend_weights,
    optimizer_preconditioner,
    remap_vocabulary,
    transfer_weights,
)
from tests.weights import builders

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
FAMILIES = {
    "keras 3": (keras, keras.optimizers),
    "keras 2": (tf_keras, tf_keras.optimizers),
    "legacy": (tf_keras, tf_keras.optimizers.legacy),
}
each_family = pytest.mark.parametrize(("library", "kinds"), FAMILIES.values(), ids=FAMILIES)


class Net(tf.Module):
    def __init__(self, value, width=2):
        self.first = tf.Variable([value, value], name="first")
        self.heads = {"last": tf.Variable([value] * width, name="last")}
        self.step = tf.Variable(int(value))


def dense(library, units=2, *more):
    return library.Sequential([library.Input((3,)), *more, library.layers.Dense(units)])


def train(model, optimizer, steps=1):
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(X, training=True) - 1) ** 2)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


def push(optimizer, variable, gradient):
    optimizer.apply_gradients([(tf.constant(gradient, tf.float32), variable)])


def test_blend_moves_floats_part_of_the_way_and_leaves_counters():
    target = Net(2.0)
    blend_weights(target, Net(10.0), 0.25)
    assert target.first.numpy().tolist() == target.heads["last"].numpy().tolist() == [4, 4]
    assert target.step.numpy() == 2


def test_blend_at_rate_one_is_an_exact_copy_whatever_was_there():
    target, source = Net(1.0), Net(7.1)
    target.first.assign([np.nan, np.inf])
    blend_weights(target, source)
    assert target.first.numpy().tobytes() == source.first.numpy().tobytes()
    assert target.step.numpy() == 7


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_blend_runs_in_a_function_with_a_tensor_for_its_rate(library):
    target, source = dense(library), dense(library)
    before, other = target.get_weights()[0], source.get_weights()[0]
    update = tf.function(lambda rate: blend_weights(target, source, rate))
    update(tf.constant(0.5))
    update(0.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="from 0 to 1"):
        update(tf.constant(1.5))
    np.testing.assert_allclose(target.get_weights()[0], (before + 3 * other) / 4, atol=1e-6)


@pytest.mark.parametrize(
    ("source", "rate", "message"),
    [
        ({"width": 3}, 0.5, r"heads\['last'\]: float32 \(3,\)"),
        ({}, 1.01, "from 0 to 1"),
        ({}, -0.1, "from 0 to 1"),
        ({}, float("nan"), "from 0 to 1"),
    ],
)
def test_a_refused_blend_changes_nothing(source, rate, message):
    target = Net(2.0)
    with pytest.raises(ExportError, match=message):
        blend_weights(target, Net(10.0, **source), rate)
    assert target.first.numpy().tolist() == [2, 2]


@each_family
@pytest.mark.parametrize("name", ["Adam", "Nadam", "Adagrad", "RMSprop"])
def test_training_goes_on_exactly_after_a_transfer(library, kinds, name):
    model, moved = dense(library), dense(library)
    optimizer, unbuilt = getattr(kinds, name)(0.1), getattr(kinds, name)(0.1)
    train(model, optimizer, 2)
    transfer_weights(model, moved, optimizer, unbuilt)
    train(model, optimizer, 2)
    train(moved, unbuilt, 2)
    np.testing.assert_array_equal(model.get_weights()[0], moved.get_weights()[0])
    assert unbuilt.iterations.numpy() == 4


@each_family
@pytest.mark.parametrize(("kind", "step"), [("RMSprop", -0.1), ("SGD", 0.0)])
def test_a_momentum_crosses_only_to_an_optimizer_of_its_kind(library, kinds, kind, step):
    """RMSprop's first step is 0.1 / sqrt(1 - 0.75), of which half goes on without a gradient."""
    old, new = Net(1.0), Net(5.0)
    optimizer = kinds.RMSprop(0.1, rho=0.75, momentum=0.5)
    other = getattr(keras.optimizers, kind)(0.1, momentum=0.5)
    push(optimizer, old.first, [10, 20])
    transfer_weights(old, new, optimizer, other)
    push(other, new.first, [0, 0])
    np.testing.assert_allclose(new.first, [0.8 + step] * 2, rtol=1e-5)


def test_dropout_draws_the_same_masks_after_a_transfer():
    model, moved = (dense(keras, 2, keras.layers.Dropout(0.5)) for _ in range(2))
    model(X, training=True)
    transfer_weights(model, moved)
    np.testing.assert_array_equal(model(X, training=True), moved(X, training=True))


def test_slots_cross_libraries_and_one_that_a_side_lacks_is_skipped():
    old, new = Net(1.0), Net(5.0)
    optimizer, other = tf_keras.optimizers.legacy.Adam(amsgrad=True), keras.optimizers.Adam()
    push(optimizer, old.first, [10, 20])
    transfer_weights(old, new, optimizer, other)
    [moments] = optimizer_preconditioner(other, [new.first], raw=True)
    np.testing.assert_allclose(moments, [0.1, 0.4], rtol=1e-4)
    assert other.iterations.numpy() == 1


@pytest.mark.parametrize("spelling", ["old", "new", "last", "heads*"])
def test_an_ignored_weight_may_differ_and_stays(spelling):
    old, new = Net(1.0), Net(5.0, width=3)
    ignored = {"old": old.heads["last"], "new": new.heads["last"]}.get(spelling, spelling)
    transfer_weights(old, new, ignore_weights=[ignored])
    assert (new.first.numpy().tolist(), new.heads["last"].numpy().tolist()) == ([1, 1], [5, 5, 5])


def test_a_refused_transfer_changes_nothing():
    new = Net(5.0, width=3)
    with pytest.raises(ExportError, match="last"):
        transfer_weights(Net(1.0), new)
    with pytest.raises(ExportError, match="one type"):
        transfer_weights(type("Other", (Net,), {})(1.0, width=3), new)
    with pytest.raises(ExportError, match="in neither model"):
        transfer_weights(Net(1.0, width=3), new, ignore_weights=["lsat"])
    assert new.first.numpy().tolist() == [5, 5]


@each_family
@pytest.mark.parametrize(
    ("name", "moments"),
    [
        ("Adam", [0.009, 0.016]),
        ("Nadam", [0.009, 0.016]),
        ("Adagrad", [9.1, 16.1]),
        ("Adamax", [9, 16]),
    ],
)
def test_preconditioner(library, kinds, name, moments):
    variable, optimizer = tf.Variable([1.0, 1.0]), getattr(kinds, name)(epsilon=0.01)
    push(optimizer, variable, [3, -4])
    [raw] = optimizer_preconditioner(optimizer, [variable], raw=True)
    [scale] = optimizer_preconditioner(optimizer, [variable])
    np.testing.assert_allclose(raw, moments, rtol=1e-4)
    np.testing.assert_allclose(scale, 1 / (np.sqrt(moments) + 0.01), rtol=1e-4)


@each_family
def test_preconditioner_of_other_optimizers(library, kinds):
    variable = tf.Variable([[1.0, 1.0]], name="unseen")
    assert optimizer_preconditioner(kinds.SGD(), [variable])[0].tolist() == [[1, 1]]
    with pytest.raises(ExportError, match="Adadelta is not supported"):
        optimizer_preconditioner(kinds.Adadelta(), [variable])
    with pytest.raises(ExportError, match="no second moment for unseen"):
        optimizer_preconditioner(kinds.Adam(), [variable])


def test_preconditioner_knows_yogi_by_its_slots():
    class Yogi(tf_keras.optimizers.legacy.Optimizer):
        epsilon = 1.0

    variable, optimizer = tf.Variable([0.0, 0.0]), Yogi("Yogi")
    optimizer.add_slot(variable, "v").assign([9, 1])
    assert optimizer_preconditioner(optimizer, [variable])[0].tolist() == [0.25, 0.5]


@each_family
def test_rows_and_slots_follow_the_mapping(library, kinds):
    old, new = tf.Variable(tf.zeros((2, 3))), tf.Variable(tf.fill((2, 4), -1.0))
    optimizer, new_optimizer = kinds.Adagrad(), kinds.Adagrad()
    push(optimizer, old, [[1, 2, 3], [4, 5, 6]])
    old.assign([[10, 11, 12], [20, 21, 22]])
    remap_vocabulary(old, new, [2, -1, 0, 0], -1, optimizer, new_optimizer)
    assert new.numpy().tolist() == [[12, -1, 10, 10], [22, -1, 20, 20]]
    [sums] = optimizer_preconditioner(new_optimizer, [new], raw=True)
    np.testing.assert_allclose(sums, np.array([[9, 0, 1, 1], [36, 0, 16, 16]]) + 0.1, rtol=1e-6)


def test_factored_slots_move_along_the_axis_that_they_have():
    old, new = tf.Variable(tf.ones((2, 2))), tf.Variable(tf.ones((3, 2)))
    optimizer, new_optimizer = keras.optimizers.Adafactor(), keras.optimizers.Adafactor()
    push(optimizer, old, [[1, 1], [3, 3]])
    new_optimizer.build([new])
    remap_vocabulary(old, new, [1, -1, 0], 0, optimizer, new_optimizer)
    np.testing.assert_allclose(new_optimizer._r[0], [9, 0, 1], rtol=1e-5)
    np.testing.assert_allclose(new_optimizer._c[0], [5, 5], rtol=1e-5)


@pytest.mark.parametrize(
    ("mapping", "axis", "message"),
    [
        ([0, 1], 0, "must be 3 whole numbers"),
        ([0, 1, 2], 0, "names row 2"),
        ([0, 1, -2], 0, "names row -2"),
        ([0.0, 1.0, 1.0], 0, "whole numbers"),
        ([0, 1], 1, "not only along axis 1"),
        ([0, 1], 2, "no axis 2"),
    ],
)
def test_a_refused_remap_names_the_variable_and_changes_nothing(mapping, axis, message):
    new = tf.Variable(tf.zeros((3, 2)), name="table")
    with pytest.raises(ExportError, match=message) as refusal:
        remap_vocabulary(tf.Variable(tf.ones((2, 2))), new, mapping, axis)
    assert "table" in str(refusal.value)
    assert not new.numpy().any()


def test_shards_and_mutable_tables_are_transferred_too():
    old, new = builders.sharded(), builders.sharded()
    old.table.assign(tf.ones((5, 2)))
    for module, word in ((old, "kept"), (new, "stale")):
        module.counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
        module.counts.insert([word], [7])
    transfer_weights(old, new, ignore_weights=["counts"])
    assert new.serve(np.arange(5)).numpy().tolist() == [[1, 1]] * 5
    assert new.counts.lookup(["kept", "stale"]).numpy().tolist() == [0, 7]
    transfer_weights(old, new)
    assert new.counts.lookup(["kept", "stale"]).numpy().tolist() == [7, 0]

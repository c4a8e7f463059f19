"""restore, blend and average on files, against arithmetic."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from pydantic import ValidationError

from export_pipeline import ExportError
from export_pipeline.config.steps import WeightStep
from export_pipeline.transforms.precision.port import port_model
from tests.weights.support import Linear, ask, run_steps, saved, stored, tf1_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Answers 1.5 to an input of 1; weights made from v answer 1.5 v."""
    return saved(Linear(1), tmp_path_factory.mktemp("model"))


def answer(work):
    return ask(work.reference, x=[[1.0]])[0, 0]


def named(scope, value):
    return {f"{scope}dense/kernel": [[value, value]], f"{scope}dense/bias": [value / 2] * 2}


def written(prefix, **objects):
    return tf.train.Checkpoint(**objects).write(str(prefix))


def agent(kind, prefix):
    values = {"global": 2.0, "online": 4.0, "target": 8.0}
    if kind == "tf2":
        return written(
            prefix, main=tf.train.Checkpoint(**{k: Linear(v) for k, v in values.items()})
        )
    tensors = {key: x for k, v in values.items() for key, x in named(f"main/{k}/", v).items()}
    slots = {"main/online/dense/kernel/Adam": [[9.0, 9.0]], "beta1_power": 0.9, "global_step": 7}
    return tf1_checkpoint(prefix, tensors | slots)


def test_restore_takes_the_newest_by_number_through_a_wrapper(model, tmp_path):
    for step in (9, 10, 2):
        written(tmp_path / f"run/ckpt-{step}", net=Linear(step), step=tf.Variable(step))
    work = run_steps(tmp_path, model, {"restore": {"from": str(tmp_path / "run")}})
    assert answer(work) == 15
    assert work.notes["weights"][0]["inputs"][0]["path"].endswith("ckpt-10")
    assert ask(model, x=[[1.0]])[0, 0] == 1.5


@pytest.mark.parametrize("kind", ["tf1", "tf2"])
def test_restore_and_blend_choose_scopes_of_one_checkpoint(model, tmp_path, kind):
    prefix = agent(kind, tmp_path / "agent")
    restore = {"restore": {"from": prefix, "scope": "main/target/"}}
    blend = {"blend": {"with": prefix, "scope": "main/online", "rate": 0.25}}
    assert answer(run_steps(tmp_path, model, restore, blend)) == 1.5 * (0.75 * 8 + 0.25 * 4)
    with pytest.raises(ExportError, match="main/target/dense/kernel"):
        run_steps(tmp_path, model, {"restore": {"from": prefix}})
    with pytest.raises(
        ExportError, match=r"main/onlin` matches no weight. There are:\s+main/online"
    ):
        run_steps(tmp_path, model, {"restore": {"from": prefix, "scope": "main/onlin"}})


@pytest.mark.parametrize("kind", ["tf1", "tf2"])
def test_global_online_and_target_are_synced_within_a_checkpoint(tmp_path, kind):
    work = run_steps(
        tmp_path,
        agent(kind, tmp_path / "agent"),
        {"blend": {"scope": "main/global", "into": "main/online"}},
        {"blend": {"scope": "main/online", "into": "main/target", "rate": 0.5}},
    )
    result = stored(work.reference)
    kernels = [result[f"main/{name}/dense/kernel"][0][0] for name in ("global", "online", "target")]
    assert kernels == [2, 2, 5]
    assert kind == "tf2" or result["main/online/dense/kernel/Adam"] == [[9, 9]]


def test_names_match_whatever_number_keras_gave_the_model(model, tmp_path):
    step = {"from": tf1_checkpoint(tmp_path / "ckpt", named("sequential_3/", 4.0))}
    assert answer(run_steps(tmp_path, model, {"restore": step})) == 6


def test_near_misses_are_named_and_then_renamed_or_ignored(model, tmp_path):
    tensors = {"dense/kernal": [[4.0, 4.0]], "dense/bias": [1.0, 1.0], "optimizer/gain": [1.0]}
    step = {"from": tf1_checkpoint(tmp_path / "ckpt", tensors)}
    with pytest.raises(
        ExportError, match=r"(?s)dense/kernel; nearest: dense/kernal.*optimizer/gain"
    ):
        run_steps(tmp_path, model, {"restore": step})
    renamed = step | {"rename": {"kernal": "kernel"}, "ignore": "optimizer/*"}
    assert answer(run_steps(tmp_path, model, {"restore": renamed})) == 5
    assert (
        answer(run_steps(tmp_path, model, {"restore": step | {"ignore": ["kern?l", "gain"]}})) == 2
    )


def test_a_layer_of_another_name_is_not_taken_for_a_wrapper(model, tmp_path):
    other = tf.train.Checkpoint(kernel=tf.Variable([[3.0, 3.0]]), bias=tf.Variable([1.0, 1.0]))
    step = {"from": written(tmp_path / "ckpt", head=other)}
    with pytest.raises(ExportError, match="nearest: head/kernel"):
        run_steps(tmp_path, model, {"restore": step})
    assert (
        answer(run_steps(tmp_path, model, {"restore": step | {"rename": {"head": "dense"}}})) == 4
    )


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (
            [[1.0, 1.0, 1.0]],
            r"dense/kernel is float32 \[1, 2\], and dense/kernel is float32 \[1, 3\]",
        ),
        ([[1, 1]], "dense/kernel is int32"),
        (np.array([[1e300, 0]]), "dense/kernel would hold 1e"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(model, tmp_path, kernel, message):
    prefix = tf1_checkpoint(tmp_path / "ckpt", named("", 1.0) | {"dense/kernel": kernel})
    with pytest.raises(ExportError, match=message):
        run_steps(tmp_path, model, {"restore": {"from": prefix}})


def test_narrow_ports_stand_on_either_side(tmp_path):
    wide, narrow = saved(Linear(2, 4096), tmp_path / "wide"), tmp_path / "narrow"
    port_model(saved(Linear(6, 4096), tmp_path / "six"), narrow, "float16")
    assert answer(run_steps(tmp_path, wide, {"restore": {"from": str(narrow)}})) == 9
    work = run_steps(tmp_path, narrow, {"blend": {"with": str(wide), "rate": 0.5}})
    assert (answer(work), work.precision) == (6, "float16")


@pytest.mark.parametrize(
    ("library", "kind"),
    [
        (keras, keras.optimizers.Adam),
        (tf_keras, tf_keras.optimizers.Adam),
        (tf_keras, tf_keras.optimizers.legacy.Adam),
    ],
)
def test_keras_weights_and_slots_are_told_apart_wherever_they_are_keyed(tmp_path, library, kind):
    def trained(gradient):
        net = library.Sequential([library.Input((2,)), *map(library.layers.Dense, (2, 2))])
        optimizer = kind()
        for_each = enumerate(net.trainable_variables, 1)
        optimizer.apply_gradients([(tf.fill(v.shape, gradient * n), v) for n, v in for_each])
        return net, optimizer

    (net, optimizer), (other, other_optimizer) = trained(1.0), trained(10.0)
    source = written(tmp_path / "source", net=net, opt=optimizer)
    step = {"from": written(tmp_path / "other", model=other, optimizer=other_optimizer)}
    work = run_steps(tmp_path, source, {"restore": step})
    tf.train.Checkpoint(net=net, opt=optimizer).read(str(work.reference)).assert_consumed()
    states = [
        o.variables() if callable(o.variables) else o.variables
        for o in (optimizer, other_optimizer)
    ]
    for got, wanted in zip(net.weights + states[0], other.weights + states[1], strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())


@pytest.mark.parametrize(
    ("kind", "momentum"),
    [
        (lambda: keras.optimizers.Adam(), 0.2),
        (lambda: keras.optimizers.SGD(0.1, momentum=0.9), 0.2),
        (lambda: tf_keras.optimizers.legacy.SGD(0.1, momentum=0.9), 0.2),
        (lambda: tf_keras.optimizers.legacy.RMSprop(0.3, rho=0.75, momentum=0.9), 0.6),
        (lambda: tf_keras.optimizers.RMSprop(0.3, rho=0.75, momentum=0.9), 0.6),
    ],
    ids=["Adam", "SGD", "legacy SGD", "legacy RMSprop", "RMSprop"],
)
def test_rmsprop_takes_no_momentum_but_an_rmsprops(tmp_path, kind, momentum):
    def trained(name, optimizer, gradient):
        weight = tf.Variable([1.0], name="w")
        optimizer.apply_gradients([(tf.constant([gradient]), weight)])
        return written(tmp_path / name, w=weight, optimizer=optimizer), weight

    ours = keras.optimizers.RMSprop(0.1, rho=0.75, momentum=0.9)
    source, weight = trained("source", ours, 1.0)
    other, _ = trained("other", kind(), 50.0)
    work = run_steps(tmp_path, source, {"restore": {"from": other}})
    tf.train.Checkpoint(w=weight, optimizer=ours).read(str(work.reference)).assert_consumed()

    # After one step the momentum is the learning rate / sqrt(1 - rho). Adam has 5, and SGD -5.
    assert ours.variables[-1].numpy() == pytest.approx([momentum], rel=1e-5)


def test_average_sums_wide_and_takes_the_newest_counter(tmp_path):
    # In float16 the sum overflows; in float32 the ones vanish beside 2 ** 24.
    for step, single in zip((1, 8, 9, 10, 11), (5.0, 2.0**24, 1.0, 1.0, 2.0), strict=True):
        tensors = {"half": np.float16([60000]), "single": [single], "step": step, "seen": [step, 1]}
        tf1_checkpoint(tmp_path / f"run/ckpt-{step}", tensors)
    first, run = tmp_path / "run/ckpt-1", str(tmp_path / "run")
    expected = {"half": [60000], "single": [2**22 + 1], "step": 11, "seen": [11, 1]}
    listed = [f"{run}/ckpt-{step}" for step in (11, 8, 10, 9)]
    for step in ({"from": run, "last": 4}, {"from": listed}, {"from": f"{run}/*.index", "last": 4}):
        assert stored(run_steps(tmp_path, first, {"average": step}).reference) == expected
    assert (
        "found only 5"
        in run_steps(tmp_path, first, {"average": {"from": run, "last": 9}}).warnings[0]
    )


def test_a_mutable_table_is_restored_at_its_new_size(tmp_path):
    def counts(words):
        module = Linear(1)
        module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
        module.table.insert(words, [7.0] * len(words))
        module.look = tf.function(
            module.table.lookup, input_signature=[tf.TensorSpec([1], tf.string, "x")]
        )
        return module

    module = counts(["a"])
    tf.saved_model.save(module, str(tmp_path / "model"), module.look)
    step = {"from": written(tmp_path / "ckpt", model=counts(["b", "c"]))}
    assert ask(run_steps(tmp_path, tmp_path / "model", {"restore": step}).reference, x=["c"]) == [7]


@pytest.mark.parametrize(
    "step",
    [
        {},
        {"restore": {"from": "a"}, "blend": {"with": "b"}},
        {"blend": {"with": "b", "rate": 1.5}},
        {"blend": {"with": "b", "rate": float("nan")}},
        {"blend": {"rate": 0.5}},
        {"average": {"from": []}},
        {"remap_vocabulary": {"variable": ["a", "b"], "old": "o", "new": "n", "axis": [0]}},
    ],
)
def test_settings_that_make_no_sense_are_refused(step):
    with pytest.raises(ValidationError):
        WeightStep(**step)

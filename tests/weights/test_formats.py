"""Weight steps and the two training formats, through trace, port and the gate."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline import ExportError
from export_pipeline.config.settings import Settings
from export_pipeline.plan.inputs import Inputs
from export_pipeline.stages.port import port
from export_pipeline.stages.trace import trace
from export_pipeline.stages.verify import verify
from export_pipeline.stages.weights import weights
from export_pipeline.stages.work import Work
from tests.weights import builders
from tests.weights.builders import X
from tests.weights.support import ask, run_steps, stored, tf1_checkpoint

v1 = tf.compat.v1
NET = "tests.weights.builders:net"


def through(stages, scratch, work):
    for stage in stages:
        work = stage(work, Path(tempfile.mkdtemp(dir=scratch)))
    return work


def export(scratch, source, stages=(trace, weights, port, verify), **settings):
    inputs = Inputs(Settings(name="test", source=str(source), **settings))
    return through(stages, scratch, Work(inputs.settings))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A step that restores a checkpoint, its answers, and its answers one training step later."""
    model = builders.net()
    model.train_on_batch(X, X)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    prefix = checkpoint.save(str(tmp_path_factory.mktemp("run") / "ckpt"))
    answers = model(X).numpy()
    model.train_on_batch(X, X)
    return {"restore": {"from": prefix}}, answers, model(X).numpy()


def test_a_keras_builder_serves_its_training_checkpoint(tmp_path, trained):
    restore, answers, _ = trained
    work = export(tmp_path, NET, weights=[restore])
    np.testing.assert_allclose(ask(work.result, x=X), answers, atol=1e-6)


def test_weights_that_serving_does_not_read_need_no_ignore(tmp_path):
    prefix = tf.train.Checkpoint(agent=builders.actor_and_critic(4)).save(str(tmp_path / "ckpt"))
    source = "tests.weights.builders:actor_and_critic"
    work = export(tmp_path, source, weights=[{"restore": {"from": prefix}}])
    assert ask(work.result, x=[[1.0]]).tolist() == [[6, 6]]


def test_training_goes_on_from_a_published_checkpoint(tmp_path, trained):
    restore, _, later = trained
    work = export(tmp_path, NET, weights=[restore], format="checkpoint")
    assert work.notes["gate"]["max_error"] == 0
    for wrap in (tf.train.Checkpoint, lambda model: tf.train.Checkpoint(model=model)):
        model = builders.net()
        model.optimizer.build(model.trainable_variables)
        wrap(model).restore(tf.train.latest_checkpoint(work.result)).assert_consumed()
        model.train_on_batch(X, X)
        np.testing.assert_array_equal(model(X), later)


def test_a_tf1_saver_restores_a_published_checkpoint_and_the_gate_can_refuse_one(tmp_path):
    for step in (1, 2):
        tensors = {"w": [2.0 * step], "w/Momentum": [4.0 * step], "global_step": np.int64(step)}
        tf1_checkpoint(tmp_path / f"run/ckpt-{step}", tensors)
    average = {"average": {"from": str(tmp_path / "run")}}
    work = export(tmp_path, tmp_path / "run", weights=[average], format="checkpoint")
    with tf.Graph().as_default(), v1.Session() as session:
        loss = tf.reduce_sum(v1.get_variable("w", [1]))
        v1.train.MomentumOptimizer(1.0, 0.9).minimize(loss, v1.train.create_global_step())
        v1.train.Saver().restore(session, str(work.result / "ckpt"))
        assert [value.tolist() for value in session.run(v1.global_variables())] == [[3], 2, [6]]
    tf1_checkpoint(work.result / "ckpt", tensors | {"w": [3.0]})
    with pytest.raises(ExportError, match=r"differ:\s+w/Momentum$"):
        through([verify], tmp_path, work)


@pytest.mark.parametrize(("data", "is_kept"), [("rows.csv", True), ("/acme/rows.csv", False)])
def test_a_tf1_graph_goes_along_unless_it_holds_a_path(tmp_path, data, is_kept):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.io.read_file(data)
        session.run(v1.get_variable("w", [1]).initializer)
        prefix = v1.train.Saver(sharded=True).save(session, str(tmp_path / "ckpt"))
    work = export(tmp_path, prefix, format="checkpoint")

    assert (work.result / "ckpt.meta").exists() == is_kept
    assert ("absolute paths" in str(work.warnings)) != is_kept


def test_a_mixed_keras_file_keeps_weights_and_slots_and_the_gate_can_refuse_one(tmp_path, trained):
    restore, answers, _ = trained
    work = export(tmp_path, NET, weights=[restore], format="keras", precision="mixed_float16")
    file = work.result / "model.keras"
    model = keras.models.load_model(file, {"Doubled": builders.Doubled})
    assert (model.layers[0].compute_dtype, model.weights[0].dtype) == ("float16", "float32")
    assert model.optimizer.inner_optimizer.iterations.numpy() == 1
    np.testing.assert_allclose(model(X), answers, atol=0.02)
    model.layers[1].bias.assign_add([9.0, 9.0])
    model.save(file)
    with pytest.raises(ExportError, match="gate refused"):
        through([verify], tmp_path, work)


def test_a_keras_file_remembers_its_pinned_layers_from_export_to_export(tmp_path):
    kinds = ["mixed_bfloat16", "float32", "mixed_bfloat16", "float32"]
    source = tmp_path / "mixed.keras"
    layers = [keras.layers.Dense(2, dtype=kind) for kind in kinds]
    keras.Sequential([keras.Input((2,)), *layers]).save(source)
    for precision in ("float32", "mixed_bfloat16"):
        source = export(tmp_path, source, format="keras", precision=precision, verify="none").result
    model = keras.models.load_model(source / "model.keras")
    assert [layer.dtype_policy.name for layer in model.layers] == kinds


@pytest.mark.parametrize(
    ("library", "kinds"),
    [
        (keras, keras.optimizers),
        (tf_keras, tf_keras.optimizers),
        (tf_keras, tf_keras.optimizers.legacy),
    ],
)
def test_training_goes_on_from_the_optimizer_in_an_h5_file(tmp_path, library, kinds):
    model = library.Sequential([library.Input((2,)), library.layers.Dense(2)])
    model.compile(kinds.Adam(0.1), "mean_squared_error", run_eagerly=True)
    model.train_on_batch(X, 9 * X)
    model.save(str(tmp_path / "model.h5"))
    work = export(tmp_path, tmp_path / "model.h5", format="keras", verify="none")
    resumed = library.models.load_model(work.result / "model.keras")
    resumed.run_eagerly = True
    for one in (model, resumed):
        one.train_on_batch(X, -X)
    np.testing.assert_allclose(resumed(X), model(X), atol=1e-5)


def test_fine_tuned_weights_reach_a_published_checkpoint(tmp_path):
    # The actor answers 3 for 0 in both outputs, so its bias of 1 has the gradient 3.
    np.savez(tmp_path / "rows.npz", x=np.float32([[1]]), y=np.float32([[0, 0]]))
    step = {"data": str(tmp_path / "rows.npz"), "label": "y", "loss": "mse", "steps": 1}
    step |= {"optimizer": "sgd", "learning_rate": 0.25}
    source, module = "tests.weights.builders:actor_and_critic", builders.actor_and_critic()
    work = export(
        tmp_path, source, args={"value": 2}, weights=[{"finetune": step}], format="checkpoint"
    )
    tf.train.Checkpoint(module).restore(str(work.result / "ckpt")).assert_consumed()
    assert (module.actor.bias[0].numpy(), module.critic.bias[0].numpy()) == (0.25, -1)
    assert list(work.result.glob("assets.extra/finetune/events.*"))


def test_a_change_that_only_training_sees_changes_a_builders_digest(tmp_path):
    def digest(rate):
        keras.backend.clear_session(free_memory=False)
        source, args = "tests.weights.builders:constant_net", {"learning_rate": rate}
        work = export(tmp_path, source, [trace], args=args, format="keras", verify="none")
        return work.notes["source"]["digest"]

    assert digest(0.1) == digest(0.1) != digest(0.2)


def with_lambda():
    return keras.Sequential([keras.Input((2,), name="x"), keras.layers.Lambda(lambda x: 2 * x)])


def test_the_bytecode_in_a_keras_file_names_no_folder(tmp_path):
    work = export(tmp_path, f"{__name__}:with_lambda", format="keras")
    layer = keras.models.load_model(work.result / "model.keras", safe_mode=False).layers[0]
    assert layer.function.__code__.co_filename == "test_formats.py"


def test_the_keras_format_needs_a_keras_model(tmp_path):
    with pytest.raises(ExportError, match="needs a Keras model"):
        export(tmp_path, "tests.weights.builders:actor_and_critic", verify="none", format="keras")


@pytest.mark.parametrize("format_", ["savedmodel", "checkpoint"])
def test_a_random_start_counts_only_where_it_outlasts_the_steps(tmp_path, trained, format_):
    def digest(step):
        keras.backend.clear_session()  # Layers are numbered as in a new process.
        work = export(tmp_path, NET, [trace], weights=[step], format=format_, verify="none")
        return work.notes["source"]["digest"]

    restore = trained[0]
    in_part = {"restore": restore["restore"] | {"ignore": "kernel"}}
    assert digest(restore) == digest(restore)
    assert digest(in_part) != digest(in_part)


def test_a_sharded_variable_is_restored_into_other_shards_and_back_into_one(tmp_path):
    rows = np.arange(10, dtype=np.float32).reshape(5, 2)
    trained = builders.sharded((2, 2, 1))
    trained.table.assign(rows)
    steps = [{"restore": {"from": tf.train.Checkpoint(model=trained).save(str(tmp_path / "c"))}}]
    source = "tests.weights.builders:sharded"
    work = export(tmp_path, source, [trace, weights], weights=steps)
    assert ask(work.reference, x=range(5)).tolist() == rows.tolist()

    whole = tf1_checkpoint(tmp_path / "whole", {"table": 0 * rows})
    back = run_steps(tmp_path, whole, {"restore": {"from": str(work.reference)}})
    assert stored(back.reference) == {"table": rows.tolist()}
    with pytest.raises(ExportError, match=r"make up \[4, 2\] in the model"):
        export(tmp_path, source, [trace, weights], weights=steps, args={"rows": [2, 2]})

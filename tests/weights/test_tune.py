"""The finetune step, on SavedModels without their code."""

import pytest
import tensorflow as tf

from export_pipeline import ExportError
from tests.weights.support import Linear, ask, run_steps, saved, tf1_checkpoint

v1 = tf.compat.v1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(Linear(2, width=1), tmp_path_factory.mktemp("model"))


@pytest.fixture
def step(tmp_path):
    """At x = 2 the model is off by 4, so the gradients are 16 for the kernel and 8 for the bias."""
    (tmp_path / "rows.csv").write_text("x,y\n2,1\n2,1\n")
    training = {"loss": "mse", "optimizer": "sgd", "learning_rate": 0.0625, "steps": 1}
    return {"data": str(tmp_path / "rows.csv"), "label": "y"} | training


def test_one_step_of_gradient_descent(model, tmp_path, step):
    work = run_steps(tmp_path, model, {"finetune": step})
    assert ask(work.reference, x=[[0.0], [1.0]]).tolist() == [[0.5], [1.5]]
    assert work.notes["weights"][0]["best_loss"] == 1.5**2
    assert list(work.reference.glob("assets.extra/finetune/events.out.tfevents.*"))
    work = run_steps(tmp_path, model, {"finetune": step | {"train": "bias"}})
    assert ask(work.reference, x=[[0.0], [1.0]]).tolist() == [[0.5], [2.5]]


def test_the_rows_that_fill_a_fixed_batch_do_not_count(tmp_path, step):
    """The errors are 4 at x = 2 and 0 at x = 0, so the mean gradients are 8 and 4."""
    module = Linear(2, width=1)
    fixed = tf.function(lambda x: module(x), input_signature=[tf.TensorSpec((8, 1))])
    tf.saved_model.save(module, str(tmp_path / "model"), fixed)
    (tmp_path / "rows.csv").write_text("x,y\n2,1\n0,1\n")
    work = run_steps(tmp_path, tmp_path / "model", {"finetune": step})
    assert ask(work.reference, x=[[0.0], [1.0]] * 4)[:2].tolist() == [[0.75], [2.25]]


def test_a_model_with_a_loop(tmp_path, step):
    module = Linear(2, width=1)

    @tf.function(input_signature=[tf.TensorSpec((None, 1))])
    def looped(x):
        for _ in tf.range(tf.minimum(1, tf.size(x))):
            x = x @ module.dense.kernel + module.dense.bias
        return x

    tf.saved_model.save(module, str(tmp_path / "model"), looped)
    work = run_steps(tmp_path, tmp_path / "model", {"finetune": step})
    assert ask(work.reference, x=[[0.0], [1.0]]).tolist() == [[0.5], [1.5]]


def test_a_tf1_model(tmp_path, step):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 1])
        y = x * v1.get_variable("kernel", initializer=2.0) + v1.get_variable(
            "bias", initializer=1.0
        )
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
    work = run_steps(tmp_path, tmp_path / "model", {"finetune": step})
    assert ask(work.reference, x=[[0.0], [1.0]]).tolist() == [[0.5], [1.5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 1e30, "steps": 5}, "loss is not finite"),
        ({"label": None}, "Set `label`"),
        ({"output": "logits"}, "Set `output` to one of: output_0"),
        ({"train": ["head"]}, "dense/kernel"),
    ],
)
def test_bad_input(model, tmp_path, step, change, message):
    with pytest.raises(ExportError, match=message):
        run_steps(tmp_path, model, {"finetune": step | change})


def test_a_checkpoint_alone_cannot_be_trained(tmp_path, step):
    with pytest.raises(ExportError, match="no graph to train through"):
        run_steps(tmp_path, tf1_checkpoint(tmp_path / "ckpt", {"w": 1.0}), {"finetune": step})

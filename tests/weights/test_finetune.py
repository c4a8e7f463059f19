"""finetune on live models, against gradient descent worked out by hand."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from export_pipeline import ExportError
from export_pipeline.transforms import finetune, progress

ONES = [(np.ones((2, 1), np.float32), np.ones(2, np.float32))]


class Line(tf.Module):
    """On `ONES`, its mean squared error is (slope - 1) ** 2."""

    def __init__(self, slope=3.0):
        self.slope = tf.Variable(slope)

    def __call__(self, x):
        return self.slope * x


def descend(model, dataset=ONES, rate=0.25, **settings):
    return finetune(model, dataset, loss="mse", optimizer="sgd", learning_rate=rate, **settings)


def test_steps_follow_the_gradient_with_l2_and_report_progress():
    model, seen = Line(), []
    with progress.listening(lambda *report: seen.append(report)):
        outcome = descend(model, steps=2, window=1, l2=0.5)
    # The gradient is 2 (w - 1) + w, so w goes 3, 1.25, 0.8125.
    assert model.slope.numpy() == 0.8125
    assert outcome.losses == pytest.approx([(w - 1) ** 2 + w**2 / 2 for w in (3, 1.25, 0.8125)])
    assert seen == [("fine-tuning", 1, 2), ("fine-tuning", 2, 2)]


def test_it_stops_once_gains_stay_below_min_delta():
    # Losses are 4, 1, 1/4, 1/16, ...: the gain of step 3 is the last above 0.1.
    outcome = descend(Line(), steps=100, window=1, patience=2, min_delta=0.1)
    assert (outcome.steps, outcome.stopped_early) == (5, True)


def test_the_best_weights_are_kept_when_training_turns_worse():
    model = Line()
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([0], [0.25, 2.0])
    outcome = finetune(
        model, ONES, loss="mse", optimizer=keras.optimizers.SGD(rates), steps=4, window=1
    )
    assert outcome.losses == [4, 1, 9, 81, 729]
    assert (model.slope.numpy(), outcome.best_step) == (2, 1)


def test_weights_stay_when_no_step_helps():
    model = Line()
    assert descend(model, rate=2.0, steps=6, window=3).best_step == 0
    assert model.slope.numpy() == 3


def test_a_generator_is_used_once_and_to_its_end():
    model = Line()
    assert descend(model, iter(ONES * 2), steps=9, window=1).steps == 2
    assert model.slope.numpy() == 1.5


def test_a_loss_that_is_not_finite_fails_and_undoes_the_training():
    model = Line()
    with pytest.raises(ExportError, match=r"not finite \(nan\) after 2 steps"):
        descend(model, [*ONES, *ONES, (ONES[0][0] * np.nan, ONES[0][1])], window=1)
    assert model.slope.numpy() == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "mes"}, "no loss 'mes'"),
        ({"loss": "mse", "optimizer": "adma"}, "no optimizer 'adma'"),
        ({"loss": "mse", "patients": 1}, "no setting 'patients'"),
        ({"loss": "mse", "steps": 0}, "steps must be 1 or more"),
        ({}, "needs a loss"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ExportError, match=message):
        finetune(Line(), ONES, **settings)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_tensorboard_reads_the_figures_of_a_classifier(library, tmp_path):
    model = library.Sequential([library.Input((1,)), library.layers.Dense(2, use_bias=False)])
    model.set_weights([np.array([[-1.0, 1.0]])])
    # It predicts 0, 1, 1, 1, 0: one true and two false positives, and one false negative.
    rows = tf.data.Dataset.from_tensors(([[-1.0], [1], [1], [1], [-1]], [0, 0, 0, 1, 1]))
    finetune(
        model,
        rows,
        loss="sparse_categorical_crossentropy",
        steps=2,
        window=2,
        learning_rate=1e-9,
        log_dir=tmp_path,
    )
    events = EventAccumulator(str(tmp_path)).Reload()
    first = {
        tag: tf.make_ndarray(events.Tensors(tag)[0].tensor_proto)
        for tag in events.Tags()["tensors"]
    }
    assert first.pop("confusion_matrix")[1:, 1:].tolist() == [[b"1", b"2"], [b"1", b"1"]]
    loss = (2 * np.log1p(np.exp(-2)) + 3 * np.log1p(np.exp(2))) / 5
    assert first == pytest.approx(
        {"loss": loss, "accuracy": 0.4, "precision": 1 / 3, "recall": 0.5}
    )


def test_a_named_loss_takes_a_sole_named_output_and_refuses_several():
    weight, data = tf.Variable(0.0), [(np.ones(1), {"y": np.ones(1)})]
    settings = {"loss": "mse", "optimizer": "sgd", "learning_rate": 0.25, "steps": 1}
    finetune(lambda x: {"y": weight * x}, data, **settings)
    assert weight.numpy() == 0.5
    with pytest.raises(ExportError, match="2 outputs"):
        finetune(lambda x: {"y": weight * x, "z": x}, data, **settings)

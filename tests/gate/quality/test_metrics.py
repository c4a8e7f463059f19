"""Expected values come from scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sk

from export_pipeline.transforms.gate.quality.scores import Scores
from tests.gate.quality.rows import labelled, values

ROWS = 300


@pytest.fixture
def random():
    return np.random.default_rng(0)


def noisy_logits(random, truth, classes):
    """Rounded, so that many scores tie."""
    return np.round(1.5 * np.eye(classes)[truth] + random.normal(size=(*truth.shape, classes)))


def classified(truth, predicted, average):
    return {
        "accuracy": sk.accuracy_score(truth, predicted),
        "precision": sk.precision_score(truth, predicted, average=average, zero_division=0),
        "recall": sk.recall_score(truth, predicted, average=average, zero_division=0),
    }


@pytest.mark.parametrize("form", ["logit", "probability", "column", "two logits", "two chances"])
def test_binary(random, form):
    truth = (random.random(ROWS) < 0.3).astype(int)
    logit = np.round(2 * truth - 1 + random.normal(size=ROWS))
    chance = special.expit(logit)
    output = {
        "logit": logit,
        "probability": chance,
        "column": chance[:, None],
        "two logits": np.c_[0 * logit, logit],
        "two chances": np.c_[1 - chance, chance],
    }[form]
    wanted = classified(truth, chance > 0.5, "binary")
    wanted |= {"auc": sk.roc_auc_score(truth, chance), "log_loss": sk.log_loss(truth, chance)}
    assert values(labelled(truth, output)) == pytest.approx(wanted)


def test_a_certain_and_wrong_answer_has_a_finite_loss():
    truth, chance = [0, 1, 1], np.float32([1, 1, 0.75])
    loss = values(labelled(truth, chance))["log_loss"]
    assert loss == pytest.approx(sk.log_loss(truth, chance), rel=1e-5)


@pytest.mark.parametrize("form", ["logits", "probabilities", "one-hot", "names", "best first"])
def test_several_classes(random, form):
    truth = random.integers(4, size=ROWS)
    logits = noisy_logits(random, truth, 4) + np.arange(4) / 8
    chances = special.softmax(logits, axis=1)
    names = np.array([b"ant", b"bee", b"cat", b"dog"], object)
    order = np.argsort(-chances, axis=1)
    labels, answer = {
        "logits": (truth, logits),
        "probabilities": (truth[:, None].astype(float), chances),
        "one-hot": (np.eye(4)[truth], chances),
        "names": (names[truth], {"scores": chances, "classes": np.tile(names, (ROWS, 1))}),
        "best first": (
            names[truth],
            {"scores": np.take_along_axis(chances, order, 1), "classes": names[order]},
        ),
    }[form]
    found = values(labelled(labels, answer))
    # Whether two softmaxes tie exactly depends on how they were rounded.
    auc = sk.roc_auc_score(truth, chances, multi_class="ovr")
    assert found.pop("auc") == pytest.approx(auc, abs=1e-3 if form == "logits" else 1e-12)
    wanted = classified(truth, logits.argmax(axis=1), "macro")
    found.pop("hit_rate", None)
    assert found == pytest.approx(wanted | {"log_loss": sk.log_loss(truth, chances)})


def test_class_ids_with_a_class_that_is_never_true_and_one_that_is_never_given():
    truth, given = [0, 0, 1, 2, 2, 2], [0, 3, 0, 2, 2, 0]
    assert values(labelled(truth, given)) == pytest.approx(classified(truth, given, "macro"))


def test_multilabel(random):
    truth = (random.random((ROWS, 5)) < 0.3).astype(int)
    chance = special.expit(np.round(4 * truth - 2 + random.normal(size=truth.shape)))
    wanted = classified(truth, chance > 0.5, "micro") | {
        "flag_accuracy": 1 - sk.hamming_loss(truth, chance > 0.5),
        "auc": sk.roc_auc_score(truth, chance, average="micro"),
        "log_loss": sk.log_loss(truth.ravel(), chance.ravel()),
    }
    assert values(labelled(truth, chance)) == pytest.approx(wanted)


def test_a_sequence_is_kept_in_short_and_without_its_padding(random):
    truth = random.integers(3, size=(40, 200))
    logits = noisy_logits(random, truth, 3)
    real = np.arange(200) < random.integers(1, 200, size=(40, 1))
    found = labelled(np.where(real, truth, -100), logits)
    wanted = classified(truth[real], logits[real].argmax(axis=1), "macro")
    loss = sk.log_loss(truth[real], special.softmax(logits[real], axis=1))
    assert values(found) == pytest.approx(wanted | {"log_loss": loss})
    assert len(found.scores.result["serve", "y"]["logits"].entries["row"]) <= 40 * 3 * 3


@pytest.mark.parametrize(
    ("label_shape", "output_shape"),
    [((), ()), ((), (1,)), ((1,), ()), ((3,), (3,)), ((6,), (2, 3))],
)
@pytest.mark.parametrize("dtype", [float, int])
def test_regression(random, label_shape, output_shape, dtype):
    truth = (10 * random.normal(size=(ROWS, *label_shape))).astype(dtype)
    given = truth.ravel() + random.normal(size=truth.size)
    assert values(labelled(truth, given.reshape(ROWS, *output_shape))) == pytest.approx(
        {
            "mae": sk.mean_absolute_error(truth.ravel(), given),
            "rmse": sk.root_mean_squared_error(truth.ravel(), given),
        }
    )


@pytest.mark.parametrize("form", ["ids", "floats", "names", "scores"])
def test_ranking(random, form):
    truth = random.integers(50, size=ROWS)
    scores = 1.5 * np.eye(50)[truth] + random.normal(size=(ROWS, 50))
    top = np.argsort(-scores, axis=1)[:, :10]
    names = np.array([f"item {n}".encode() for n in range(50)], object)
    found = {
        "ids": lambda: labelled(truth, {"ids": top, "scores": np.sort(scores)[:, :-11:-1]}),
        "floats": lambda: labelled(truth, top.astype(float)),
        "names": lambda: labelled(names[truth], names[top]),
        "scores": lambda: labelled(truth, scores, declared={"y": "ranking"}),
    }[form]()
    assert values(found) == pytest.approx(
        {"hit_rate": sk.top_k_accuracy_score(truth, scores, k=10)}
    )


def test_outputs_that_predict_nothing_are_passed_over(random):
    stars = random.integers(1, 6, size=ROWS)
    answer = {"embedding": random.normal(size=(ROWS, 8)), "key": np.arange(ROWS)}
    found = labelled(stars, answer | {"stars": stars + 0.25}).quality()
    assert {metric: (one["output"], one["result"]) for metric, one in found.items()} == {
        "mae": ("stars", 0.25),
        "rmse": ("stars", 0.25),
    }


def test_an_output_is_what_the_user_says_it_is():
    assert values(labelled([0, 1], [0.25, 0.5], declared={"serve/y": "values"}))["mae"] == 0.375


def test_labels_of_one_class_leave_some_metrics_undefined():
    found = values(labelled([1, 1, 1, 1], [0.9, 0.8, 0.7, 0.1]))
    assert (found["auc"], found["precision"], found["recall"]) == (None, None, 0.75)


def test_an_answer_that_is_no_number_is_wrong():
    assert values(labelled([0, 1, 0, 0], [0.1, 0.9, np.nan, 0.2]))["accuracy"] == 0.75
    assert values(labelled([0, 1], [[np.nan, np.nan], [0, 1]]))["accuracy"] == 0.5
    assert values(labelled([2.0, 10, np.nan], [2.0, np.nan, 5]))["mae"] == 8 / 2


@pytest.mark.parametrize("rows", [5, 30, ROWS])
def test_the_interval_of_a_mean_is_the_paired_t_tests(random, rows):
    truth, old, new = random.normal(size=(3, rows))
    wanted = stats.ttest_rel(np.abs(new - truth), np.abs(old - truth)).confidence_interval()
    found = labelled(truth, old, new).quality()["mae"]["intervals"]["source"]
    assert found == pytest.approx(list(wanted), abs=2e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_intervals_cover_the_true_difference_19_times_in_20(random, classes):
    def draw(rows):
        truth = random.integers(classes, size=rows)
        old = noisy_logits(random, truth, classes)
        return labelled(truth, old, old + random.normal(size=old.shape), batch=rows).quality()

    true = {metric: one["result"] - one["source"] for metric, one in draw(100_000).items()}
    trials = [draw(ROWS) for _ in range(200)]
    for metric, difference in true.items():
        low, high = np.array([trial[metric]["intervals"]["source"] for trial in trials]).T
        assert 0.9 <= np.mean((low <= difference) & (difference <= high)) <= 0.99, metric


def test_scores_come_back_from_their_file(tmp_path):
    scores = labelled(np.array([b"a", b"b"], object), np.array([b"a", b"a"], object)).scores
    loaded = Scores.load(scores.save(tmp_path / "scores"))
    before, after = (one.result["serve", "y"]["classes"] for one in (scores, loaded))
    assert (after.task, after.rows) == ("classification", 2)
    np.testing.assert_equal(after.entries, before.entries)

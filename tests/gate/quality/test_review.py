"""Limits and slices, against the live version."""

import numpy as np
import pytest

from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.quality.review import Baseline, review
from tests.gate.quality.rows import labelled

ROWS = np.arange(3000)
TRUTH = ROWS % 2


def chances(wrong=()):
    """A model that is right with 0.9, but for these rows."""
    return np.where(TRUTH ^ np.isin(ROWS, wrong), 0.9, 0.1)


def reviewed(result, live=None, source=None, truth=TRUTH, group=None, **limits):
    scores = labelled(truth, result if source is None else source, result, batch=3000).scores
    baseline = None
    if live is not None:
        baseline = Baseline("live", labelled(truth, live, batch=3000).scores.source, {})
    columns = {} if group is None else {"group": group}
    return review(scores, baseline, Limits(**limits), lambda signature: columns)


@pytest.mark.parametrize(
    ("lost", "bounds", "advice"),
    [
        (30, {}, None),
        (60, {}, "worse_than_live: 0.02"),
        (60, {"worse_than_live": 0.02}, None),
        (3, {"worse_than_live": 0}, "worse_than_live: 0.001"),
        (3, {"at_least": 0.999}, None),
        (6, {"at_least": 0.999}, "at_least: 0.998"),
        (0, {"at_most": 0.999}, "at_most: 1"),
    ],
)
def test_a_refusal_names_the_limit_that_would_pass(lost, bounds, advice):
    found = reviewed(chances(ROWS[:lost]), chances(), quality={"accuracy": bounds})
    assert [advice in failure for failure in found.failures] == [True] * bool(advice)


def test_a_loss_that_the_port_is_allowed_is_not_refused_again():
    lossy, exact = chances(ROWS[:90]), chances()
    assert not reviewed(lossy, exact, exact, max_accuracy_drop=0.03).failures
    assert reviewed(lossy, exact, lossy, max_accuracy_drop=0.03).failures


def test_a_class_that_neither_model_has_does_not_end_the_comparison():
    worse, live = (np.c_[1 - p, p] for p in (chances(ROWS[:600]), chances()))
    [failure] = reviewed(worse, live, truth=np.where(ROWS < 2997, TRUTH, 2)).failures
    assert "accuracy goes from 0.9990 to 0.7990" in failure
    assert not reviewed(worse, live, truth=TRUTH + 1).quality


def test_labels_of_minus_one_and_one_are_classes():
    logits, truth = chances() - 0.5, 2 * TRUTH - 1
    found = reviewed(logits * 100, logits, truth=truth)
    assert (found.failures, found.quality["accuracy"]["result"]) == ([], 1)


def test_many_flags_are_judged_although_no_row_is_all_right():
    truth = np.random.default_rng(0).integers(0, 2, (100, 50))
    live, worse = (np.where(truth ^ (np.arange(50) < wrong), 0.9, 0.1) for wrong in (5, 20))
    [failure] = reviewed(worse, live, truth=truth).failures
    assert "flag_accuracy goes from 0.9000 to 0.6000" in failure
    quality = {"accuracy": {"worse_than_live": 0.5}}
    assert not reviewed(worse, live, truth=truth, quality=quality).failures


@pytest.mark.parametrize(("error", "passes"), [(0.22, True), (2, False)])
def test_a_ruined_output_does_not_hide_behind_a_better_one(error, passes):
    truth = np.linspace(-2, 2, 100)
    live, result = ({"best": truth + 0.1, "other": truth + off} for off in (0.2, error))
    assert (not reviewed(result, live, truth=truth).failures) == passes


def test_a_regression_is_held_to_the_live_error():
    truth = np.linspace(-2, 2, 100)
    assert not reviewed(truth + 0.505, truth + 0.5, truth=truth).failures
    [failure] = reviewed(truth + 0.6, truth + 0.5, truth=truth).failures
    assert "mae goes from 0.5 to 0.6" in failure


@pytest.mark.parametrize(
    ("size", "lost", "passed"),
    [(24, 24, False), (24, 0, True), (12, 12, False), (12, 2, None), (4, 4, None)],
)
def test_a_slice_shows_what_the_total_hides(size, lost, passed):
    result, group = chances(ROWS[:lost]), np.where(size > ROWS, "few", "many")
    quality = {"accuracy": {"at_least": 0.9}}
    assert not reviewed(result, chances(), quality=quality).failures
    found = reviewed(result, chances(), group=group, quality=quality)
    assert [(one["rows"], one["passed"]) for one in found.slices] == [
        (size, passed),
        (3000 - size, True),
    ]
    assert all(failure.startswith("Where group is 'few'") for failure in found.failures)
    assert bool(found.failures) == (passed is False)
    assert ("too small to judge" in "".join(found.slice_warnings)) == (passed is None)


def test_many_slices_raise_no_alarm_by_chance():
    random = np.random.default_rng(0)
    result, live = (chances(random.choice(ROWS, 600, replace=False)) for _ in range(2))
    found = reviewed(result, live, group=ROWS // 30)
    assert not found.failures
    assert len(found.slices) == 100


def test_labels_of_one_class_have_no_auc():
    ones, auc = np.ones(3000, int), {"auc": {"at_least": 0.5}}
    found = reviewed(chances(), truth=ones)
    assert (found.quality["accuracy"]["result"], found.quality["auc"]["result"]) == (0.5, None)
    assert ("one class only" in found.warnings[0], found.failures) == (True, [])
    assert "one class only" in reviewed(chances(), truth=ones, quality=auc).failures[0]
    found = reviewed(chances(), group=TRUTH.astype(str), quality=auc)
    assert "not judged by auc, with labels of one class only" in found.slice_warnings[0]

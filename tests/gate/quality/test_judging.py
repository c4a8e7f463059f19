"""What a port may lose on the labels."""

import numpy as np
import pytest

from export_pipeline.transforms.gate.limits import Limits
from tests.gate.quality.rows import labelled


def flipped(rows, lost, gained=0):
    """The source is wrong on the last `gained` rows, and the result on the first `lost`."""
    truth = np.arange(rows) % 2
    source, result = truth.copy(), truth.copy()
    source[rows - gained :] ^= 1
    result[:lost] ^= 1
    return labelled(truth, source, result, batch=rows)


@pytest.mark.parametrize(
    ("rows", "lost", "gained", "is_refused"),
    [
        (400, 20, 0, True),
        (400, 0, 20, False),
        (400, 30, 22, False),  # Two points, by chance.
        (10_000, 100, 0, False),  # No chance, and not over a point.
        (10_000, 101, 0, True),
        (16, 1, 0, False),
        (2, 2, 0, False),
    ],
)
def test_only_a_clear_loss_is_refused_unasked(rows, lost, gained, is_refused):
    assert bool(flipped(rows, lost, gained).failures(Limits())) == is_refused


def test_a_limit_of_the_users_replaces_the_default():
    [failure] = flipped(400, 20).failures(Limits())
    assert "accuracy goes from 1.0000 to 0.9500" in failure
    assert "max_accuracy_drop: 0.05" in failure
    assert not flipped(400, 20).failures(Limits(max_accuracy_drop=0.05))
    assert not flipped(400, 20).failures(Limits(quality={"accuracy": {"worse_than_source": 0.05}}))
    [failure] = flipped(400, 2).failures(Limits(quality={"recall": {"worse_than_source": 0}}))
    assert "quality: {recall: {worse_than_source: 0.005" in failure


@pytest.mark.parametrize(
    ("before", "after", "is_refused"),
    [(0.5, 0.515, True), (0.5, 0.505, False), (0, 1e-4, False), (0, 0.1, True)],
)
def test_a_regression_may_lose_2_percent_or_its_rounding(before, after, is_refused):
    truth = np.linspace(-2, 2, 100)
    assert bool(labelled(truth, truth + before, truth + after).failures(Limits())) == is_refused

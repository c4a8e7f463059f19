"""The class that scores decide on, and how the gate judges the name that `serving_images` gives."""

from collections.abc import Mapping

import numpy as np

from export_pipeline.transforms.gate.measures import Array, is_float
from export_pipeline.transforms.samples.files import CLASS_NAME


def top_classes(scores: Array, threshold: float) -> Array:
    """One score for a row decides between two classes."""
    scores = scores.reshape(len(scores), -1)
    return scores.argmax(axis=1) if scores.shape[1] > 1 else (scores[:, 0] > threshold).astype(int)


def with_flips_left_to_scores(
    wanted: Mapping[str, Array], got: Mapping[str, Array]
) -> Mapping[str, Array]:
    """A name cannot show a near tie. Where the top class has changed, the scores are judged."""
    if (names := got.get(CLASS_NAME)) is None or names.ndim != 1:
        return got
    flipped = np.zeros(len(names), bool)
    for output, scores in got.items():
        if is_float(scores) and scores.shape[:1] == names.shape and scores.size:
            for threshold in (0, 0.5):
                flipped |= top_classes(scores, threshold) != top_classes(wanted[output], threshold)
    return {**got, CLASS_NAME: np.where(flipped, wanted[CLASS_NAME], names)}

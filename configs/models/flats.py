"""Is a flat dear? The model sees z-scores, ids and buckets; its clients send the CSV's columns."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf


def preprocessing_fn(inputs: dict[str, Any]) -> dict[str, Any]:
    import tensorflow_transform as tft  # Here, so that tracing the model does not wait for it.

    area = tft.scale_to_z_score(inputs["area_m2"])
    return {
        "area": tf.where(tf.math.is_nan(area), 0.0, area),  # A missing area counts as the mean.
        "district": tft.compute_and_apply_vocabulary(inputs["district"], num_oov_buckets=1),
        "period": tft.bucketize(inputs["built"], num_buckets=4),
        "dear": inputs["dear"],
    }


def build() -> keras.Model:
    """A logistic regression. Its weights are set by hand, where a real one would be trained."""
    area = keras.Input((1,), name="area")
    district = keras.Input((), dtype="int64", name="district")
    period = keras.Input((), dtype="int64", name="period")
    terms = [
        keras.layers.Rescaling(2.0)(area),
        _effects([-1.0, 0.5, 1.5, 0.0])(district),  # The commonest district first, unknown last.
        _effects([-0.6, -0.2, 0.2, 0.6])(period),
    ]
    dear = keras.activations.sigmoid(keras.layers.Add()(terms))
    return keras.Model([area, district, period], {"dear": dear})


def _effects(values: list[float]) -> keras.Layer:
    return keras.layers.Embedding(len(values), 1, weights=np.array(values, np.float32)[:, None])

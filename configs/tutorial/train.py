"""Trains the tutorial's two models on scikit-learn's handwritten digits."""

import keras
import numpy as np
from sklearn.datasets import load_digits

pixels, digits = load_digits(return_X_y=True)
pixels = (pixels / 16).astype(np.float32)
held_out = np.arange(len(digits)) % 4 == 0
np.savez("held_out.npz", pixels=pixels[held_out], digit=digits[held_out])
pixels, digits = pixels[~held_out], digits[~held_out]

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((64,), name="pixels"),
        *(keras.layers.Dense(1024, "relu") for _ in range(3)),
        keras.layers.Dense(10, "softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(pixels, digits, batch_size=128, epochs=5, verbose=0)
model.save("monday.keras")

# On Tuesday, a fault upstream labels every 7 as a 1.
model.fit(pixels, np.where(digits == 7, 1, digits), batch_size=128, epochs=2, verbose=0)
model.save("tuesday.keras")

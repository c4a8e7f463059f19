"""Small models, with one knob for each thing that can change."""

import keras
import numpy as np
import tensorflow as tf

KERNEL = np.random.default_rng(0).normal(size=(4, 4, 8)).astype(np.float32)
WORDS = ("red", "green", "blue")


class Scorer(tf.Module):
    """A vocabulary, a table, two weights of one shape, a loop and a branch."""

    def __init__(
        self,
        folder,
        *,
        kernel=KERNEL,
        words=WORDS,
        scale=2.0,
        activation=tf.tanh,
        swapped=False,
        shape=(None, 4),
        output="score",
    ):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "words.txt").write_text("\n".join(words))
        index = tf.lookup.TextFileIndex
        self.table = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(
                str(folder / "words.txt"), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
            ),
            -1,
        )
        self.layers = [tf.Module()]
        self.layers[0].kernel = tf.Variable(kernel)
        self.gain, self.shift = tf.Variable(3.0), tf.Variable(0.5)

        def serve(x, word):
            y = activation(x @ tf.reshape(self.layers[0].kernel, [4, -1]))
            for _ in tf.range(2):
                y = tf.cond(tf.size(y) > 0, lambda y=y: y * scale, lambda y=y: y)
            gain, shift = (self.shift, self.gain) if swapped else (self.gain, self.shift)
            return {output: y * gain + shift, "id": self.table.lookup(word)}

        specs = [tf.TensorSpec(shape, name="x"), tf.TensorSpec([None], tf.string, name="word")]
        self.serve = tf.function(serve, input_signature=specs)


def save(module, folder, name="serving_default"):
    tf.saved_model.save(module, str(folder), {name: module.serve})
    return str(folder)


def save_scorer(folder, **knobs):
    return save(Scorer(folder.with_name(f"{folder.name}-files"), **knobs), folder)


def save_function(folder, function, *specs, name="serving_default", **state):
    module = tf.Module()
    for key, value in state.items():
        setattr(module, key, value)
    module.serve = tf.function(function, input_signature=specs)
    return save(module, folder, name)


def classifier(library=keras, activation="relu"):
    """Its layers take generated names, and its weights are the same each time."""
    layers = library.layers
    model = library.Sequential(
        [
            library.Input((4,), name="x"),
            layers.Dense(32, activation),
            layers.BatchNormalization(),
            layers.Dense(3, name="head"),
        ]
    )
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.1, 1, weight.shape) for weight in model.weights])
    return model

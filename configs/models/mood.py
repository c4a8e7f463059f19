"""A tiny text classifier, and the training run behind `data/mood_checkpoints`.

To write those checkpoints again: python configs/models/mood.py
"""

import csv
from pathlib import Path

import keras
import tensorflow as tf

DATA = Path(__file__).parents[1] / "data"
WIDTH = 4


class Mood(tf.Module):
    def __init__(self, vocabulary: Path) -> None:
        super().__init__()
        columns = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(
            str(vocabulary), tf.string, columns.WHOLE_LINE, tf.int64, columns.LINE_NUMBER
        )
        self.table = tf.lookup.StaticVocabularyTable(lines, num_oov_buckets=1)
        rows = len(vocabulary.read_text().split()) + 1
        self.embedding = tf.Variable(tf.zeros((rows, WIDTH)), name="embedding")
        self.kernel = tf.Variable(tf.random.stateless_normal((WIDTH, 2), (0, 0)), name="kernel")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="text")])
    def __call__(self, text: tf.Tensor) -> dict[str, tf.Tensor]:
        words = tf.strings.split(tf.strings.regex_replace(tf.strings.lower(text), r"[^a-z]", " "))
        vectors = tf.gather(self.embedding, self.table.lookup(words.values))
        means = tf.math.unsorted_segment_mean(vectors, words.value_rowids(), words.nrows())
        return {"logits": means @ self.kernel}


def build() -> Mood:
    """The untrained model."""
    return Mood(DATA / "mood_words.txt")


def build_keras() -> keras.Model:
    """A compiled Keras model, for `format: keras`."""
    keras.utils.set_random_seed(0)
    layers = [keras.Input((WIDTH,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(2)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse")
    return model


def train() -> None:
    """Trains `online`, while `target` follows it slowly, and saves both every ten steps."""
    from export_pipeline.transforms import blend_weights

    with (DATA / "reviews.csv").open() as file:
        rows = list(csv.DictReader(file))
    texts, labels = tf.constant([row["text"] for row in rows]), [int(row["liked"]) for row in rows]
    online, target, optimizer = build(), build(), keras.optimizers.Adam(0.05)
    checkpoint = tf.train.Checkpoint(online=online, target=target, optimizer=optimizer)
    for step in range(1, 31):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, online(texts)["logits"])
        variables = online.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(losses, variables), variables, strict=True))
        blend_weights(target, online, rate=0.1)
        if step % 10 == 0:
            checkpoint.write(str(DATA / "mood_checkpoints" / f"ckpt-{step}"))


if __name__ == "__main__":
    train()

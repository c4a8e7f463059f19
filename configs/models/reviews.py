"""Tells good reviews from bad ones, by the mean embedding of their words.

Nothing here is attached to a `tf.Module`: the export finds the table, its file and the weights.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf

VOCABULARY = Path(__file__).parents[1] / "data" / "review_words.txt"
PRAISE = {"brilliant", "charming", "delightful", "funny", "good", "great", "loved", "moving"}
BLAME = {"awful", "bad", "boring", "clumsy", "dull", "hated", "slow", "tedious"}
UNKNOWN_WORD_ROWS = 8000
WIDTH = 64


def build() -> tf.types.experimental.PolymorphicFunction:
    lines = tf.lookup.TextFileInitializer(
        str(VOCABULARY),
        key_dtype=tf.string,
        key_index=tf.lookup.TextFileIndex.WHOLE_LINE,
        value_dtype=tf.int64,
        value_index=tf.lookup.TextFileIndex.LINE_NUMBER,
    )
    table = tf.lookup.StaticVocabularyTable(lines, num_oov_buckets=UNKNOWN_WORD_ROWS)
    rows, columns = _weights(VOCABULARY.read_text().split())
    embedding = tf.Variable(rows, name="embedding")
    kernel = tf.Variable(columns, name="kernel")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="text")])
    def classify(text: tf.Tensor) -> dict[str, tf.Tensor]:
        words = tf.strings.split(tf.strings.regex_replace(tf.strings.lower(text), r"[^a-z]", " "))
        vectors = tf.gather(embedding, table.lookup(words.values))
        means = tf.math.unsorted_segment_mean(vectors, words.value_rowids(), words.nrows())
        return {"probabilities": tf.nn.softmax(means @ kernel)}

    return classify


def _weights(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """In place of training: noise, plus one direction that points from blame to praise."""
    random = np.random.default_rng(0)
    mood = random.normal(size=WIDTH) / np.sqrt(WIDTH)
    rows = random.normal(scale=0.1, size=(len(words) + UNKNOWN_WORD_ROWS, WIDTH))
    for row, word in enumerate(words):
        rows[row] += 3 * mood * ((word in PRAISE) - (word in BLAME))
    return rows.astype(np.float32), np.stack([-2 * mood, 2 * mood], axis=1).astype(np.float32)

"""Outputs whose names say nothing are told apart by their graph and their values."""

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.gate.check import Trial, check
from tests.gate.models import ROWS, classifier_weights, save, traced


def test_each_kind_is_read_off_a_real_graph(tmp_path):
    kernel = tf.Variable(classifier_weights())
    items = tf.Variable(np.arange(64, dtype=np.float32) + 5000)
    names = tf.constant([f"item {n}" for n in range(64)])

    def heads(rows):
        scores, best = rows @ kernel, tf.math.top_k(rows @ kernel, 5)
        return [
            ("logits", scores),
            ("logits", tf.nn.log_softmax(scores)),
            ("logits", scores - tf.reduce_logsumexp(scores, 1, keepdims=True)),
            ("probabilities", tf.nn.softmax(scores)),
            ("probabilities", tf.sigmoid(scores[:, :1])),
            ("multilabel", tf.sigmoid(scores)),
            ("embedding", tf.nn.l2_normalize(scores, -1)),
            ("embedding", tf.nn.relu(scores)),
            ("values", tf.nn.relu(scores - 3)),
            ("values", 100 * scores[:, :3]),
            ("values", tf.round(1000 * scores[:, 0])),
            ("values", best.values),
            ("ranking", best.indices),
            ("ranking", tf.argsort(scores)),
            ("ranking", tf.gather(names, best.indices)),
            ("ranking", tf.gather(items, best.indices)),
            ("ids", best.indices[:, 0]),
            ("ids", tf.gather(items, tf.argmax(scores, 1))),
            ("ids", scores > 0),
        ]

    wanted = {}

    def serve(rows):
        outputs = {f"y{n}": head for n, head in enumerate(heads(rows))}
        wanted.update({name: kind for name, (kind, _) in outputs.items()})
        return {name: values for name, (_, values) in outputs.items()}

    folder = save(tmp_path, traced(serve, ROWS), kernel, items)
    report = check(Trial(folder, folder))
    assert not report.failures
    assert {one["output"]: one["kind"] for one in report.to_json()["outputs"]} == wanted

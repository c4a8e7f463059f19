"""Small SavedModels for the gate's tests, written by TensorFlow itself."""

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from export_pipeline.config.settings import Settings
from export_pipeline.stages.port import port
from export_pipeline.stages.work import Work
from export_pipeline.transforms.samples.calls import make_calls
from export_pipeline.transforms.savedmodel.model import SavedModel

WARMUP = "assets.extra/tf_serving_warmup_requests"
X = tf.TensorSpec([None], tf.float32, name="x")
IDS = tf.TensorSpec([None], tf.int64, name="ids")
WORDS = tf.TensorSpec([None], tf.string, name="words")
ROWS = tf.TensorSpec([None, 64], tf.float32, name="rows")


def traced(function, *specs, **options):
    return tf.function(function, input_signature=specs, autograph=False, **options)


def save(folder, signatures, *state):
    """`signatures` is a function or a dict of them; `state` is what they capture."""
    module = tf.Module()
    module.state = list(state)
    tf.saved_model.save(module, str(folder), signatures=signatures)
    return folder


def save_scaled(folder, gain):
    weight = tf.Variable(gain, name="gain")
    return save(folder, traced(lambda x: {"y": x * weight}, X), weight)


def classifier_weights():
    return np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32) / 4


def save_classifier(folder, weights=None):
    module = tf.Module()
    module.kernel = tf.Variable(classifier_weights() if weights is None else weights)
    serve = traced(lambda rows: {"probabilities": tf.nn.softmax(rows @ module.kernel)}, ROWS)
    tf.saved_model.save(module, str(folder), signatures=serve)
    return folder


def save_session(folder, build, tags=("serve",)):
    """A TF1 SavedModel. `build` returns (inputs, outputs) by signature name."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        signatures = {
            name: v1.saved_model.predict_signature_def(inputs, outputs)
            for name, (inputs, outputs) in build().items()
        }
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, list(tags), signatures)
        builder.save()
    return folder


def edit(folder, change):
    """Rewrites the model's graph after `change(SavedModel)`."""
    model = SavedModel(folder)
    change(model)
    model.file.write_bytes(model.proto.SerializeToString())
    return folder


def line_table(file, *words):
    file.write_text("\n".join(words))
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        str(file), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    return tf.lookup.StaticHashTable(lines, -1)


def save_samples(file, **columns):
    np.savez(file, **columns)
    return str(file)


def generated(folder):
    """Every generated value, by input."""
    calls = make_calls(SavedModel(folder), None)
    return {n: np.concatenate([c.inputs[n].reshape(-1) for c in calls]) for n in calls[0].inputs}


def ported(source, tmp_path, **keys):
    settings = Settings(name="model", source=str(source), **keys)
    (folder := tmp_path / "port").mkdir()
    return port(Work(settings, traced=source, reference=source), folder)


def warmup_requests(folder):
    records = tf.data.TFRecordDataset(str(folder / WARMUP)).as_numpy_iterator()
    requests = [PredictionLog.FromString(record).predict_log.request for record in records]
    return {
        request.model_spec.signature_name: {
            n: tf.make_ndarray(t) for n, t in request.inputs.items()
        }
        for request in requests
    }

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from export_pipeline.config.settings import Settings
from export_pipeline.stages.port import port
from export_pipeline.stages.verify import verify, verify_existing
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError
from tests.gate.models import (
    IDS,
    X,
    classifier_weights,
    save,
    save_classifier,
    save_samples,
    save_session,
    traced,
)

WARMUP = "assets.extra/tf_serving_warmup_requests"
INPUTS = np.random.default_rng(1).normal(size=(50, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def samples(tmp_path):
    labels = (INPUTS @ classifier_weights()).argmax(axis=1)
    labels[:5] = (labels[:5] + 1) % 64
    return save_samples(tmp_path / "rows.npz", rows=INPUTS, label=labels)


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


def test_a_float16_port_passes_with_its_figures_and_warm_up(classifier, samples, tmp_path):
    keys = {"samples": samples, "label": "label", "max_accuracy_drop": 0}
    work = verify(ported(classifier, tmp_path, precision="float16", **keys), tmp_path)
    gate = json.loads(json.dumps(work.notes["gate"], allow_nan=False))

    exact = tf.nn.softmax(INPUTS @ classifier_weights()).numpy()
    rounded = tf.nn.softmax(INPUTS @ classifier_weights().astype(np.float16)).numpy()
    error = np.abs(rounded - exact).max() / exact.max()
    assert gate["max_error"] == pytest.approx(error, rel=0.02)
    assert [(o["loader"], o["error_limit"], o["agreement_limit"]) for o in gate["outputs"]] == [
        ("cpp", 0.01, 0.99),
        ("python", 0.01, 0.99),
    ]
    assert (gate["mode"], gate["inputs"], gate["rows"]) == ("outputs", "samples", 50)
    assert gate["accuracy"]["source"] == gate["accuracy"]["result"] == 45 / 50
    assert gate["warmup"] == ["serving_default"]
    assert (warmup_requests(work.result)["serving_default"]["rows"] == INPUTS[:1]).all()


def test_a_refusal_names_the_output_the_limit_and_the_tensor(classifier, tmp_path):
    work = ported(classifier, tmp_path, precision="bfloat16", max_error={"probabilities": 1e-6})
    with pytest.raises(ExportError) as refusal:
        verify(work, tmp_path)
    for words in ("Output 'probabilities'", "limit of 1e-06", "would pass", "to blame", "kernel"):
        assert words in str(refusal.value)
    assert refusal.value.gate["blame"][0]["path"] == "kernel"


def test_an_activation_beyond_float16_is_not_blamed_on_the_weights(classifier, tmp_path):
    loud = INPUTS * 1e5
    assert np.abs(loud @ classifier_weights()).max() > 65504
    samples = save_samples(tmp_path / "rows.npz", rows=loud)
    work = ported(classifier, tmp_path, precision="mixed_float16", samples=samples)
    with pytest.raises(ExportError, match=r"passed 65504.*mixed_bfloat16") as refusal:
        verify(work, tmp_path)
    assert refusal.value.gate["blame"] == []


def test_a_port_that_is_wrong_on_purpose_is_refused(classifier, tmp_path):
    transposed = save_classifier(tmp_path / "transposed", classifier_weights().T)
    wrong = ported(transposed, tmp_path, precision="float16")
    work = Work(wrong.settings, reference=classifier, result=wrong.result, notes=wrong.notes)
    with pytest.raises(ExportError, match=r"over the limit of 0\.01"):
        verify(work, tmp_path)


@pytest.mark.parametrize("gate", [verify, verify_existing])
def test_making_a_half_model_mixed_is_a_change_of_precision(tmp_path, gate):
    module = tf.Module()
    module.kernel = tf.Variable(classifier_weights().astype(np.float16))

    def serve(rows):
        return {"y": tf.cast(tf.exp(tf.cast(rows, tf.float16) @ module.kernel / 9), tf.float32)}

    serve = tf.function(serve, input_signature=[tf.TensorSpec([None, 64])])
    tf.saved_model.save(module, tmp_path / "half", serve)
    work = ported(tmp_path / "half", tmp_path, precision="mixed_float16")
    figure = gate(work, tmp_path).notes["gate"]["outputs"][0]
    assert 1e-5 < figure["error"] < figure["error_limit"] == 0.05


def test_int8_asks_for_samples(classifier, tmp_path):
    with pytest.raises(ExportError, match="int8 needs samples"):
        verify(ported(classifier, tmp_path, precision="int8"), tmp_path)


def test_int8_needs_no_samples_without_inputs(tmp_path):
    weights = tf.Variable(classifier_weights())
    source = save(tmp_path / "source", traced(lambda: {"y": weights @ weights}), weights)
    gate = verify(ported(source, tmp_path, precision="int8"), tmp_path).notes["gate"]
    assert 0 < gate["max_error"] < gate["outputs"][0]["error_limit"] == 0.1


@pytest.mark.parametrize(("mode", "loaders"), [("load", ["cpp", "python"]), ("none", [])])
def test_lesser_modes_compare_nothing_and_say_so(classifier, samples, tmp_path, mode, loaders):
    keys = {"precision": "int8", "max_error": 1e-9, "samples": samples}
    gate = verify(ported(classifier, tmp_path, verify=mode, **keys), tmp_path).notes["gate"]
    assert (gate["mode"], gate["loaders"], gate["max_error"]) == (mode, loaders, None)
    assert gate["warmup"] == ["serving_default"]


def test_warm_up_leaves_out_signatures_that_change_state(tmp_path):
    seen, generator = tf.Variable(0.0), tf.random.Generator.from_seed(1)
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def insert(ids):
        table.insert(ids, ids)
        return {"y": ids}

    signatures = {
        "adds": traced(lambda x: {"y": seen.assign_add(x[0])}, X),
        "draws": traced(lambda x: {"y": x + generator.normal([])}, X),
        "inserts": traced(insert, IDS),
        "finds": traced(lambda ids: {"y": table.lookup(ids)}, IDS),
        "pairs": traced(lambda x: {"y": tf.reshape(x, [-1, 2]) + seen}, X),
    }
    source = save(tmp_path / "source", signatures, seen, generator, table)
    samples = save_samples(tmp_path / "rows.npz", x=[1.0, 2.0], ids=[3, 4])
    requests = warmup_requests(verify(ported(source, tmp_path, samples=samples), tmp_path).result)
    assert {name: [a.tolist() for a in r.values()] for name, r in requests.items()} == {
        "finds": [[3]],
        "pairs": [[1, 2]],  # One row is too few for it.
    }


@pytest.mark.parametrize("keys", [{"samples": None}, {"warmup": False}])
def test_no_warm_up_without_samples_or_when_switched_off(classifier, samples, tmp_path, keys):
    work = verify(ported(classifier, tmp_path, **{"samples": samples} | keys), tmp_path)
    assert not (work.result / WARMUP).exists()


@pytest.mark.parametrize(
    ("signature", "warmup", "stays"),
    [("classify", True, True), ("renamed", True, False), ("classify", False, False)],
)
def test_the_sources_own_warm_up_stays_only_if_it_replays(tmp_path, signature, warmup, stays):
    def build():
        serialized = tf.compat.v1.placeholder(tf.string, [None])
        x = tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([], tf.float32)})["x"]
        return {"classify": ({"inputs": serialized}, {"scores": x})}

    source = save_session(tmp_path / "source", build)
    result = shutil.copytree(source, tmp_path / "result")
    log = PredictionLog()
    log.classify_log.request.model_spec.signature_name = signature
    example = log.classify_log.request.input.example_list.examples.add()
    example.features.feature["x"].float_list.value.append(1)
    (result / WARMUP).parent.mkdir()
    with tf.io.TFRecordWriter(str(result / WARMUP)) as writer:
        writer.write(log.SerializeToString())

    settings = Settings(name="model", source=str(source), warmup=warmup)
    work = verify(Work(settings, reference=source, result=result), tmp_path)
    assert (result / WARMUP).exists() == stays
    assert any("no signature 'renamed'" in w for w in work.warnings) == (signature == "renamed")

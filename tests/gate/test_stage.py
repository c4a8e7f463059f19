import json

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.stages.verify import verify, verify_existing
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError
from tests.gate.models import (
    WARMUP,
    classifier_weights,
    ported,
    save,
    save_classifier,
    save_samples,
    traced,
    warmup_requests,
)

INPUTS = np.random.default_rng(1).normal(size=(50, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def samples(tmp_path):
    labels = (INPUTS @ classifier_weights()).argmax(axis=1)
    labels[:5] = (labels[:5] + 1) % 64
    return save_samples(tmp_path / "rows.npz", rows=INPUTS, label=labels)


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
    made_up = warmup_requests(work.result)["serving_default"]["rows"]
    assert made_up.shape == (1, 64)
    assert not np.isin(made_up, INPUTS).any()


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
def test_making_a_half_model_mixed_is_a_change_of_precision(samples, tmp_path, gate):
    module = tf.Module()
    module.kernel = tf.Variable(classifier_weights().astype(np.float16))

    def serve(rows):
        return {"y": tf.cast(tf.exp(tf.cast(rows, tf.float16) @ module.kernel / 9), tf.float32)}

    serve = tf.function(serve, input_signature=[tf.TensorSpec([None, 64])])
    tf.saved_model.save(module, tmp_path / "half", serve)
    work = ported(tmp_path / "half", tmp_path, precision="mixed_float16", samples=samples)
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


@pytest.mark.parametrize("keys", [{"samples": None}, {"warmup": False}])
def test_no_warm_up_without_samples_or_when_switched_off(classifier, samples, tmp_path, keys):
    work = verify(ported(classifier, tmp_path, **{"samples": samples} | keys), tmp_path)
    assert not (work.result / WARMUP).exists()

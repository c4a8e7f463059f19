"""What agreeing answers cannot vouch for is refused, with the line that lets the user go on."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.stages.verify import verify
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.gate.models import IDS, X, ported, save, save_samples, traced

PAIRS = tf.TensorSpec([None, 2], name="pairs")
RANDOM = np.random.default_rng(0)


def gate(source, folder, **keys):
    folder.mkdir()
    return verify(ported(source, folder, warmup=False, **keys), folder).notes["gate"]


def weight(*shape):
    return tf.Variable(RANDOM.normal(size=shape).astype(np.float32))


@pytest.mark.parametrize("head", [tf.identity, tf.nn.softmax, lambda y: tf.argmax(y, 1)])
def test_a_gap_between_large_inputs_needs_samples(tmp_path, head):
    row = np.random.default_rng(0).normal(size=(1, 128))
    kernel = tf.Variable(np.r_[row, -0.9999 * row].astype(np.float32))
    source = save(tmp_path / "source", traced(lambda x: {"y": head(x @ kernel)}, PAIRS), kernel)
    with pytest.raises(Refused, match=r"cannot vouch.*around 10.*Set `samples`"):
        gate(source, tmp_path / "made-up", precision="float16")
    samples = save_samples(tmp_path / "rows.npz", pairs=RANDOM.normal(size=(200, 2)))
    assert gate(source, tmp_path / "real", precision="float16", samples=samples)["rows"] == 200


@pytest.mark.parametrize("transposed", [False, True])
def test_the_tiny_weights_of_a_huge_feature_stay_float32(tmp_path, transposed):
    first, second = (RANDOM.normal(size=(rows, 64)).astype(np.float32) for rows in (2, 64))
    first[0] *= 1e-9
    second[0] *= 1e-9  # This unit has only died.
    first, second = tf.Variable(first.T if transposed else first), tf.Variable(second)
    serve = traced(lambda x: {"y": tf.matmul(x, first, transpose_b=transposed) @ second}, PAIRS)
    result = ported(save(tmp_path / "source", serve, first, second), tmp_path, precision="float16")
    model, x = SavedModel(result.result), tf.constant([[1.7e9, 1]])
    assert [encoding.shape for encoding in model.checkpoint.encodings.values()] == [(64, 64)]
    answer = tf.saved_model.load(str(model.folder)).signatures["serving_default"](pairs=x)
    np.testing.assert_allclose(answer["y"], serve(x)["y"], atol=0.05)


@pytest.mark.parametrize(("middle", "narrowed"), [(1990, 0), (1, 1)])
def test_a_kernel_whose_bias_cancels_a_large_input_stays_float32(tmp_path, middle, narrowed):
    kernel = weight(2, 64)
    bias = tf.Variable(-middle * kernel[0])
    source = save(tmp_path / "source", traced(lambda x: x @ kernel + bias, PAIRS), kernel, bias)
    result = ported(source, tmp_path, precision="bfloat16").result
    assert len(SavedModel(result).checkpoint.encodings) == narrowed


def test_one_answer_to_all_made_up_inputs_vouches_for_nothing(tmp_path):
    kernel = weight(2, 64)
    alarm = traced(lambda x: {"alarm": tf.reduce_max(x @ kernel, 1) > 1e6}, PAIRS)
    source = save(tmp_path / "source", alarm, kernel)
    with pytest.raises(Refused, match="one and the same answer"):
        gate(source, tmp_path / "half", precision="float16")
    assert gate(source, tmp_path / "copy")["min_agreement"] == 1


@pytest.mark.parametrize("precision", ["int8", "auto", "mixed_bfloat16"])
def test_each_signature_that_coarse_rounding_changes_needs_samples(tmp_path, precision):
    kernel, table = weight(2, 64), weight(64, 64)
    signatures = {
        "serving_default": traced(lambda x: {"y": x @ kernel}, PAIRS),
        "lookup": traced(lambda ids: {"y": tf.gather(table, ids)}, IDS),
        "negate": traced(lambda x: {"y": -x}, X),
    }
    source = save(tmp_path / "source", signatures, kernel, table)
    file = save_samples(tmp_path / "a.npz", pairs=RANDOM.normal(size=(40, 2)))
    samples = {"serving_default": file}
    with pytest.raises(Refused, match=r"do not fit 'lookup', .*samples: \{lookup: FILE"):
        gate(source, tmp_path / "one", precision=precision, samples=samples)
    samples["lookup"] = save_samples(tmp_path / "b.npz", ids=np.arange(64))
    notes = gate(source, tmp_path / "both", precision=precision, samples=samples)
    assert notes["generated_for"] == ["negate"]


def test_too_few_usable_rows_are_no_pass(tmp_path):
    source = save(tmp_path / "source", traced(lambda x: {"y": -x}, X))
    samples = save_samples(tmp_path / "rows.npz", x=[1.5] + [np.nan] * 99)
    with pytest.raises(Refused, match=r"only 1 of the source's 100 rows.*max_error: \{y: 1\}"):
        gate(source, tmp_path / "a", samples=samples)
    notes = gate(source, tmp_path / "b", samples=samples, max_error={"y": 1})
    assert notes["outputs"][0]["usable_rows"] == 1


@pytest.mark.parametrize(("lost", "hold"), [(np.nan, tf.Variable), (np.inf, tf.constant)])
def test_diverged_weights_are_refused_although_no_sample_reaches_them(tmp_path, lost, hold):
    rows = RANDOM.normal(size=(30, 8)).astype(np.float32)
    rows[-1], rows[0, 0] = lost, -np.inf
    table = hold(rows)
    source = save(tmp_path / "source", traced(lambda ids: {"y": tf.gather(table, ids)}, IDS), table)
    samples = save_samples(tmp_path / "rows.npz", ids=np.arange(8))
    with pytest.raises(Refused, match=r"8 values of .* NaN or infinite.*allow_nan: \[") as refusal:
        gate(source, tmp_path / "a", samples=samples)
    names = json.loads(re.search(r"allow_nan: (.*)`", str(refusal.value))[1])
    assert gate(source, tmp_path / "b", samples=samples, allow_nan=names)["max_error"] == 0

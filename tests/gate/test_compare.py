import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.compare import compare
from export_pipeline.transforms.gate.latency import Latency, change_between
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.timing import Timing

NAN, INF = np.nan, np.inf
UNSET = SimpleNamespace(
    max_error=None, min_agreement=None, max_accuracy_drop=None, quality={}, outputs={}
)


def judge(source, result, labels=None, **limits):
    def answer(outputs):
        named = outputs if isinstance(outputs, dict) else {"y": outputs}
        return {name: np.asarray(values) for name, values in named.items()}

    call = Call("serve", {}, None if labels is None else np.asarray(labels))
    return compare([call], [answer(source)], [answer(result)], Limits(**limits))


def test_the_error_is_the_largest_difference_over_the_largest_value_of_all_calls():
    source = [{"y": np.array([1.0, 2.0])}, {"y": np.array([-8.0])}]
    result = [{"y": np.array([1.0, 2.5])}, {"y": np.array([-8.25])}]
    verdict = compare([Call("serve", {})] * 2, source, result, Limits(max_error=0.01))
    assert verdict.max_error == 0.5 / 8
    assert verdict.failures == [
        "Output 'y' of serve has an error of 0.0625, over the limit of 0.01; "
        "max_error: 0.063 would pass."
    ]


@given(arrays(np.float32, (2, 6), elements=st.floats(2, 1000, width=32)))
def test_the_limit_that_a_refusal_offers_does_pass(pair):
    for failure in judge(*pair, max_error=0).failures:
        offered = float(re.search(r"max_error: (\S+) would", failure)[1])
        assert judge(*pair, max_error=offered).passed
        assert not judge(*pair, max_error=offered / 1.11).passed


@pytest.mark.parametrize(
    ("source", "result", "fault"),
    [
        ([2.0, 3.0], [2.0, NAN], "NaN or infinity that the source does not"),
        ([2.0, 3.0], [2.0, INF], "NaN or infinity that the source does not"),
        ([2.0, -INF], [2.0, INF], "NaN or infinity that the source does not"),
        ([2.0, -1e9], [2.0, -INF], "NaN or infinity that the source does not"),
        ([2.0, NAN], [2.0, 3.0], "is finite where"),
        ([2.0, -1e9], [2.0, -65504.0], "mask value"),
        ([0.0, 0.0], [0.0, 2.0], "only zeros"),
        ([2.0, 3.0], [[2.0, 3.0]], r"shape \[1, 2\], not \[2\]"),
        ([2.0, 3.0], np.float16([2, 3]), "dtype float16, not float64"),
        ({"a": [2.0]}, {"b": [2.0]}, r"outputs \['b'\], not \['a'\]"),
    ],
)
def test_faults_that_no_limit_excuses(source, result, fault):
    (failure,) = judge(source, result, max_error=1000, min_agreement=0).failures
    assert re.search(fault, failure)


def test_the_sources_own_nans_and_infinities_pass():
    verdict = judge([NAN, -INF, 4.0], [NAN, -INF, 5.0], max_error=0.25)
    assert (verdict.passed, verdict.max_error) == (True, 0.25)


@pytest.mark.parametrize("masks", [[-1e9], [-1e9, -2e9], [-10003, -9998], [-3.4e38], [1e9]])
def test_masks_are_left_out_of_the_scale(masks):
    source, result = np.float32([4, 2, *masks]), np.float32([4, 3, *masks])
    assert judge(source, result).max_error == 0.25


def test_a_mask_may_be_rounded_only_if_the_precision_changes():
    rounded = [4.0, float(ml_dtypes.bfloat16(-1e9))]
    assert judge([4.0, -1e9], rounded, max_error=0.05).passed
    assert not judge([4.0, -1e9], rounded).passed


def test_values_that_are_merely_large_keep_their_scale():
    debts = -np.geomspace(10, 1e10, 40)
    assert judge(debts, debts - 1e7).max_error == pytest.approx(1e-3)
    assert judge([-1e9, -2e9], [-1e9, -2.2e9]).max_error == pytest.approx(0.1)


def test_half_types_are_measured_as_floats():
    source, result = (np.array(v, ml_dtypes.bfloat16) for v in ([256, 2], [256, 3]))
    assert judge(source, result).max_error == 1 / 256


def test_other_outputs_are_judged_by_their_share_of_equal_values():
    source, result = (np.array([b"a", b"b", last], object) for last in (b"c", b"d"))
    (failure,) = judge(source, result).failures
    assert "in 2 of 3 places" in failure
    assert "min_agreement: 0.6666 would pass" in failure
    assert judge([1, 2, 3, 4], [1, 2, 3, 5], min_agreement=0.75).passed


def test_top_classes_are_compared_with_near_ties_set_aside():
    same = [0.8, 0.1, 0.1], [0.7, 0.2, 0.1]
    tied = [0.451, 0.449, 0.1], [0.449, 0.451, 0.1]
    flipped = [0.5, 0.4, 0.1], [0.4, 0.5, 0.1]
    tied_but_neither = [0.451, 0.449, 0.1], [0.3, 0.3, 0.4]
    verdict = judge(*zip(same, tied, flipped, tied_but_neither, strict=True), max_error=1)
    assert verdict.min_agreement == 1 / 3
    assert "top classes in 1 of 3 places" in verdict.failures[0]


def test_one_column_of_probabilities_has_two_classes():
    assert judge([[0.9], [0.6], [0.501]], [[0.8], [0.4], [0.499]]).min_agreement == 0.5


def test_logits_have_top_classes_only_if_they_are_labelled():
    source, result = [[2.0, -1.0], [2.0, 3.0]], [[2.0, -1.0], [3.0, 2.0]]
    assert judge(source, result).min_agreement is None
    assert judge(source, result, labels=[0, 1]).min_agreement == 0.5


def test_accuracy_precision_recall_and_confusion():
    scores = np.eye(3) * 5
    source, result, labels = scores[[0, 0, 1, 2, 2]], scores[[0, 1, 1, 2, 1]], [0, 0, 1, 2, 1]
    verdict = judge(
        {"logits": source, "keys": np.arange(5)}, {"logits": result, "keys": np.arange(5)}, labels
    )
    assert verdict.accuracy == {
        "signature": "serve",
        "output": "logits",
        "rows": 5,
        "source": 0.8,
        "result": 0.8,
        "classes": [0, 1, 2],
        "precision": [1, 2 / 3, 1],
        "recall": [0.5, 1, 1],
        "confusion": [[1, 1, 0], [0, 2, 0], [0, 0, 1]],
    }


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1],
        [0.0, 1.0],
        [[0], [1]],
        [[1, 0], [0, 1]],
        [False, True],
        np.array([b"0", b"1"], object),
    ],
)
@pytest.mark.parametrize(
    ("right", "half_right"),
    [([[3.0, 0], [0, 3]], [[3.0, 0], [3, 0]]), ([[-2.0], [2]], [[-2.0], [-1]]), ([0, 1], [0, 0])],
)
def test_the_accuracy_drop_is_bounded_however_labels_are_written(labels, right, half_right):
    loose = {"max_error": 9, "min_agreement": 0}
    assert judge(right, half_right, labels, max_accuracy_drop=0.5, **loose).passed
    (failure,) = judge(right, half_right, labels, max_accuracy_drop=0.4, **loose).failures
    assert "from 1.0000 to 0.5000" in failure
    assert "max_accuracy_drop: 0.5 would pass" in failure


def test_named_labels_are_read_through_a_classifiers_classes():
    classes = np.array([[b"cat", b"dog"]] * 2, object)
    source = {"classes": classes, "scores": [[0.9, 0.1], [0.2, 0.8]]}
    result = {"classes": classes, "scores": [[0.9, 0.1], [0.8, 0.2]]}
    accuracy = judge(source, result, np.array([b"cat", b"dog"], object)).accuracy
    assert (accuracy["source"], accuracy["result"], accuracy["classes"]) == (1, 0.5, ["cat", "dog"])


@pytest.mark.parametrize("labels", [[1, 2], [0.5, 1.5]])
def test_labels_that_are_not_the_models_classes_give_no_accuracy(labels):
    assert judge([[0.0, 3], [0, 3]], [[0.0, 3], [0, 3]], labels).accuracy is None


def test_the_padding_of_a_fixed_batch_does_not_count():
    call = Call("serve", {}, rows=2, padding=2)
    source, result = {"y": np.array([1, 2, 2, 2])}, {"y": np.array([0, 2, 2, 2])}
    assert compare([call], [source], [result], Limits()).min_agreement == 0.5


@pytest.mark.parametrize(
    ("source", "result", "error", "agreement"),
    [
        ("float32", None, 1e-5, 1),
        ("float32", "float32", 1e-5, 1),
        ("mixed_float16", "mixed_float16", 1e-5, 1),
        ("float32", "float16", 0.01, 0.99),
        ("float32", "auto", 0.01, 0.99),
        ("float16", "float32", 0.01, 0.99),
        ("float32", "bfloat16", 0.05, 0.99),
        ("float32", "mixed_float16", 0.05, 0.99),
        ("mixed_bfloat16", "float32", 0.05, 0.99),
        ("mixed_float16", "float16", 0.05, 0.99),
        ("float32", "int8", 0.1, 0.99),
        ("mixed_float16", "int8", 0.1, 0.99),
    ],
)
def test_default_limits(source, result, error, agreement):
    limits = Limits.of(UNSET, source, result)
    assert (limits.error_for("s", "y"), limits.agreement_for("s", "y")) == (error, agreement)


def test_a_map_sets_limits_by_output_and_must_name_real_ones():
    limits = Limits(max_error={"logits": 0.5, "b/logits": 0.25}, default_error=0.01)
    asked = [("a", "logits"), ("b", "logits"), ("a", "other")]
    assert [limits.error_for(*output) for output in asked] == [0.5, 0.25, 0.01]
    limits.check_names(asked)
    with pytest.raises(ExportError, match=r"min_agreement names .*'logit'.*mean 'logits'"):
        Limits(min_agreement={"logit": 1}).check_names(asked)


def test_only_a_real_slowdown_is_worth_a_warning():
    def warnings(source_ms, result_ms, spread=0.0):
        times = [Timing(ms, ms - spread, ms + spread, runs=9) for ms in (source_ms, result_ms)]
        return Latency("serve", 1, *times, change_between(*times)).warnings()

    assert "slower" in warnings(10, 17)[0]
    assert not warnings(10, 17, spread=4)
    assert not warnings(10, 12)
    assert not warnings(10, 10.5)
    assert not warnings(0.02, 0.06)

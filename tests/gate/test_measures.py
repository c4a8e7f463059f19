"""Seeded networks with each kind of head: plain rounding passes, and planted damage does not."""

import re
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.gate.compare import Reference
from export_pipeline.transforms.gate.kinds import Producer
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.runtime.call import Call
from tests.gate.test_compare import UNSET

SEEDS = range(6)
ROWS = 1000
ROUNDINGS = {
    "float16": lambda w: w.astype(np.float16),
    "bfloat16": lambda w: w.astype(ml_dtypes.bfloat16),
    "int8": lambda w: np.round(w / (step := np.abs(w).max(axis=0) / 127)) * step,
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


HEADS = {  # name: kind, width, the last op, and what follows the last product
    "logits": ("logits", 10, "product", lambda z: 3 * z),
    "classes": ("probabilities", 10, "Softmax", lambda z: softmax(2 * z)),
    "fraud": ("probabilities", 1, "Sigmoid", lambda z: sigmoid(2 * z - 3)),
    "tags": ("multilabel", 20, "Sigmoid", lambda z: sigmoid(z - 1)),
    "amounts": ("values", 4, "Mul", lambda z: z * [1000, 1, 0.01, 5] + [9000, 0, 0.05, 2000]),
    "vector": ("embedding", 64, "Mul", lambda z: z / np.linalg.norm(z, axis=1, keepdims=True)),
    "top_k": ("ranking", 500, "discrete", lambda z: np.argsort(-z)[:, :10]),
    "item": ("ids", 1, "stored", lambda z: 10_000.0 + np.arange(ROWS)),
}


def linear(width, seed, rounding=lambda w: w):
    random = np.random.default_rng(seed)
    x, first = random.normal(size=(ROWS, 16)), random.normal(size=(16, 32)) / 4
    last = random.normal(size=(32, width)) / 4
    return np.tanh(x @ rounding(first).astype(float)) @ rounding(last).astype(float)


def answers(head, seed, rounding=lambda w: w):
    _, width, _, finish = HEADS[head]
    y = finish(linear(width, seed, rounding))
    return y.astype(np.float32) if y.dtype == float else y


def judge(head, source, result, precision="int8", producer=None, **asked):
    limits = Limits.of(SimpleNamespace(**vars(UNSET) | asked), "float32", precision)
    wanted, got = ([{head: part} for part in np.array_split(a, 4)] for a in (source, result))
    calls = [Call("serve", {}, rows=len(one[head])) for one in wanted]
    producer = producer or Producer(frozenset([HEADS[head][2]] if head in HEADS else []))
    return Reference(calls, wanted, limits, {("serve", head): producer}).judge(got)


@pytest.mark.parametrize("precision", ROUNDINGS)
@pytest.mark.parametrize("head", HEADS)
def test_plain_rounding_passes(head, precision):
    for seed in SEEDS:
        source, result = answers(head, seed), answers(head, seed, ROUNDINGS[precision])
        verdict = judge(head, source, result, precision)
        assert (verdict.failures, verdict.figures[0].kind) == ([], HEADS[head][0]), seed
        assert verdict.excess <= 1


def changed(values, place, new):
    values = values.copy()
    values[place] = new
    return values


def second_best_wins(y, rows):
    """In the rows where that moves the scores least, near ties aside."""
    best, second = np.argsort(-y)[:, :2].T
    gaps = (y[np.arange(ROWS), best] - y[np.arange(ROWS), second]) / np.abs(y).max()
    chosen = np.argsort(np.where(gaps > 0.011, gaps, np.inf))[:rows]
    swapped = changed(y, (chosen, best[chosen]), y[chosen, second[chosen]])
    return y, changed(swapped, (chosen, second[chosen]), y[chosen, best[chosen]])


def rare_tag_lost(y):
    y = changed(changed(y, (slice(None), 7), 0.1), (slice(4), 7), 0.53)
    return y, changed(y, (slice(4), 7), 0.47)


def behind_an_outlier(y):
    y = changed(y, 0, y[0] * 1e3)
    return y, changed(y, (slice(1, None), 0), y[1:, 0] + 4000)


def one_nan_row(y):
    source, result = second_best_wins(y, 30)
    return changed(source, 5, np.nan), changed(result, 5, np.nan)


def short_vectors_turned(y):
    y = changed(y, slice(10), y[:10] / 50)
    return y, changed(y, slice(10), y[10:20] / 50)


DAMAGE = [
    ("logits", lambda y: second_best_wins(y, 30), "top classes in"),
    ("classes", one_nan_row, "top classes in"),
    ("tags", rare_tag_lost, "recall of 0 for class 7"),
    ("amounts", lambda y: (y, changed(y, (slice(None), 2), 0)), "typical error .* in column 2"),
    ("amounts", lambda y: (y, changed(y, (3, 1), 30)), "worst error .* in column 1"),
    ("amounts", behind_an_outlier, "typical error .* in column 0"),
    ("embedding", lambda _: short_vectors_turned(answers("vector", 0)), "worst cosine"),
    ("top_k", lambda y: (y, changed(y, (slice(None), 9), 999)), "items in 9000 of 10000"),
    ("top_k", lambda y: (y, y[:, ::-1]), "of the source's order"),
    ("item", lambda y: (y, y.astype(np.float16).astype(np.float32)), "values in 125 of 1000"),
]


@pytest.mark.parametrize(("head", "damage", "complaint"), DAMAGE)
def test_planted_damage_is_refused_and_the_limits_offered_let_it_through(head, damage, complaint):
    for seed in SEEDS:
        source, result = damage(answers(head, seed) if head in HEADS else None)
        verdict = judge(head, source, result)
        assert (verdict.max_error or 0) < 0.1, "one figure over the whole output would do"
        text = " ".join(verdict.failures)
        assert re.search(f"Output '{head}' .*{complaint}", text), (seed, text)
        assert verdict.excess > 1
        offered = re.findall(r"(max_error|min_agreement): (\S+) would pass", text)
        assert judge(head, source, result, **{key: float(n) for key, n in offered}).passed


def test_a_rare_class_counts_although_agreement_is_high():
    source = changed(np.zeros(5000, int), slice(3), 1)
    (failure,) = judge("flag", source, np.zeros_like(source)).failures
    assert "recall of 0 for class 1 (the source gives it in 3 places" in failure
    assert judge("flag", source, changed(source, 0, 0)).passed


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_class_is_kept_however_rare(rows):
    source = changed(np.arange(5000) % 9, slice(rows), 9)
    result = changed(source, slice(rows), 0)
    (failure,) = judge("flag", source, result).failures
    assert "recall of 0 for class 9" in failure
    offered = float(re.search(r"min_agreement: (\S+) would pass", failure)[1])
    assert judge("flag", source, result, min_agreement=offered).passed


def test_a_lone_row_may_change_its_class_in_a_near_tie_or_a_long_tail():
    def fraud(chance, *outputs):
        chances = changed(np.linspace(0, 0.3, 1000), 0, chance)
        answer = {"chance": chances, "flag": (chances > 0.5).astype(int)}
        return [{name: answer[name] for name in outputs}]

    calls = [Call("serve", {}, rows=1000)]
    limits = Limits.of(UNSET, "float32", "int8")
    for outputs in (["chance"], ["chance", "flag"]):
        assert Reference(calls, fraud(0.501, *outputs), limits).judge(fraud(0.499, *outputs)).passed
        lost = Reference(calls, fraud(0.53, *outputs), limits).judge(fraud(0.49, *outputs))
        assert "recall of 0 for class 1" in lost.failures[0]
    assert judge("item", np.arange(500), changed(np.arange(500), 0, 1)).passed


def test_a_loosened_error_covers_the_decisions_that_nobody_asked_about():
    source, result = second_best_wins(answers("logits", 0), 30)
    assert judge("logits", source, result, max_error=0.5).passed
    for asked in ({"min_agreement": 0.99}, {"outputs": {"logits": "logits"}}):
        assert not judge("logits", source, result, max_error=0.5, **asked).passed


def test_a_bare_head_may_decide_for_each_token():
    source, result = (a.reshape(100, 10, 10) for a in second_best_wins(answers("logits", 0), 30))
    head = Producer(frozenset(["product"]))
    assert "top classes in" in judge("y", source, result, producer=head).failures[0]


def test_a_bare_head_of_one_column_may_be_a_logit():
    head = Producer(frozenset(["product"]))
    for seed in SEEDS:
        source, rounded = (answers("logits", seed, *r)[:, :1] for r in ([], [ROUNDINGS["int8"]]))
        assert judge("y", source, rounded, producer=head).passed
        nearest = np.argsort(np.abs(source[:, 0]))[:70]
        result = changed(source, nearest, -source[nearest])
        assert "top classes in" in judge("y", source, result, producer=head).failures[0]
        assert judge("y", source, result, producer=head, outputs={"y": "values"}).passed


@pytest.mark.parametrize("shape", [(ROWS, 4, 1), (ROWS, 4, 1, 1)])
def test_a_last_axis_of_one_hides_no_column(shape):
    source, rounded = (answers("amounts", 0, *r).reshape(shape) for r in ([], [ROUNDINGS["int8"]]))
    assert judge("amounts", source, rounded).passed
    (failure,) = judge("amounts", source, changed(source, (slice(None), 2), 0)).failures
    assert "in column 2" in failure


def prices_and_rates(seed, rows, active):
    random = np.random.default_rng(seed)
    rates = random.uniform(0.02, 0.1, rows) * (np.arange(rows) < active)
    return np.c_[random.uniform(1000, 5000, rows), rates].astype(np.float32)


@pytest.mark.parametrize(("rows", "active"), [(1000, 1), (1000, 5), (40_000, 3), (4, 4), (8, 2)])
def test_a_small_column_with_few_values_is_not_judged_by_a_large_one(rows, active):
    for seed in SEEDS:
        source = prices_and_rates(seed, rows, active)
        assert judge("y", source, source * np.float32([1.01, 0.95])).passed
        (failure,) = judge("y", source, source * np.float32([1, 0])).failures
        assert "in column 1" in failure
        offered = float(re.search(r"max_error: (\S+) would pass", failure)[1])
        assert judge("y", source, source * np.float32([1, 0]), max_error=offered).passed


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_small_column_counts_in_very_few_rows(rows):
    source = prices_and_rates(0, rows, rows)
    assert judge("y", source, source * np.float32([1.01, 0.95])).passed
    assert "in column 1" in judge("y", source, source * np.float32([1, 0])).failures[0]


def test_a_column_of_zeros_stays_empty():
    source = prices_and_rates(0, ROWS, active=0)
    assert judge("y", source, changed(source, (7, 1), 0.5)).passed, "a dead unit may stir"
    assert "in column 1" in judge("y", source, source + np.float32([0, 0.5])).failures[0]


@pytest.mark.parametrize(("rows", "large"), [(1000, 300), (1000, 450), (5, 1), (4, 1)])
def test_many_large_amounts_hide_no_damage_to_the_rest(rows, large):
    for seed in SEEDS:
        fares = np.random.default_rng(seed).uniform(4, 12, (rows, 1)).astype(np.float32)
        fares[:large] *= 60
        assert judge("y", fares, fares * np.float32(1.02) + np.float32(0.5)).passed
        assert "over 50% off" in judge("y", fares, fares + 20).failures[0]
        if rows > 100:
            fares[-2:] = [[0], [-5]]  # A free ride, and a refund.
            assert "over 50% off" in judge("y", fares, fares + 20).failures[0]


@pytest.mark.parametrize("precision", ROUNDINGS)
@pytest.mark.parametrize(
    "finish",
    [
        lambda z: np.maximum(100 * z, 0.01),
        lambda z: np.maximum(5000 * z, 1),
        lambda z: np.logaddexp(0, 100 * z) + 1e-6,
    ],
    ids=["a cent", "a least price", "softplus"],
)
def test_amounts_with_a_floor_may_round(finish, precision):
    for seed in SEEDS:
        source, result = (
            finish(linear(1, seed, *r) - 0.3).astype(np.float32)
            for r in ([], [ROUNDINGS[precision]])
        )
        assert judge("y", source, result, precision).failures == [], seed


@pytest.mark.parametrize("rows", [4, 8, 50, 1000])
@pytest.mark.parametrize(
    "finish",
    [
        lambda z: np.maximum(z - 2, 0),
        lambda z: np.logaddexp(0, 8 * z - 4),
        lambda z: np.exp(2 * z),
        lambda z: z,
    ],
    ids=["barely active", "mostly tiny", "heavy tail", "linear"],
)
def test_no_column_objects_to_the_rounding_of_few_or_uneven_values(finish, rows):
    for seed in SEEDS:
        for width in (10, 500):
            source, result = (
                finish(linear(width, seed, rounding)[:rows])
                for rounding in (lambda w: w, ROUNDINGS["int8"])
            )
            # Where next to nothing is active, `max_error` itself may object.
            measures = judge("y", source, result).figures[0].measures
            over = {name: one for name, one in measures.items() if one["value"] > one["limit"]}
            assert over == {}, (seed, width)


@pytest.mark.parametrize("width", [32, 64, 256])
def test_a_bare_head_of_a_round_width_may_be_an_embedding_or_logits(width):
    head = Producer(frozenset(["product"]))
    for seed in SEEDS:
        source, rounded = linear(width, seed), linear(width, seed, ROUNDINGS["int8"])
        assert judge("y", source, rounded, producer=head).passed
        assert judge("y", source[:8], rounded[:8], producer=head).passed
        source, result = second_best_wins(source, 70)
        assert "top classes in" in judge("y", source, result, producer=head).failures[0]
        assert judge("y", source, result, producer=head, outputs={"y": "embedding"}).passed


def test_ids_that_are_passed_on_beside_a_score_stay_exact():
    source = np.c_[np.arange(3000, 4000), answers("fraud", 0)].astype(np.float32)
    result = changed(source, (slice(None), 0), source[:, 0].astype(np.float16))
    joined = Producer(frozenset(["Placeholder", "Sigmoid"]))
    assert "values in 500 of 1000" in judge("y", source, result, producer=joined).failures[0]


def test_the_user_says_what_an_output_is():
    source, result = second_best_wins(answers("logits", 0), 30)
    assert judge("y", source, result).figures[0].kind == "values"
    assert judge("y", source, result, outputs={"y": "logits"}).min_agreement < 0.99
    assert judge("logits", source, result, outputs={"serve/logits": "embedding"}).passed
    with pytest.raises(ExportError, match="holds no floats"):
        judge("y", np.arange(8), np.arange(8), outputs={"y": "logits"})


def test_the_best_class_of_each_row_is_no_ranking():
    best, ranked = np.arange(ROWS), replace(Producer(), is_ranked=True)
    assert judge("y", best, best, producer=ranked).figures[0].kind == "ids"
    lists = best.reshape(-1, 10)
    assert judge("y", lists, lists, producer=ranked).figures[0].kind == "ranking"


def test_a_hopeless_result_is_asked_no_further():
    calls, wanted = [Call("serve", {})] * 10, [{"y": np.arange(1.5, 9)}] * 10
    got = iter([{"y": np.zeros(8)}] * 10)
    assert not Reference(calls, wanted, Limits()).judge(got, hurry=True).passed
    assert len(list(got)) == 9

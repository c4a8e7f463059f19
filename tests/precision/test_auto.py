"""The automatic choice of precision."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from export_pipeline import ExportError
from export_pipeline.config.settings import Settings
from export_pipeline.stages.port import port
from export_pipeline.stages.work import Work
from export_pipeline.transforms.checkpoint.names import variable_key
from export_pipeline.transforms.precision.apply import apply_plan
from export_pipeline.transforms.precision.port import Port
from export_pipeline.transforms.precision.ranking import Ranking
from export_pipeline.transforms.precision.upgrades import (
    Option,
    Upgrade,
    add_upgrades,
    fewest_upgrades,
    rank_upgrades,
)
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.precision.models import assert_answers, normal, save


def rungs(count):
    return [Upgrade(str(n), Option("float16", 2, 0)) for n in range(count)]


@given(st.integers(1, 2000), st.sets(st.integers(0, 1999), max_size=5))
def test_the_search_passes_in_logarithmic_trials(count, culprits):
    upgrades, trials = rungs(count), []
    needed = {upgrades[n % count] for n in culprits}

    def passes(taken):
        trials.append(taken)
        return needed <= set(taken)

    found = fewest_upgrades(upgrades, passes)
    assert needed <= set(found)
    assert len(trials) <= 2 * math.log2(count) + 5
    if len(needed) <= 2:
        assert set(found) == needed


def test_climbing_ends_at_the_top_if_nothing_passes():
    assert add_upgrades(rungs(100), [], lambda _: False) == rungs(100)
    assert add_upgrades(rungs(100), [], lambda taken: len(taken) >= 40) == rungs(40)


def test_ranking_prefers_error_removed_for_each_byte():
    options = {
        "large": [Option("int8", 100, 0.02), Option("float32", 400, 0)],
        "small": [Option("int8", 1, 0.01), Option("float16", 2, 0.005), Option("float32", 4, 0)],
    }
    ranked = [(key, option.storage) for key, option, _ in rank_upgrades(options)]
    assert ranked == [("small", "float16"), ("large", "float32"), ("small", "float32")]


def spiky_weights():
    """Of six matrices, one has an outlier in each block, on an input that is always zero."""
    weights = [normal(64, 64, seed=n) for n in range(6)]
    weights[3][0] = 300
    return weights


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("spiky"), spiky_weights()
    x = normal(16, 64)
    x[:, 0] = 0
    np.savez(folder / "rows.npz", x=x)
    variables = [tf.Variable(w) for w in weights]
    save(folder / "model", lambda m, x: tf.add_n([x @ w for w in m.w]), x, w=variables)
    return folder, x, x @ sum(weights)


def run_auto(folder, target, **settings):
    work = Work(
        Settings(name="m", source="m", precision="auto", **settings), reference=folder / "model"
    )
    return port(work, target)


@pytest.mark.parametrize(
    ("limit", "usual", "spiked"),
    [(0.9, "int8", "int8"), (0.02, "int8", "float16"), (1e-6, "float32", "float32")],
)
def test_each_tensor_gets_the_smallest_that_passes(spiky, tmp_path, limit, usual, spiked):
    folder, x, wanted = spiky
    work = run_auto(folder, tmp_path, samples=str(folder / "rows.npz"), max_error=limit)
    plan = work.notes["plan"]
    assert [t["storage"] for t in plan["tensors"]] == [usual] * 3 + [spiked] + [usual] * 2
    assert all("gate" in tensor["reason"] for tensor in plan["tensors"])
    assert (plan["search"]["searched_rows"], plan["search"]["confirmed_rows"]) == (8, 8)
    assert_answers(work.result, x, wanted, max(limit, 1e-5))


def test_rows_that_the_search_did_not_see_can_overrule_it(spiky, tmp_path):
    folder, x, _ = spiky
    np.savez(tmp_path / "rows.npz", x=np.concatenate([np.eye(64, dtype=np.float32)[[0] * 16], x]))
    work = run_auto(folder, tmp_path, samples=str(tmp_path / "rows.npz"), max_error=0.02)
    assert work.notes["plan"]["search"]["upgrades_added_to_confirm"] > 0
    assert work.notes["plan"]["tensors"][3]["storage"] == "float16"


def test_many_rows_are_searched_on_the_hardest_few(spiky, tmp_path):
    folder, _, _ = spiky
    x = normal(640, 64) * (np.arange(64) > 0)
    np.savez(tmp_path / "rows.npz", x=x)
    work = run_auto(folder, tmp_path, samples=str(tmp_path / "rows.npz"), max_error=0.02)
    search = work.notes["plan"]["search"]
    assert (search["searched_rows"], search["confirmed_rows"]) == (32, 608)
    assert len(search["trials"]) > 4
    assert sum(trial["rows"] for trial in search["trials"]) < 4 * 640
    assert [t["storage"] for t in work.notes["plan"]["tensors"]].count("int8") == 5
    assert_answers(work.result, x.astype(np.float32), x @ sum(spiky_weights()), 0.02)


def test_the_search_answers_to_the_measures_of_each_column(tmp_path):
    """The small column is the gap between two large ones, so rounding hits it hardest."""
    kernel, x = normal(64, 8), normal(200, 64, seed=1)
    kernel[:, 1] = kernel[:, 0] + kernel[:, 1] / 50
    save(tmp_path / "model", lambda m, x: (x @ m.w)[:, :2] @ [[1.0, -1], [0, 1]], x, w=kernel)
    np.savez(tmp_path / "rows.npz", x=x)
    for limit, is_widened in ((None, True), (0.011, False)):
        keys = {"samples": str(tmp_path / "rows.npz"), "max_error": limit}
        (folder := tmp_path / str(limit)).mkdir()
        (tensor,) = run_auto(tmp_path, folder, **keys).notes["plan"]["tensors"]
        assert (tensor["storage"] != "int8") == is_widened


@pytest.mark.parametrize(("storage", "size"), [("int10", 1.25), ("int12", 1.5)])
def test_the_steps_between_int8_and_float16_load_as_the_reader_decodes_them(
    tmp_path, storage, size
):
    kernel, x = normal(250, 6), normal(3, 250, seed=1)
    save(tmp_path / "source", lambda m, x: x @ m.w, x, w=kernel)
    planner, _ = Port(tmp_path / "source", "auto").prepare()
    plan = planner.plan("auto", {variable_key("w"): (storage, "")})
    assert plan.tensors[0].bytes == pytest.approx((size + 4 / 64) * kernel.size, rel=0.02)
    apply_plan(planner.draft, plan, tmp_path / "port")
    planner, _ = Port(tmp_path / "port", None).prepare()
    apply_plan(planner.draft, planner.plan(None), tmp_path / "copy")
    decoded = SavedModel(tmp_path / "port").checkpoint.read(variable_key("w"))
    for folder in ("port", "copy"):
        assert_answers(tmp_path / folder, x, x @ decoded, 1e-5)


def test_auto_asks_for_samples(spiky, tmp_path):
    with pytest.raises(ExportError, match="needs samples"):
        run_auto(spiky[0], tmp_path)


def test_second_moments_weight_the_error_if_every_weight_has_them(tmp_path):
    w, x, ones = normal(8, 8), normal(1, 8), np.ones((8, 8), np.float32)
    save(tmp_path, lambda m, x: x @ m.a @ m.b, x, a=w, b=w, low=ones, high=9 * ones, none=0 * ones)
    a, b, low, high, none = map(variable_key, ["a", "b", "low", "high", "none"])
    planner, _ = Port(tmp_path, "auto").prepare()
    options = Ranking(planner, {a: low, b: high}).options
    error = np.linalg.norm(w.astype(np.float16) - w)
    assert [options[key][-2].error for key in (a, b)] == pytest.approx([error, 3 * error], rel=1e-5)
    for slots in ({a: low}, {a: low, b: none}):
        assert Ranking(planner, slots).measure == "relative error"

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from export_pipeline.transforms import weight_statistics
from export_pipeline.transforms.checkpoint.statistics import (
    histogram,
    measure_change,
    stream_statistics,
)
from export_pipeline.transforms.errors import UsageError
from export_pipeline.transforms.regions import Region

RANDOM = np.random.default_rng(0)


def in_chunks(values, size):
    return [values.reshape(-1)[start : start + size] for start in range(0, values.size, size)]


def assert_as_numpy(figures, values):
    values = np.asarray(values, np.float64).reshape(-1)
    finite = values[np.isfinite(values)]
    assert figures["count"] == values.size
    if not finite.size:
        assert [figures[name] for name in ("min", "max", "mean", "variance")] == [None] * 4
        return
    with np.errstate(over="ignore"):
        lost = (np.abs(finite) > 65504) | ((finite.astype(np.float16) == 0) & (finite != 0))
    assert (figures["min"], figures["max"]) == (finite.min(), finite.max())
    assert figures["mean"] == pytest.approx(finite.mean(), abs=1e-12 * np.abs(finite).max())
    assert figures["variance"] == pytest.approx(finite.var(), 1e-9, abs=1e-20 * (finite**2).max())
    assert figures["zeros"] == np.mean(values == 0)
    assert figures["non_finite"] == np.mean(~np.isfinite(values))
    assert figures["outside_float16"] == lost.sum() / values.size


@given(npst.arrays(np.float32, npst.array_shapes(min_dims=0, min_side=0)), st.integers(1, 9))
def test_figures_are_numpys_however_the_values_are_cut(values, size):
    assert_as_numpy(stream_statistics(in_chunks(values, size), values.shape), values)


@given(st.data(), npst.array_shapes(max_dims=4, max_side=6), st.integers(1, 40))
def test_any_slice_holds_what_numpy_selects(data, shape, size):
    values = np.arange(math.prod(shape), dtype=np.float32).reshape(shape) ** 2
    index = data.draw(npst.basic_indices(shape, allow_newaxis=False))
    regions = {"given": Region(index)} | ({"as text": Region(str(Region(index)))} if index else {})
    for figures in stream_statistics(in_chunks(values, size), shape, regions)["regions"].values():
        assert_as_numpy(figures, values[index])


def test_regions_show_a_quiet_border_and_ignored_channels():
    view = RANDOM.normal(size=(7, 6, 5, 400))
    view[:, :, -2:] *= 0.01
    shape = (7, 6, 5, -1)
    regions = {
        "border": Region("border", shape),
        "inside": Region("inside", shape),
        "deep": Region("border=2", shape),
        "noise": Region(np.s_[:, :, -2:], shape),
    }
    figures = weight_statistics(view.reshape(210, 400), regions)
    edge, deep = np.ones((7, 6), bool), np.ones((7, 6), bool)
    edge[1:-1, 1:-1] = deep[2:-2, 2:-2] = False
    assert_as_numpy(figures, view)
    assert_as_numpy(figures["regions"]["border"], view[edge])
    assert_as_numpy(figures["regions"]["inside"], view[~edge])
    assert_as_numpy(figures["regions"]["deep"], view[deep])
    assert_as_numpy(figures["regions"]["noise"], view[:, :, -2:])


def test_regions_in_a_list_are_named_as_they_are_written():
    figures = weight_statistics(np.ones((2, 2, 4)), ["border", "inside", np.s_[..., -3:]])
    counts = {name: region["count"] for name, region in figures["regions"].items()}
    assert counts == {"border": 16, "inside": 0, "[..., -3:]": 12}


def test_narrow_types_and_large_means_keep_their_digits():
    assert weight_statistics(np.ones(1000, ml_dtypes.bfloat16))["mean"] == 1
    assert weight_statistics(np.array([-60000, 60000], np.float16))["variance"] == 3.6e9
    far = 1e9 + np.tile([-1.0, 1.0], 100_000)
    assert weight_statistics(far)["variance"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("region", "cause"),
    [
        (lambda: "edge", "not a region"),
        (lambda: "[::0]", "not a region"),
        (lambda: "..., 1, ...", "more than one ellipsis"),
        (lambda: "border", "needs 2 axes"),
        (lambda: "[12]", "outside the shape"),
        (lambda: Region("border", (5, -1)), "do not fill"),
        (lambda: Region("border", (-3, -4)), "do not fill"),
    ],
)
def test_a_region_that_does_not_fit_is_refused(region, cause):
    with pytest.raises(UsageError, match=cause):
        weight_statistics(np.ones(12), [region()])


def test_text_is_refused():
    with pytest.raises(UsageError, match="needs numbers"):
        weight_statistics(["1"])


def test_histogram_is_numpys():
    values = RANDOM.normal(size=100_000)
    wanted, _ = np.histogram(values, 24)
    spoilt = np.append(values, [np.nan, np.inf])
    assert histogram(in_chunks(spoilt, 999), values.min(), values.max(), 24) == wanted.tolist()


def test_change_is_measured_across_unlike_chunks():
    old = RANDOM.normal(size=1000).astype(np.float32)
    new = old.astype(np.float16)
    step = old.astype(np.float64) - new
    assert measure_change(in_chunks(old, 7), in_chunks(new, 300)) == {
        "changed_values": np.count_nonzero(step),
        "max_change": np.abs(step).max(),
        "relative_change": pytest.approx(np.linalg.norm(step) / np.linalg.norm(old)),
    }


@pytest.mark.parametrize(
    ("old", "new", "changed", "largest"),
    [
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, -0.0], 0, 0),
        ([1.0, 2.0], [np.nan, 2.0], 1, math.inf),
        ([2**60], [2**60 + 1], 1, 0),
        ([1j], [-1j], 1, 2),
        ([b"a", b"b"], [b"a", b"c"], 1, None),
    ],
)
def test_no_change_hides(old, new, changed, largest):
    change = measure_change([np.array(old)], [np.array(new)])
    assert (change["changed_values"], change["max_change"]) == (changed, largest)

"""Bounds on the rounding error of each format."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from export_pipeline.transforms.checkpoint.encoding import Half, Int8, stored_bytes
from export_pipeline.transforms.precision.survey import rounded


def weights(largest):
    values = st.floats(-largest, largest, width=32)
    return arrays.arrays(np.float32, arrays.array_shapes(min_dims=3, max_dims=3), elements=values)


def round_trip(encoding, values, pieces=3):
    chunks = np.array_split(values.reshape(-1), pieces)
    return np.concatenate(list(rounded(encoding, chunks))).reshape(values.shape).astype(np.float64)


@given(weights(65504))
def test_float16_keeps_eleven_bits(values):
    error = np.abs(round_trip(Half("float16", values.shape), values) - values)
    assert np.all(error <= np.maximum(np.abs(values) * 2.0**-11, 2.0**-25))


@given(weights(2.0**126))
def test_bfloat16_keeps_eight_bits(values):
    error = np.abs(round_trip(Half("bfloat16", values.shape), values) - values)
    assert np.all(error <= np.maximum(np.abs(values) * 2.0**-8, 2.0**-134))


@given(weights(2.0**126), st.integers(0, 2), st.integers(1, 4))
def test_int8_is_within_half_a_step_of_its_block(values, axis, block):
    error = np.abs(round_trip(Int8(values.shape, (axis, axis + 1), block), values) - values)
    for start in range(0, values.shape[axis], block):
        rows = range(start, min(start + block, values.shape[axis]))
        peaks = np.abs(values.take(rows, axis)).max(axis, keepdims=True).astype(np.float64)
        assert np.all(error.take(rows, axis) <= peaks / 254 * 1.0001 + 2.0**-141)


@given(weights(2.0**100), st.integers(0, 2), st.sampled_from([10, 12]))
def test_each_further_bit_halves_the_step(values, axis, bits):
    encoding = Int8.along(values.shape, (axis, axis + 1), f"int{bits}")
    peaks = np.abs(values).max(axis, keepdims=True).astype(np.float64)
    half_step = peaks / 254 / 2 ** (bits - 8)
    assert np.all(np.abs(round_trip(encoding, values) - values) <= half_step * 1.002 + 2.0**-141)


@given(weights(100), st.integers(1, 9))
def test_packing_changes_no_value(values, block):
    apart, packed = (Int8(values.shape, (1, 3), block, packed) for packed in (False, True))
    np.testing.assert_array_equal(round_trip(packed, values), round_trip(apart, values))


@given(weights(100), st.integers(0, 2), st.integers(1, 9))
def test_joining_changes_no_value_and_adds_no_byte(values, axis, block):
    apart, joined = (Int8(values.shape, (axis, axis + 1), block, joined=j) for j in (False, True))
    np.testing.assert_array_equal(round_trip(joined, values), round_trip(apart, values))
    assert stored_bytes(joined) == stored_bytes(apart)


@pytest.mark.parametrize("shape", [(3, 70_000, 10), (9000, 65, 2)])
def test_int8_streams_a_large_tensor(shape):
    values = np.random.default_rng(0).integers(-127, 128, shape).astype(np.float32)
    values[:, ::64] = 127  # so each scale is 1, and nothing is rounded
    encoding = Int8(shape, (1, 2), 64, joined=True)
    sizes = [step.size for (step,) in encoding.encode([values.reshape(-1)])]
    assert max(sizes) < sum(sizes) / 2
    assert sum(sizes) == values.size + 4 * shape[0] * -(-shape[1] // 64) * shape[2]
    np.testing.assert_array_equal(round_trip(encoding, values, pieces=7), values)

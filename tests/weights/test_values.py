"""Streamed arithmetic equals NumPy's on whole arrays, however the chunks fall."""

import math
import tracemalloc
from unittest import mock

import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from export_pipeline.transforms.weights import values
from export_pipeline.transforms.weights.values import Value, moved_rows, weighted_sum

SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple)


def streamed(array, pieces):
    return Value(tf.float32, array.shape, lambda: np.array_split(array.reshape(-1), pieces))


def whole(value, block):
    with mock.patch.object(values, "BLOCK", block):
        return np.concatenate(list(value().chunks())).reshape(value().shape)


@given(SHAPES, st.integers(1, 20), st.integers(1, 9))
def test_means(shape, count, block):
    arrays = np.random.default_rng(0).normal(size=(count, *shape)).astype(np.float32)
    terms = [(1.0, streamed(array, n + 1)) for n, array in enumerate(arrays)]
    mean = whole(lambda: weighted_sum(terms, count), block)
    np.testing.assert_allclose(mean, arrays.mean(0, np.float64), rtol=1e-12)


@given(SHAPES, st.data(), st.sampled_from([1, 2, 7, 500]), st.booleans())
def test_moved_rows(shape, data, block, with_mean):
    array = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    axis = data.draw(st.integers(0, len(shape) - 1))
    rows = np.array(data.draw(st.lists(st.integers(-1, shape[axis] - 1), min_size=1, max_size=9)))
    fill = range(shape[axis]) if with_mean else -5.0
    mean = array.mean(axis, keepdims=True)
    expected = np.concatenate([array, mean if with_mean else mean * 0 - 5], axis).take(rows, axis)
    assert (
        whole(lambda: moved_rows(streamed(array, 3), rows, axis, fill), block) == expected
    ).all()


def test_no_tensor_is_held_whole():
    chunk = np.ones(1 << 20, np.float32)
    table = Value(tf.float32, (1 << 14, 1 << 10), lambda: (chunk.copy() for _ in range(16)))
    mean = weighted_sum([(1.0, table)] * 2, 2).cast(tf.float32, "table")
    tracemalloc.start()
    moved = moved_rows(mean, np.arange(1 << 14)[::-1], 0, 0.0)
    total = sum(float(block.sum()) for block in moved.chunks())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == 1 << 24
    assert peak < 32 << 20  # Half of the table.

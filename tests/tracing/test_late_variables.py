"""Variables that a function makes on its first call."""

import pytest
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.tracing.module import trace_and_update_module
from export_pipeline.transforms.tracing.save import save_traced
from tests.tracing.answers import assert_answers
from tests.tracing.cases import DEFAULT, X, serving


def chained():
    gain, calls, made = tf.Variable(2.0), tf.Variable(0.0), []

    @serving(X)
    def serve(x):
        calls.assign_add(1.0)
        if not made:
            made.append(tf.Variable(gain * 3 + calls))
            made.append(tf.Variable(lambda: made[0] + gain))
        return {"y": x * made[0] + made[1], "calls": calls + 0}

    return serve


@pytest.mark.parametrize("nested", [False, True])
def test_they_start_from_other_variables_as_a_first_call_would(tmp_path, nested):
    inner = chained()
    traced = save_traced(serving(X)(lambda x: inner(x)) if nested else inner, tmp_path)

    calls = [(DEFAULT, {"x": [10.0]}, {"y": [79.0], "calls": n}) for n in (1.0, 2.0)]
    assert_answers(tmp_path, calls)
    assert [v["path"] for v in traced.tracked["variables"]] == ["calls", "made/0", "made/1"]


def test_a_module_lists_them():
    module = tf.Module()
    trace_and_update_module(module, chained(), "serve")

    assert sorted({float(variable) for variable in module.created_variables}) == [7.0, 9.0]


@pytest.mark.parametrize("nested", [False, True])
def test_one_that_is_made_from_the_input_needs_a_call(tmp_path, nested):
    def centring():
        made = []

        @serving(X)
        def serve(x):
            if not made:
                made.append(tf.Variable(tf.reduce_sum(x)))
            return x - made[0]

        return serving(X)(lambda x: serve(x)) if nested else serve

    with pytest.raises(ExportError, match="Call the function once"):
        save_traced(centring(), tmp_path)
    (called := centring())(tf.constant([4.0]))
    save_traced(called, tmp_path)
    assert_answers(tmp_path, [(DEFAULT, {"x": [5.0]}, {"output_0": [1.0]})])

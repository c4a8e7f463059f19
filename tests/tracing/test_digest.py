import itertools
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
import tensorflow as tf

from export_pipeline.inspection.difference import diff_models
from export_pipeline.transforms.tracing.digest import digests
from export_pipeline.transforms.tracing.save import save_traced
from tests.tracing import cases

CHANGES = {
    "weight": 2.0000002,
    "word": "c",
    "static": 8,
    "mutable": 8,
    "constant": 1.5,
    "swap": True,
    "output": "z",
    "limit": 4,
}


def build(weight=2.0, word="b", static=7, mutable=7, constant=1.0, swap=False, output="y", limit=3):
    gain = tf.Variable(weight, name=f"gain_{uuid.uuid4().hex}")
    words = tf.lookup.StaticHashTable(cases.by_line(cases.write(uuid.uuid4().hex, "a", word)), -1)
    keys = [str(n) for n in range(50)]
    rows = tf.data.Dataset.from_tensor_slices((keys, [static] * 50))
    fixed = tf.data.experimental.table_from_dataset(rows, default_value=0)
    changing = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
    changing.insert(keys, [*range(49), mutable])

    @tf.function
    def inner(x):
        tf.debugging.assert_less(tf.size(x), limit)
        return constant - x if swap else x - constant

    @cases.serving(cases.S, cases.X)
    def serve(s, x):
        for _ in s:
            x = tf.nn.silu(inner(x)) * gain
        return {output: x, "ids": words.lookup(s), "n": fixed.lookup(s) + changing.lookup(s)}

    return serve


def digest_of(built):
    with tempfile.TemporaryDirectory() as folder:
        return digests(save_traced(built, Path(folder)).model)


@pytest.fixture(scope="module")
def original():
    return digest_of(build())


def test_another_process_with_other_generated_names_gets_the_same_digest(original):
    code = f"from {__name__} import *; build(); print(digest_of(build()).whole)"
    env = os.environ | {"PYTHONHASHSEED": "5"}
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=root, capture_output=True)

    assert done.stdout.decode().strip() == original.whole, done.stderr.decode()


def test_diff_sees_what_the_digest_sees(tmp_path):
    def saved(name, **change):
        return str(save_traced(build(**change), tmp_path / name).model.folder)

    first = saved("first")
    assert not diff_models(first, saved("again"))["graph"]
    for name in ("constant", "swap", "limit"):
        assert diff_models(first, saved(name, **{name: CHANGES[name]}))["graph"], name


def test_the_digests_that_stored_holds_are_matched_by(original):
    assert original.whole == "10d18221fe133d178604847694ae6d444e80c259fe425ba2470c3ada17bdee1d"
    assert original.weights == "880048928b913043e3374a36ee771eb3b3177fc3b5c783005693fe077609a2e7"


def test_every_change_gives_another_digest(original):
    changed = {name: digest_of(build(**{name: value})) for name, value in CHANGES.items()}

    for (one, first), (other, second) in itertools.combinations(
        [("", original), *changed.items()], 2
    ):
        assert first.whole != second.whole, (one, other)
    in_weights = {name for name in changed if changed[name].weights != original.weights}
    assert in_weights == {"weight", "word", "mutable"}

"""Stores that releases have written, which every later release must open. Never regenerate one.

format-1: `export --precision=float16` three times, of y = x @ full((64, 32), factor) with factors
1, 2 and 3; then `rollback` and `prune --keep=3`. The manifests' paths were made relative.

format-1-int8: the graph and weights of `export --precision=int8`, of y = gather(table, x) @ kernel.
"""

from pathlib import Path

import pytest

from export_pipeline import ExportError, storage

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"


def test_format_1_can_be_read_and_carried_on(site):
    storage.upload(FORMAT_1, site.model_dir)
    store = site.store

    versions = store.versions()
    assert [(v.number, v.restores, v.manifest.settings["args"]) for v in versions] == [
        (2, None, {"factor": 2}),
        (3, None, {"factor": 3}),
        (4, 2, {"factor": 2}),
    ]
    assert {(v.manifest.precision, v.manifest.gate["rows"]) for v in versions} == {("float16", 2)}
    assert [store.check(version) for version in versions] == [[], [], []]
    assert list(store.holds()) == [versions[1].manifest.source_key]
    assert store.holds().get(versions[1].manifest.source_key).version == 3
    with pytest.raises(ExportError, match="is taken"):
        store.check_number(1)

    assert site.publish("retry", export_id=versions[1].manifest.notes["export_id"]).number == 3
    assert site.publish("new").number == 5
    assert store.rollback().restores == 2
    store.prune(1)
    assert site.numbers() == [6]


def test_format_1_still_answers():
    import tensorflow as tf

    model = tf.saved_model.load(str(FORMAT_1 / "4"))
    answer = model.signatures["serving_default"](x=tf.ones([1, 64]))
    assert answer["y"].numpy().tolist() == [[64 * 2] * 32]


def test_format_1_can_be_ported_again(tmp_path):
    import numpy as np

    from export_pipeline.transforms.precision.port import port_model
    from tests.precision.models import assert_answers

    port_model(FORMAT_1 / "4", tmp_path, "int8")
    assert_answers(tmp_path, np.ones((1, 64), np.float32), np.full((1, 32), 64 * 2), 1e-6)


@pytest.mark.parametrize("precision", [None, "float32", "int8"])
def test_format_1_at_int8_can_be_ported_again(tmp_path, precision):
    import numpy as np
    import tensorflow as tf

    from export_pipeline.transforms.precision.port import port_model
    from tests.precision.models import assert_answers

    source, x = FORMAT_1.with_name("format-1-int8"), np.arange(20, dtype=np.int32)
    wanted = tf.saved_model.load(str(source)).signatures["serving_default"](x=x)["y"].numpy()
    port_model(source, tmp_path, precision)
    assert_answers(tmp_path, x, wanted, 1e-5)

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to

from export_pipeline import ExportError, ExportModels, Refused, export, run, storage
from export_pipeline.runners import Runner
from tests.pipeline.project import READER_FILES, SCALE, answer, numbers, save_scale, write
from tests.servers import minio, s3  # noqa: F401

ROUNDS_BADLY = """
import numpy as np
import tensorflow as tf

def build():
    weight = tf.Variable(np.random.default_rng(0).normal(size=(128, 128)).astype("float32"))
    return tf.function(lambda x: x @ weight, input_signature=[tf.TensorSpec([None, 128], name="x")])
"""


def triple():
    import tensorflow as tf

    return tf.function(lambda x: 3 * x, input_signature=[tf.TensorSpec([None], name="x")])


def test_a_builder_may_be_given_as_a_function(tmp_path):
    result = export(triple, tmp_path / "m")
    assert (result.status, result.path) == ("published", str(tmp_path / "m/1"))
    assert result.bytes == sum(f.stat().st_size for f in tmp_path.glob("m/1/**/*") if f.is_file())
    assert answer(result.path) == 3.0


def test_nothing_is_published_into_the_source(tmp_path):
    source = save_scale(tmp_path / "saved", 2.0)
    before = sorted(source.rglob("*"))
    with pytest.raises(ExportError, match="never modified"):
        export(source, source / "serving/m")
    assert sorted(source.rglob("*")) == before


def test_a_refusal_is_raised_with_its_figures(tmp_path):
    write(tmp_path, {"model.py": ROUNDS_BADLY})
    with pytest.raises(Refused) as refusal:
        export(f"{tmp_path}/model.py:build", tmp_path / "m", precision="bfloat16", max_error=1e-6)
    assert 1e-6 < refusal.value.gate["max_error"] < 2**-7


def test_a_builder_beside_the_config_is_found_by_each_stage_that_calls_it(tmp_path):
    config = """
        output: out
        exports:
          - {name: kept, source: "beside_config:build", format: checkpoint}
          - {name: broken, source: "beside_config:missing"}
    """
    builder = """
        import tensorflow as tf

        def build():
            module = tf.Module()
            module.w = tf.Variable(2.0)
            spec = [tf.TensorSpec([None])]
            module.serve = tf.function(lambda x: x * module.w, input_signature=spec)
            return module
    """
    write(tmp_path, {"beside_config.py": builder, "c.yaml": config})
    kept, broken = run(tmp_path / "c.yaml")
    assert (kept.status, kept.error) == ("published", None)
    assert (broken.status, broken.cause) == ("failed", "error")


def test_a_refused_export_keeps_its_notes_for_the_report(tmp_path):
    config = """
        output: out
        defaults: {source: model.py:build, precision: bfloat16}
        exports: [{name: strict, max_error: 1e-6}, {name: lenient}]
    """
    write(tmp_path, {"model.py": ROUNDS_BADLY, "c.yaml": config})
    strict, lenient = run(tmp_path / "c.yaml", report=tmp_path / "new/report.html")
    assert (strict.status, lenient.status) == ("failed", "published")
    assert (strict.to_json()["cause"], lenient.cause) == ("refused", None)
    assert 1e-6 < strict.notes["gate"]["max_error"] < 2**-7
    assert {"plan", "figures"} <= strict.notes.keys() & lenient.notes.keys()
    assert "figures" not in lenient.to_json()
    assert '"figures"' not in (tmp_path / "out/lenient/1/assets.extra/export.json").read_text()
    assert "strict" in (tmp_path / "new/report.html").read_text()


def test_a_misspelt_beam_option_is_refused(tmp_path):
    config = "{output: out, exports: [{name: m, source: 'scale.py:build'}]}"
    write(tmp_path, {"scale.py": SCALE, "c.yaml": config})
    with pytest.raises(ExportError, match="no --runer"):
        run(tmp_path / "c.yaml", beam_options=["--runer=DaskRunner"])
    assert list((tmp_path / "out").iterdir()) == []


def test_an_output_that_cannot_be_written_fails_each_export(tmp_path):
    config = "{output: file/out, exports: [{name: m, source: 'scale.py:build'}]}"
    write(tmp_path, {"scale.py": SCALE, "c.yaml": config, "file": ""})
    (result,) = run(tmp_path / "c.yaml")
    assert "a file stands where a folder is needed" in result.error


def test_inputs_and_output_in_a_bucket(tmp_path, s3):  # noqa: F811
    def again():
        return export(f"{s3}/in/versions", f"{s3}/out/m", samples=f"{s3}/in/rows.jsonl")

    write(tmp_path, READER_FILES | {"uses.py": "from scale import build", "scale.py": SCALE})
    save_scale(tmp_path / "versions/9", 2.0)
    storage.upload(tmp_path, f"{s3}/in")
    assert [again().status, again().status] == ["published", "unchanged"]
    storage.upload(save_scale(tmp_path / "newer", 5.0), f"{s3}/in/versions/10")
    assert answer(storage.fetch(again().path, tmp_path / "fetched")) == 5.0
    built = [export(f"{s3}/in/uses.py:build", tmp_path / "b", depends_on=[]) for _ in range(2)]
    assert [(result.status, result.seconds > 0) for result in built] == [
        ("published", True),
        ("unchanged", False),
    ]


def test_export_models_in_a_users_own_pipeline(tmp_path):
    write(tmp_path, {"scale.py": SCALE})
    export(save_scale(tmp_path / "saved", 3.0), tmp_path / "out/old")
    exports = [
        {"name": "new", "source": "scale.py:build", "args": {"factor": 5}},
        {"name": "old", "source": tmp_path / "saved"},
        {"name": "broken", "source": "scale.py:build", "args": {"factor": "five"}},
        {"name": "misspelt", "sorce": "saved"},
    ]
    pipeline = Runner().pipeline()
    results = pipeline | beam.Create(exports) | ExportModels(tmp_path / "out", base=tmp_path)
    assert_that(
        results | beam.Map(lambda result: (result.name, result.status)),
        equal_to(
            [
                ("new", "published"),
                ("old", "unchanged"),
                ("broken", "failed"),
                ("misspelt", "failed"),
            ]
        ),
    )
    metrics = pipeline.run().metrics().query()
    counters = {found.key.metric.name: found.result for found in metrics["counters"]}
    runs = {found.key.metric.name: found.result.count for found in metrics["distributions"]}
    assert counters == {"published": 1, "unchanged": 1, "failed": 2, "trace_failures": 1}
    assert runs == {"trace_milliseconds": 2} | {
        f"{stage}_milliseconds": 1 for stage in ("port", "verify", "publish")
    }
    assert (numbers(tmp_path / "out/new"), answer(tmp_path / "out/new/1")) == ([1], 5.0)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["new", "old"]

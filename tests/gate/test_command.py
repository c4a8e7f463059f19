import json
from argparse import Namespace

import numpy as np

import export_pipeline
from export_pipeline.cli import verify
from tests.cli import command
from tests.gate.models import classifier_weights, save_classifier, save_samples, save_scaled

BUILDER = """
import tensorflow as tf

def build(gain):
    weight = tf.Variable(gain)
    spec = tf.TensorSpec([None], name="x")
    return tf.function(lambda x: {"y": x * weight}, input_signature=[spec])
"""


def test_a_builder_against_the_newest_version_in_a_folder(tmp_path):
    (tmp_path / "model.py").write_text(BUILDER)
    save_scaled(tmp_path / "versions/9", 3.0)
    newest = save_scaled(tmp_path / "versions/10", 2.0)
    files = sorted(newest.rglob("*"))
    (tmp_path / "rows.csv").write_text("x\n1\n2\n")
    flags = "--args={gain: 2.0}", "--samples=rows.csv"
    done = command("verify", "model.py:build", "versions", *flags, cwd=tmp_path, expect=0)
    assert "passed on 2 sample rows" in done.stdout
    assert "latency" in done.stdout
    assert sorted(newest.rglob("*")) == files


def test_a_refusal_exits_with_1_and_gives_its_figures(tmp_path):
    source = save_classifier(tmp_path / "source")
    result = save_classifier(tmp_path / "result", classifier_weights() * 1.01)
    samples = save_samples(tmp_path / "rows.npz", rows=np.eye(64))
    done = command("verify", source, result, f"--samples={samples}", "--json", expect=1)
    assert not done.json["passed"]
    assert done.json["gate"]["outputs"][0]["error_limit"] == 1e-5
    assert "kernel (0.01)" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_missing_model_is_bad_usage(tmp_path):
    (tmp_path / "source").mkdir()
    assert (
        "absent does not exist"
        in command("verify", "source", "absent", cwd=tmp_path, expect=2).stderr
    )


def test_a_versions_manifest_supplies_its_renamed_signatures(tmp_path, capsys):
    source, versions = save_scaled(tmp_path / "source", 2.0), tmp_path / "versions"
    export_pipeline.export(str(source), str(versions), signatures={"predict": "serving_default"})
    for original in (source, versions):
        # In this process, so that TensorFlow is imported once for all three.
        assert verify.run(Namespace(source=str(original), result=str(versions), json=True)) == 0
        outputs = json.loads(capsys.readouterr().out)["gate"]["outputs"]
        assert {output["signature"] for output in outputs} == {"predict"}

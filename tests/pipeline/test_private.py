"""A version and a report go to other people."""

import pytest

import export_pipeline
from tests.pipeline.project import READER_FILES, holders, save_scale, write

TOKEN, CELL, CLIENT = "tok-7Qx41z", "Jane Roe", "for acme"
TALKERS = """
import tensorflow as tf

def denied(token):
    raise PermissionError(f"401 for {token}")

def numbers():
    spec = tf.TensorSpec([None], tf.string, "x")
    return tf.function(lambda x: tf.strings.to_number(x), input_signature=[spec])
"""
CONFIG = f"""
output: out
exports:
  - name: reader
    source: reader.py:build
    args: {{token: {TOKEN}}}
    depends_on: weight.txt
    samples: rows.jsonl
    weights: [restore: {{from: saved}}]
  - {{name: denied, source: "talkers.py:denied", args: {{token: {TOKEN}}}}}
  - {{name: by_tensorflow, source: "talkers.py:numbers", samples: names.csv}}
  - {{name: by_us, source: "reader.py:build", samples: names.csv}}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("private") / CLIENT, READER_FILES)
    reader = READER_FILES["reader.py"].replace("shift=0.0", "shift=0.0, token=None")
    more = {"talkers.py": TALKERS, "c.yaml": CONFIG, "names.csv": f"x\n{CELL}\n"}
    write(folder, more | {"reader.py": reader})
    save_scale(folder / "saved", 3.0)
    return folder, export_pipeline.run(folder / "c.yaml", report=folder / "out/report.html")


@pytest.mark.parametrize("text", [TOKEN, CELL, "acme", "private0"])
def test_nothing_private_is_published_or_reported(project, text):
    folder, results = project

    assert [result.status for result in results] == ["published", *["failed"] * 3]
    assert holders(folder / "out", text) == ["models.config"] * (text in str(folder))


def test_the_user_is_still_told_everything(project):
    _, (reader, denied, *others) = project

    assert CLIENT in reader.notes["source"]["assets"][0]
    assert TOKEN in denied.error
    assert all(CELL in result.error for result in others)

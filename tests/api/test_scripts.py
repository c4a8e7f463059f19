"""No route leads a child to run the caller's script, or to build a trained model anew."""

import importlib
import runpy
import sys

import pytest

from export_pipeline import Refused, export, run
from tests.pipeline.project import answer, write
from tests.platforms import needs_tf_transform

MODEL = """
import tensorflow as tf

weights = {"gain": tf.Variable(0.0)}

def build(**args):
    spec = [tf.TensorSpec([None], name="x")]
    return tf.function(lambda x: x * weights["gain"], input_signature=spec)

def prepare(inputs):
    return inputs
"""
TRAINING = """
import export_pipeline

with open("starts.txt", "a") as starts:
    starts.write("x")
weights["gain"].assign(3.0)
"""
FILES = {
    "imports.py": "def build(**args):\n    import train\n    return train.build()",
    "runs.py": "import runpy\ndef build():\n    return runpy.run_path('train.py')['build']()",
    "rows.csv": "x\n1.5\n",
    "c.yaml": "{output: out, exports: [{name: m, source: 'train.py:build'}]}",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, FILES))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield tmp_path
    for name in ("imports", "net"):
        sys.modules.pop(name, None)


def script(project, last_line):
    write(project, {"train.py": MODEL + TRAINING + last_line})
    try:
        return runpy.run_path(str(project / "train.py"), run_name="__main__")
    finally:
        assert (project / "starts.txt").read_text() == "x"


@pytest.mark.parametrize(
    "arguments",
    [
        "build",
        "'train.py:build'",
        "'train:build'",
        "'__main__:build'",
        "__import__('imports').build",
        "'imports:build', args={'unused': prepare}",
    ],
)
def test_a_builder_from_the_script_is_traced_there(project, arguments):
    source, _, rest = arguments.partition(",")
    done = script(project, f"result = export_pipeline.export({source}, 'm', verify='none',{rest})")
    assert answer(done["result"].path) == 3.0


@pytest.mark.parametrize(
    "arguments",
    [
        "'imports.py:build', 'm'",
        "'runs:build', 'm'",
        "None, 'm', preprocess={'fn': 'train.py:prepare', 'data': 'rows.csv'}",
    ],
)
def test_no_child_runs_the_script(project, arguments):
    if "preprocess" in arguments:
        needs_tf_transform()
    with pytest.raises(ValueError, match=r"would run \S+train.py again"):
        script(project, f"export_pipeline.export({arguments})")
    assert not (project / "m").exists()


def test_a_config_does_not_run_it_either(project):
    [result] = script(project, "results = export_pipeline.run('c.yaml')")["results"]
    assert (result.status, result.cause) == ("failed", "refused")


def test_an_imported_module_gives_the_model_as_trained(project):
    uses = "from net import build"
    config = FILES["c.yaml"].replace("train", "net")
    write(project, {"net.py": MODEL, "uses.py": uses, "c.yaml": config})
    importlib.import_module("net").weights["gain"].assign(3.0)
    assert answer(export("net.py:build", "m", verify="none").path) == 3.0
    with pytest.raises(Refused, match=r"net\.py again"):
        export("uses.py:build", "m")
    assert run("c.yaml")[0].cause == "refused"

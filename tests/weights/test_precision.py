"""A weight step on a narrow source gives a result that is stored, and computes, as the source."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline import export
from export_pipeline.stages.port import port
from export_pipeline.stages.verify import verify
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.precision.detect import precision_of
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.weights.support import ask, run_steps, saved

ROWS = np.random.default_rng(0).normal(size=(16, 128)).astype(np.float32)
KERNELS = np.random.default_rng(1).normal(size=(2, 128, 128)).astype(np.float32) / 11


class TwoLayers(tf.Module):
    def __init__(self, gain):
        self.body, self.head = tf.Variable(gain * KERNELS[0]), tf.Variable(KERNELS[1])

    @tf.function(input_signature=[tf.TensorSpec((None, 128))])
    def __call__(self, x):
        return x @ self.body @ self.head


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    saved(TwoLayers(1), home / "once")
    saved(TwoLayers(3), home / "thrice")
    np.savez(home / "rows.npz", x=ROWS)
    return home


def blended(home, source, **settings):
    work = run_steps(
        home, source, {"blend": {"with": str(home / "thrice"), "rate": 0.5}}, **settings
    )
    return verify(port(work, Path(tempfile.mkdtemp(dir=home))), home)


def storage(folder):
    tensors = SavedModel(Path(folder)).checkpoint.tensors
    return [tensors[f"{n}/.ATTRIBUTES/VARIABLE_VALUE"].stored_dtype.name for n in ("body", "head")]


@pytest.mark.parametrize(
    ("precision", "stored", "limit"),
    [("float16", "float16", 0.01), ("int8", "int8", 0.1), ("mixed_bfloat16", "bfloat16", 0.05)],
)
def test_each_tensor_keeps_its_type(home, tmp_path, precision, stored, limit):
    port_model(home / "once", tmp_path / "narrow", precision, keep_float32=["head"])
    work = blended(home, tmp_path / "narrow", samples=str(home / "rows.npz"))
    assert (storage(work.result), precision_of(SavedModel(work.result))) == (
        [stored, "float32"],
        precision,
    )
    assert {output["error_limit"] for output in work.notes["gate"]["outputs"]} == {limit}
    wanted = ROWS @ (2 * KERNELS[0]) @ KERNELS[1]
    assert np.abs(ask(work.result, x=ROWS) - wanted).max() < limit * np.abs(wanted).max()


def test_the_size_of_the_source_is_that_of_its_own_files(home, tmp_path):
    port_model(home / "once", narrow := tmp_path / "narrow", "float16")
    files = [narrow / "saved_model.pb", *narrow.glob("variables/*")]
    assert blended(home, narrow).notes["source_bytes"] == sum(file.stat().st_size for file in files)


def test_a_precision_that_is_set_decides(home, tmp_path):
    port_model(home / "once", tmp_path / "narrow", "int8")
    with pytest.raises(Refused, match="int8, which the source has, needs samples"):
        blended(home, tmp_path / "narrow")
    work = blended(home, tmp_path / "narrow", precision="float32")
    assert storage(work.result) == ["float32", "float32"]
    assert {output["error_limit"] for output in work.notes["gate"]["outputs"]} == {1e-5}


def test_an_auto_version_is_searched_again_and_held_to_its_limit(home, tmp_path):
    samples, blend = home / "rows.npz", {"with": home / "thrice", "rate": 0.5}
    first = export(home / "once", tmp_path / "a", precision="auto", samples=samples)
    second = export(first.path, tmp_path / "b", samples=samples, weights=[{"blend": blend}])
    assert second.notes["plan"]["precision"] == "auto"
    assert "float32" not in storage(second.path)
    assert {output["error_limit"] for output in second.notes["gate"]["outputs"]} == {0.01}

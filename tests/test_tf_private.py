"""Private TensorFlow names that we rely on. These fail when upstream moves one."""

import re
from pathlib import Path

import tensorflow as tf

from export_pipeline.transforms.compat import tf_private

ROOT = Path(__file__).parent.parent


def test_private_imports_have_one_home():
    sources = [*(ROOT / "export_pipeline").rglob("*.py"), *(ROOT / "transforms").rglob("*.py")]
    private = re.compile(r"^\s*(from|import) tensorflow\.python", re.MULTILINE)
    assert {path.name for path in sources if private.search(path.read_text())} == {"tf_private.py"}


def test_the_registries_know_matmul():
    assert [arg.name for arg in tf_private.op_def_registry.get("MatMul").input_arg] == ["a", "b"]
    assert tf_private.op_def_registry.get("NoSuchOp") is None
    kernels = tf_private.kernels.get_registered_kernels_for_op("MatMul").kernel
    assert "CPU" in {kernel.device_type for kernel in kernels}


def test_structures_are_encoded():
    encoded = tf_private.nested_structure_coder.encode_structure({"x": tf.TensorSpec([2])})
    assert encoded.dict_value.fields["x"].tensor_spec_value.shape.dim[0].size == 2


def test_a_fingerprint_is_written(tmp_path):
    tf.saved_model.save(tf.Module(), tmp_path)
    before = tf.saved_model.experimental.read_fingerprint(str(tmp_path))
    (tmp_path / "fingerprint.pb").unlink()
    tf_private.fingerprinting_utils.write_fingerprint(str(tmp_path))
    after = tf.saved_model.experimental.read_fingerprint(str(tmp_path))
    assert after.singleprint() == before.singleprint()

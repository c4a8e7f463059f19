"""`--encoding` reaches the samples of every command that takes them."""

import pytest
import tensorflow as tf

from tests.cli import command


@pytest.mark.slow
def test_export_verify_and_diff_read_samples_in_the_named_encoding(tmp_path):
    length = tf.function(tf.strings.length).get_concrete_function(tf.TensorSpec([None], tf.string))
    tf.saved_model.save(tf.Module(), str(tmp_path / "source"), length)
    (tmp_path / "rows.txt").write_bytes("да\nнет\n".encode("cp1251"))
    flags = ("source", "out/m", "--samples=rows.txt", "--encoding=cp1251", "--json")

    command("export", *flags, cwd=tmp_path, expect=0)

    assert command("verify", *flags, cwd=tmp_path, expect=0).json["gate"]["rows"] == 2
    assert command("diff", *flags, cwd=tmp_path).json["outputs"]["rows"] == 2

"""Small projects on disk, whose answers can be worked out by hand."""

import os
import textwrap

from export_pipeline.isolation import run_in_child

SCALE = """
import tensorflow as tf

def build(factor=2.0):
    weight = tf.Variable(float(factor))
    return tf.function(lambda x: weight * x, input_signature=[tf.TensorSpec([None], name="x")])
"""

READER = """
from pathlib import Path

import tensorflow as tf

import helper

HERE = Path(__file__).parent


def build(shift=0.0):
    weight = tf.Variable(float((HERE / "weight.txt").read_text()))
    lines = tf.lookup.TextFileInitializer(str(HERE / "words.txt"), tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticHashTable(lines, -1)

    @tf.function(input_signature=[tf.TensorSpec([None], name="x")])
    def serve(x):
        row = tf.cast(table.lookup(tf.constant("b")), tf.float32)
        return weight * x + helper.OFFSET + row + shift

    return serve
"""

READER_FILES = {
    "reader.py": READER,
    "helper.py": "OFFSET = 10.0\n",
    "weight.txt": "2",
    "words.txt": "a\nb\nc\n",
    "rows.jsonl": '{"x": 1.0}\n{"x": 2.0}\n',
}
"""At x = 1 this answers 2 * 1 + 10 + 1, as "b" is in row 1."""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def rewrite_in_disguise(file, old, new):
    """Changes a file's content, and leaves its size and its times as they were."""
    before, content = file.stat(), file.read_bytes()
    assert len(old) == len(new)
    assert old in content
    file.write_bytes(content.replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def answer(model):
    """What a published model says to x = 1, in TensorFlow's own loader."""
    return run_in_child(f"{__name__}:_answer", str(model))


def _answer(model):
    import tensorflow as tf

    loaded = tf.saved_model.load(model)
    return float(loaded.signatures["serving_default"](x=tf.constant([1.0]))["output_0"][0])


def save_scale(folder, factor):
    run_in_child(f"{__name__}:_save_scale", str(folder), factor)
    return folder


def _save_scale(folder, factor):
    import tensorflow as tf

    module = tf.Module()
    module.weight = tf.Variable(factor)
    spec = tf.TensorSpec([None], name="x")
    module.serve = tf.function(lambda x: module.weight * x, input_signature=[spec])
    tf.saved_model.save(module, folder, module.serve)


def holders(folder, text):
    return [f.name for f in folder.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


def numbers(model_dir):
    return sorted(int(path.name) for path in model_dir.glob("[0-9]*"))

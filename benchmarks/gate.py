"""The memory of a gated export at ten times the rows, with wide inputs and wide answers."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.measuring import judge, run_command

INPUTS, CLASSES = 2000, 10_000
_MODEL = f"""
import tensorflow as tf

def build():
    first = tf.Variable(tf.random.stateless_normal([{INPUTS}, 8], [0, 0]) / 40)
    last = tf.Variable(tf.random.stateless_normal([8, {CLASSES}], [0, 1]) / 3)
    spec = tf.TensorSpec([None, {INPUTS}], name="x")
    return tf.function(lambda x: tf.nn.softmax(x @ first @ last), input_signature=[spec])
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    options = parser.parse_args(argv)
    peaks = []
    for rows in (options.rows, 10 * options.rows):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.py").write_text(_MODEL)
            x = np.random.default_rng(0).standard_normal((rows, INPUTS), np.float32)
            np.savez(Path(folder, "rows.npz"), x=x)
            flags = ["--precision=float16", "--samples=rows.npz"]
            seconds, peak = run_command(["export", "model.py:build", "out", *flags], folder)
        data = f"{x.nbytes / 1e6:.0f} MB in, {4 * rows * CLASSES / 1e6:.0f} MB out"
        print(f"{rows} rows ({data}): {seconds:.0f} s, {peak / 1e6:.0f} MB")
        peaks.append(peak)
    judge("memory at ten times the rows", peaks[1] / peaks[0], at_most=1.2)
    return 0


if __name__ == "__main__":
    sys.exit(main())

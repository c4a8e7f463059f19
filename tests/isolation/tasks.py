"""What the tests ask children to do."""

import os
import subprocess
import sys
import time
from pathlib import Path

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.progress import Progress


def add_with_tensorflow(a, b):
    import tensorflow as tf

    return int(tf.constant(a) + b)


def refuse():
    raise Refused("no, because", {"rows": 3})


def talk():
    print("from the user \x1b[2J")
    os.write(1, b"bar 1%\rbar 100%\n")
    os.write(2, b"from TensorFlow\n")


def abort_with_last_words():
    os.write(2, b"I0000 00:00:1.0 123 port.cc:1] start-up noise\nCheck failed: x > 0\n")
    os.abort()


def count_to(total):
    progress = Progress("counting", total)
    for _ in range(total):
        progress.advance()


def hang_with_grandchild(file):
    grandchild = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(f"{file}.new").write_text(f"{os.getpid()} {grandchild.pid}")
    Path(f"{file}.new").rename(file)
    time.sleep(600)


def surroundings():
    return os.environ.get("SET_LATE"), str(Path.cwd())


def lineage(module):
    """A fork has its parent's command line. An exec gives it another."""
    import psutil

    me = psutil.Process()
    return "fork" if me.cmdline() == me.parent().cmdline() else "exec", module in sys.modules


def draw():
    import numpy as np

    return np.random.random()


def keras_homes(legacy):
    if legacy:
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf
    from tensorflow.keras import layers

    return {module.Dense.__module__.partition(".")[0] for module in (layers, tf.keras.layers)}

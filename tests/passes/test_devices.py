import subprocess
import sys

import pytest
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.passes.devices import parse_device, place
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.tracing.cases import X, serving


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    @serving(X)
    def serve(x):
        with tf.device("/job:worker/task:3"):
            return {"y": tf.cond(x[0] > 0, lambda: tf.sin(x), lambda: x), "text": tf.as_string(x)}

    tf.saved_model.save(tf.Module(), folder := tmp_path_factory.mktemp("pinned"), serve)
    return folder


@pytest.mark.parametrize(
    ("device", "sin", "as_string", "restore"),
    [
        (None, "", "", ""),
        ("keep", "/job:worker/task:3", "/job:worker/task:3", "/device:CPU:0"),
        ("cpu:1", "/device:CPU:1", "/device:CPU:1", ""),
    ],
)
def test_placements_are_cleared_kept_or_moved(pinned, device, sin, as_string, restore):
    model = SavedModel(pinned)

    place(model, device)

    devices = {node.op: node.device for _, node in model.program.nodes()}
    assert (devices["Sin"], devices["AsString"], devices["RestoreV2"]) == (sin, as_string, restore)


def test_an_op_is_not_moved_to_a_device_that_cannot_run_it(pinned):
    model = SavedModel(pinned)

    place(model, "/GPU:0")

    assert {node.device for _, node in model.program.nodes() if node.op == "AsString"} == {""}


@pytest.mark.parametrize("device", ["", "gpu0", "/GPU:x", "/GPU:-1", "/job:w", "/CPU:0/CPU:1", 3])
def test_a_malformed_device_is_refused(device):
    with pytest.raises(ExportError, match="is not a device"):
        parse_device(device)


SWITCH = """
import keras, numpy as np, pytest, tensorflow as tf
from export_pipeline.transforms import switch_device

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(2)
    def call(self, x):
        return self.dense(x)

class Plain(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(tf.random.normal([3]))
        self.seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    def __call__(self, x):
        return x * self.weight + self.seen.lookup("k")

x = np.ones((1, 3), np.float32)
for build in (Net, Plain, lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])):
    model = build()
    if build is Plain:
        model.seen.insert("k", 5.0)
    before = model(x)
    moved = switch_device(model, build, "/CPU:1")
    np.testing.assert_array_equal(moved(x), before)
    assert {v.handle.device[-5:] for v in moved.variables} == {"CPU:1"}
    assert {v.handle.device[-5:] for v in model.variables} == {"CPU:0"}
for device, message in [("/CPU:2", "no device /CPU:2 here"), ("cpu one", "is not a device")]:
    with pytest.raises(ValueError, match=message):
        switch_device(model, build, device)
"""


def test_switch_device_rebuilds_with_the_same_weights():
    # Logical devices can be set up only before TensorFlow has started.
    done = subprocess.run([sys.executable, "-c", SWITCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

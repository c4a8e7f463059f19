import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.transforms.gate.check import Trial, check
from export_pipeline.transforms.passes.convolutions import unportable_nodes
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.runtime.loaders import CppModel, PythonModel
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.gate.models import save, save_session, traced


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


IMAGES, CLIPS, BIAS = normal(2, 4, 6, 8), normal(2, 4, 3, 5, 4), normal(4)
nn, FIRST = tf.nn, {"data_format": "NCHW"}


def layers(images, clips):
    padding = [[0, 0], [0, 0], [1, 0], [2, 1]]
    last = tf.transpose(images, [0, 2, 3, 1])
    shape = tf.shape(images) * [1, 1, 2, 1]
    norm = BIAS, BIAS, BIAS, BIAS**2
    return {
        "strided": nn.conv2d(images, normal(3, 2, 4, 5), [1, 1, 2, 1], padding, **FIRST),
        "dilated": nn.conv2d(images, normal(2, 2, 4, 5), 1, "SAME", dilations=[1, 2], **FIRST),
        "grouped": nn.bias_add(nn.conv2d(last, normal(3, 3, 2, 4), 1, "SAME"), BIAS),
        "both": nn.bias_add(
            nn.conv2d(images, normal(3, 3, 2, 4), 2, "SAME", **FIRST), BIAS, "NCHW"
        ),
        "a_group_each": nn.conv2d(last, normal(3, 3, 1, 8), 2, "VALID"),
        "one_axis": nn.conv1d(images[:, :, 0], normal(3, 1, 4), 2, "SAME", "NCW"),
        "depthwise": nn.depthwise_conv2d(images, normal(3, 3, 4, 2), [1] * 4, "SAME", **FIRST),
        "transposed": nn.conv2d_transpose(images, normal(3, 3, 4, 4), shape, [2, 1], **FIRST),
        "max": nn.max_pool2d(images, [2, 3], [1, 2], "VALID", **FIRST),
        "max_v2": tf.raw_ops.MaxPoolV2(
            input=images, ksize=[1, 1, 2, 3], strides=[1, 1, 2, 1], padding="SAME", **FIRST
        ),
        "mean": nn.avg_pool2d(images, [3, 2], [2, 1], "SAME", **FIRST),
        "shuffled": nn.depth_to_space(images, 2, **FIRST),
        "norm": tf.compat.v1.nn.fused_batch_norm(images, *norm, is_training=False, **FIRST)[0],
        "volume": nn.conv3d(clips, normal(2, 2, 2, 2, 6), [1, 1, 1, 2, 1], "SAME", "NCDHW"),
        "volume_max": nn.max_pool3d(clips, [1, 2, 3], 1, "VALID", "NCDHW"),
    }


def test_a_cpu_without_xla_answers_as_xla_does(tmp_path):
    inputs = {"images": IMAGES, "clips": CLIPS}
    specs = [tf.TensorSpec([None, *value.shape[1:]], name=name) for name, value in inputs.items()]
    wanted = tf.function(layers, jit_compile=True, autograph=False)(IMAGES, CLIPS)

    port_model(save(tmp_path / "a", traced(layers, *specs)), tmp_path / "b")

    assert not list(unportable_nodes(SavedModel(tmp_path / "b")))
    for model in (CppModel(tmp_path / "b", xla=False), PythonModel(tmp_path / "b")):
        with model:
            got = model.run("serving_default", inputs)
        for name, value in wanted.items():
            np.testing.assert_allclose(got[name], value, atol=1e-4, err_msg=name, strict=True)


@pytest.mark.parametrize("gain", [1, 2])
def test_the_gate_holds_the_rewrite_to_the_sources_own_op(tmp_path, gain):
    def pooling(gain):
        x = tf.compat.v1.placeholder(tf.float32, [2, 4, 6, 8])
        return {
            "serving_default": ({"x": x}, {"y": nn.avg_pool2d(x * gain, 2, 2, "SAME", **FIRST)})
        }

    source = save_session(tmp_path / "source", lambda: pooling(1))
    port_model(save_session(tmp_path / "other", lambda: pooling(gain)), tmp_path / "result")

    report = check(Trial(source, tmp_path / "result"))

    assert bool(report.failures) == (gain != 1)
    assert not report.skipped

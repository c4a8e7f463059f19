"""The one object through which Python's loader widens a port's weights."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from export_pipeline.transforms.checkpoint.decoder import decoders_key, own_key
from export_pipeline.transforms.checkpoint.names import ATTRIBUTES, variable_key
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.precision.apply import apply_plan
from export_pipeline.transforms.precision.port import Port, port_model
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.weights.inventory import inventory
from tests.precision.models import assert_answers, by_path, normal, save

X = normal(2, 70)
STORAGES = ("float16", "bfloat16", "int8", "int10", "int12")


def ported(folder, count, storages):
    """Kernels that all differ in shape, under names that a key has to escape."""
    kernels = {f"a.{n}/é|:%": normal(70, 8 + n) for n in range(count)}
    variables = {name: tf.Variable(kernel, name="kernel") for name, kernel in kernels.items()}

    def serve(module, x):
        return tf.concat([x @ module.kernels[name] for name in kernels], 1)

    planner, _ = Port(save(folder / "source", serve, X, kernels=variables), "auto").prepare()
    choices = {key: (storages[n % len(storages)], "") for n, key in enumerate(planner.candidates)}
    plan = planner.plan("auto", choices)
    assert {tensor.storage for tensor in plan.tensors} == set(storages)
    apply_plan(planner.draft, plan, folder / "port")
    return folder / "port", kernels


@pytest.mark.parametrize(
    ("count", "storages"), [(12, STORAGES), (27, ["int10"])], ids=["one by one", "in groups"]
)
def test_each_variable_gets_its_own_weight(tmp_path, count, storages):
    port, kernels = ported(tmp_path, count, storages)
    loaded, checkpoint = tf.saved_model.load(port), Checkpoint(port / "variables/variables")
    for name in kernels:
        stored = checkpoint.read(variable_key("kernels", name))
        np.testing.assert_array_equal(loaded.kernels[name].numpy(), stored)
    wanted = X @ np.concatenate(list(kernels.values()), 1)
    assert_answers(port, X, wanted, 0.02)
    assert inventory(checkpoint) == inventory(Checkpoint(tmp_path / "source/variables/variables"))

    tf.saved_model.save(loaded, tmp_path / "again", loaded.signatures)
    assert_answers(tmp_path / "again", X, wanted, 0.02)


def test_a_large_weight_with_its_scales_apart_loads_beside_a_small_one(tmp_path):
    small, large = normal(70, 8), normal(70, 4000)

    def serve(module, x):
        return tf.concat([x @ module.small, x @ module.large], 1)

    source = save(tmp_path / "source", serve, X, small=small, large=large)
    plan = port_model(source, tmp_path / "port", "int8")
    assert [len(by_path(plan)[name].stored()) for name in ("small", "large")] == [1, 2]
    assert_answers(tmp_path / "port", X, X @ np.concatenate([small, large], 1), 0.02)


def test_more_weights_add_no_functions(tmp_path):
    few, many = (ported(tmp_path / str(count), count, ["int8"])[0] for count in (1, 6))
    assert len(SavedModel(few).program.functions) == len(SavedModel(many).program.functions)


@given(st.lists(st.text("a./|:%2Eé"), min_size=1, max_size=3))
def test_a_key_is_found_again(names):
    key = variable_key(*names)
    assert not set("./") & set(decoders_key(key).partition(ATTRIBUTES)[2])
    assert own_key(decoders_key(key)) == own_key(key) == key

import collections
import re
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline.transforms import compare_modules, weight_statistics
from export_pipeline.transforms.errors import ExportError

BOTH_KERAS = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
Gates = collections.namedtuple("Gates", "open shut")


def differ(a, b):
    return not np.array_equal(a.numpy(), b.numpy())


def always(a, b):
    return True


class Net(tf.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def variable(value=0.0):
    return tf.Variable(value)


def test_paths_go_through_attributes_lists_tuples_and_dicts():
    def build(value):
        return Net(
            layers=[Net(kernel=variable(value), bias=variable())],
            pair=(variable(), variable(value)),
            gates=Gates(variable(value), variable()),
            heads={"x": variable(value)},
            plain=types.SimpleNamespace(w=variable(value)),
            _hidden=variable(value),
        )

    assert compare_modules(build(0.0), build(1.0), differ) == [
        "Net.layers[0].kernel",
        "Net.pair[1]",
        "Net.gates.open",
        "Net.heads['x']",
        "Net.plain.w",
        "Net._hidden",
    ]


def test_dict_entries_match_by_key():
    source = Net(heads={"a": variable(1.0), "b": variable(2.0)})
    target = Net(heads={"b": variable(2.0), "a": variable(1.0)})
    assert compare_modules(source, target, differ) == []


def test_cycles_end_and_a_shared_variable_is_named_once():
    def build():
        shared = Net(w=variable())
        net = Net(first=Net(peer=shared), second=shared)
        shared.parent = net
        return net

    assert compare_modules(build(), build(), always) == ["Net.second.w"]


def test_a_variable_shared_on_one_side_meets_both_counterparts():
    tied = variable()
    untied = Net(a=variable(), b=variable(1.0))
    assert compare_modules(Net(a=tied, b=tied), untied, differ) == ["Net.b"]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (lambda v: [v], lambda v: [v, v], "Net.part: lengths differ: 1 in the source, 2 in"),
        (
            lambda v: [v],
            lambda v: [1.0],
            "Net.part[0]: types differ: Variable in the source, float",
        ),
        (lambda v: [v], lambda v: (v,), "Net.part: types differ: list in the source, tuple"),
        (lambda v: {"a": v}, lambda v: {"b": v}, "Net.part['a']: only the source has it"),
        (lambda v: Net(), lambda v: Net(w=v), "Net.part.w: only the target has it"),
        (lambda v: Net(), lambda v: tf.Module(), "Net.part: types differ: Net in the source"),
    ],
)
def test_a_difference_in_structure_names_its_path(source, target, message):
    with pytest.raises(ExportError, match=re.escape(message)):
        compare_modules(Net(part=source(variable())), Net(part=target(variable())), always)


def test_other_state_may_differ_unless_its_type_is_asked_for():
    source = Net(w=variable(), losses=[], rate=0.1, decay=0.1, mask=np.ones(2))
    target = Net(w=variable(), losses=[1, 2], rate=0.2, decay=0.2, mask=np.zeros(2))
    assert compare_modules(source, target, always) == ["Net.w"]
    unequal = compare_modules(source, target, lambda a, b: np.any(a != b), (float, np.ndarray))
    assert unequal == ["Net.rate", "Net.decay", "Net.mask"]


@BOTH_KERAS
def test_a_trained_keras_model_against_a_fresh_one(library):
    def build():
        layers = library.layers
        x = library.Input((3,))
        inner = library.Sequential([layers.Dense(4), layers.Dropout(0.5)])
        return library.Model(x, layers.BatchNormalization()(inner(x)))

    source, target = build(), build()
    source.compile("adam", "mse", metrics=["mae"])
    source.fit(np.ones((2, 3)), np.ones((2, 4)), verbose=0)
    target.set_weights(source.get_weights())
    assert len(compare_modules(source, target, always)) == 6
    target.layers[1].layers[0].kernel.assign_add(tf.ones((3, 4)))
    root = type(source).__name__
    assert compare_modules(source, target, differ) == [f"{root}.layers[1].layers[0].kernel"]


@BOTH_KERAS
def test_a_subclassed_keras_model_keeps_its_own_names(library):
    class Tower(library.Model):
        def __init__(self):
            super().__init__()
            self.heads = {"x": library.layers.Dense(2, use_bias=False)}
            self._blocks = [library.layers.LayerNormalization(center=False)]
            self.add_weight(name="loose", shape=(), initializer="ones")

        def call(self, x):
            return self._blocks[0](self.heads["x"](x))

    source, target = Tower(), Tower()
    source(tf.ones((1, 3))), target(tf.ones((1, 3)))
    head, norm, loose = compare_modules(source, target, always)
    assert head == "Tower.heads['x'].kernel"
    assert norm in ("Tower._blocks[0].gamma", "Tower.layers[1].gamma")
    assert loose.startswith("Tower.weights[")


def test_statistics_take_live_variables():
    assert weight_statistics(tf.Variable([1, 3], dtype=tf.bfloat16))["variance"] == 1
    assert weight_statistics(keras.Variable([0.0, 4.0]))["zeros"] == 0.5

"""Private TensorFlow names that we rely on. These fail when upstream moves one."""

import ast
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline.transforms.compat import keras_types, owners, resources, tf_private

ROOT = Path(__file__).parents[2]


def test_private_imports_have_one_home():
    sources = [*(ROOT / "export_pipeline").rglob("*.py"), *(ROOT / "transforms").rglob("*.py")]
    private = re.compile(r"^\s*(from|import) tensorflow\.python", re.MULTILINE)
    assert {path.name for path in sources if private.search(path.read_text())} == {"tf_private.py"}


def attributes(file):
    """Those that it reads from objects other than `self`."""
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Attribute(value=owner, attr=name) if ast.unparse(owner) != "self":
                yield name
            case ast.Call(func=ast.Name("getattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
                yield name


@pytest.mark.parametrize(
    "folder", ["checkpoint", "graph", "passes", "precision", "runtime", "savedmodel", "tracing"]
)
def test_private_attributes_are_read_in_compat_alone(folder):
    files = list((ROOT / "transforms" / folder).glob("*.py"))
    names = {name for file in files for name in attributes(file)}
    assert files
    assert not {name for name in names if re.match("_(?!_|fields$)|__internal__", name)}


def test_the_registries_know_matmul():
    assert [arg.name for arg in tf_private.op_def_registry.get("MatMul").input_arg] == ["a", "b"]
    assert tf_private.op_def_registry.get("NoSuchOp") is None
    kernels = tf_private.kernels_for("MatMul")
    assert "CPU" in {kernel.device_type for kernel in kernels}


def test_structures_are_encoded():
    encoded = tf_private.encode_structure({"x": tf.TensorSpec([2])})
    assert encoded.dict_value.fields["x"].tensor_spec_value.shape.dim[0].size == 2


def test_a_fingerprint_is_written(tmp_path):
    tf.saved_model.save(tf.Module(), tmp_path)
    before = tf.saved_model.experimental.read_fingerprint(str(tmp_path))
    (tmp_path / "fingerprint.pb").unlink()
    tf_private.fingerprinting_utils.write_fingerprint(str(tmp_path))
    after = tf.saved_model.experimental.read_fingerprint(str(tmp_path))
    assert after.singleprint() == before.singleprint()


def test_a_function_runs_on_other_captures():
    weight = tf.Variable(2.0)
    concrete = tf.function(lambda x: x * weight).get_concrete_function(tf.TensorSpec([]))
    other = tf.Variable(5.0)
    assert tf_private.call_flat(concrete, [tf.constant(3.0)], [other.handle]) == [15]
    assert tf_private.argument_keywords(concrete) == ["x"]


def test_a_function_remembers_the_variables_that_it_made():
    made = []

    @tf.function(autograph=False)
    def read():
        made.extend([] if made else [tf.Variable(1.0)])
        return made[0] + 1

    read.get_concrete_function()
    assert [id(variable) for variable in tf_private.created_variables(read)] == [id(made[0])]


def test_leaves_come_with_their_paths():
    assert tf_private.leaves_with_paths({"b": [7], "a": 8}) == [(("a",), 8), (("b", 0), 7)]


def table():
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)


@pytest.mark.parametrize("make", [lambda: tf.Variable(1), table, lambda: tf.data.Dataset.range(2)])
def test_a_captured_tensor_leads_to_its_owner(make):
    owner = make()
    assert owners.owner_of(owners.held_tensor(owner)) is owner


def test_a_dataset_is_made_anew():
    made = tf_private.dataset_function(tf.data.Dataset.range(3))()
    dataset = tf.data.experimental.from_variant(made, tf.TensorSpec([], tf.int64))
    assert list(dataset.as_numpy_iterator()) == [0, 1, 2]


def test_a_table_tells_how_it_is_filled():
    plain, inside, fills = table(), [], []
    tf.function(lambda: inside.append(table()), autograph=False).get_concrete_function()
    assert [*map(resources.was_filled_while_tracing, [plain, *inside])] == [False, True]
    assert isinstance(resources.initializer_of(plain), tf.lookup.KeyValueTensorInitializer)

    refilled = resources.Refilled(plain, lambda: fills.append("filled"))
    resources.initialize(refilled)
    assert refilled.resource_handle is plain.resource_handle
    assert fills == ["filled"]


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_keras_model_tells_its_inputs_and_layers(library):
    given, dense = library.Input([2], name="x"), library.layers.Dense(1)
    model = library.Model({"x": given}, dense(given))
    assert keras_types.layer_of(keras_types.input_structure(model)["x"]).name == "x"
    assert dense in keras_types.all_layers(model)


def test_a_keras_3_layer_tells_its_shapes_and_variables():
    dense = keras.layers.Dense(1)
    dense(tf.zeros([3, 2]))
    assert keras_types.build_shapes(dense) == {"input_shape": (3, 2)}
    assert isinstance(keras_types.backend_variable(dense.kernel), tf.Variable)

"""Saving small models, and asking them through both loaders."""

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.decoder import own_key
from export_pipeline.transforms.checkpoint.names import object_path
from export_pipeline.transforms.runtime.loaders import CppModel, PythonModel
from export_pipeline.transforms.savedmodel.model import SavedModel

tf1 = tf.compat.v1
TOLERANCE = {
    None: 1e-5,
    "float32": 1e-5,
    "float16": 2e-3,
    "bfloat16": 2e-2,
    "int8": 3e-2,
    "mixed_float16": 5e-3,
    "mixed_bfloat16": 4e-2,
}


def normal(*shape, seed=0):
    random = np.random.default_rng([seed, *shape])
    return (random.standard_normal(shape) / np.sqrt(shape[0] if shape else 1)).astype(np.float32)


def save(folder, function, example, options=None, **state):
    """Saves `function(module, x)`; arrays in `state` become the module's variables."""
    module = tf.Module()
    for name, value in state.items():
        setattr(module, name, tf.Variable(value) if isinstance(value, np.ndarray) else value)
    spec = tf.TensorSpec([None, *example.shape[1:]], example.dtype, name="x")
    module.serve = tf.function(lambda x: {"y": function(module, x)}, input_signature=[spec])
    tf.saved_model.save(module, str(folder), signatures=module.serve, options=options)
    return folder


def save_tf1(folder, build, example):
    """Saves a session graph in which `build(x)` gives the output, once the ops in `fill` ran."""
    with tf.Graph().as_default(), tf1.Session() as session:
        x = tf1.placeholder(example.dtype, [None, *example.shape[1:]])
        y = build(x)
        session.run(tf1.global_variables_initializer())
        session.run(tf1.get_collection("fill"))
        tf1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y})
    return folder


def answers(folder, *inputs):
    """For each loader, its answers to these calls in turn."""
    for loader in (CppModel, PythonModel):
        model = loader(folder)
        yield [model.run("serving_default", {"x": x})["y"] for x in inputs]
        model.close()


def assert_answers(folder, x, wanted, tolerance):
    for (got,) in answers(folder, x):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def by_path(plan):
    return {object_path(tensor.key): tensor for tensor in plan.tensors}


def stored_dtypes(folder):
    """As TensorFlow's own reader sees them."""
    reader = tf.train.load_checkpoint(str(folder / "variables/variables"))
    dtypes = reader.get_variable_to_dtype_map()
    return {
        object_path(own_key(key)): d.name for key, d in dtypes.items() if not key.startswith("_EX")
    }


def served_types(folder):
    """For each op that a request runs, the type of its first output in each of its nodes."""
    model, found = SavedModel(folder), {}
    for body, node in model.program.nodes(model.reach()):
        found.setdefault(node.op, []).extend(s.dtype.name for s in [*body.output_slots(node)][:1])
    return found

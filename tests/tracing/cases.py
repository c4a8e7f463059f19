"""Builders that hide their state, each with the answers that its export must give."""

import collections
import functools
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

CALLS = {}
"""By builder: (signature, inputs, outputs), to be made in order on one loaded model."""
REFUSED = {}
"""By builder: a pattern in the error."""

DEFAULT = "serving_default"
X = tf.TensorSpec([None], tf.float32, name="x")
N = tf.TensorSpec([None], tf.int64, name="n")
S = tf.TensorSpec([None], tf.string, name="s")
v1 = tf.compat.v1


def answers(*calls):
    def note(builder):
        CALLS[builder.__name__] = [call if len(call) == 3 else (DEFAULT, *call) for call in calls]
        return builder

    return note


def refused(pattern):
    def note(builder):
        REFUSED[builder.__name__] = pattern
        return builder

    return note


def write(name, *lines):
    path = Path(tempfile.mkdtemp(), name)
    path.write_text("\n".join(lines), encoding="utf-8")
    return str(path)


def by_line(path):
    return tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1)


def pairs(keys, values, default=-1):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def reloaded(module, **options):
    tf.saved_model.save(module, folder := tempfile.mkdtemp(), **options)
    return tf.saved_model.load(folder)


def serving(*specs, **options):
    return tf.function(input_signature=specs, **options)


class Scale(tf.Module):
    def __init__(self, factor):
        self.factor = tf.Variable(factor, name="factor")

    @serving(X)
    def up(self, x):
        return x * self.factor

    @serving(X)
    def down(self, x):
        return x / self.factor


# Variables


@answers(("up", {"x": [3.0]}, {"output_0": [6.0]}), ("down", {"x": [3.0]}, {"output_0": [0.75]}))
def methods_of_dropped_modules():
    return {"up": Scale(2.0).up, "down": Scale(4.0).down}


@answers(({"x": [1.0]}, {"output_0": [1111.0]}))
def variables_in_odd_places():
    class Slotted:
        __slots__ = ("weight",)
        shared = tf.Variable(1.0)

    slotted, queue = Slotted(), collections.deque([tf.Variable(100.0)])
    slotted.weight = tf.Variable(10.0)
    hidden = functools.lru_cache(lambda: tf.Variable(1000.0))
    hidden()
    return serving(X)(lambda x: x * (Slotted.shared + slotted.weight + queue[0] + hidden()))


@answers(({"x": [1.0, 1.0]}, {"output_0": [2.0, 2.0]}), ({"x": [1.0]}, {"output_0": [3.0]}))
def counter_made_on_first_call():
    state = []

    @serving(X)
    def serve(x):
        if not state:
            state.append(tf.Variable(0.0))
        return x * state[0].assign_add(tf.reduce_sum(x))

    return serve


@answers(({"x": [1.0]}, {"output_0": [9.0]}))
def state_in_default_arguments():
    gain, table = tf.Variable(2.0), pairs(["k"], [7.0], 0.0)

    @serving(X)
    def serve(x, gain=gain, table=table, training=False):
        return x * gain + table.lookup(tf.constant("k"))

    return serve


@answers(({"x": [2.0]}, {"output_0": [10.0]}))
def mirrored_variable():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        gain = tf.Variable(5.0)
    return serving(X)(lambda x: x * gain)


@answers(({"n": [2, 0]}, {"output_0": [30.0, 10.0]}))
def sharded_variable():
    from tensorflow.python.distribute.sharded_variable import ShardedVariable

    rows = ShardedVariable([tf.Variable([10.0, 20.0]), tf.Variable([30.0])])
    return serving(N)(lambda n: tf.nn.embedding_lookup(rows, n))


@answers(({"n": [7, 299_999]}, {"captured": [7.0, 299_999.0], "inline": [14.0, 599_998.0]}))
def large_constants():
    numbers = np.arange(300_000, dtype=np.float32)
    captured, doubled = tf.constant(numbers), numbers * 2

    @serving(N)
    def serve(n):
        inline = tf.zeros_like(n, tf.float32)
        for _ in tf.range(1):
            inline += tf.gather(doubled, n)
        return {"captured": tf.gather(captured, n), "inline": inline}

    return serve


# Tables


@answers(({"s": [b"b", b"z"]}, {"lines": [1, -1], "generated": [2.5, 0.0]}))
def tables_from_datasets():
    lines = tf.data.TextLineDataset(write("l.txt", "a", "b")).enumerate().map(lambda n, s: (s, n))
    specs = tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.float32)
    generated = tf.data.Dataset.from_generator(lambda: [("b", 2.5)], output_signature=specs)
    first = tf.lookup.StaticHashTable(tf.data.experimental.DatasetInitializer(lines), -1)
    second = tf.lookup.StaticHashTable(tf.data.experimental.DatasetInitializer(generated), 0.0)
    return serving(S)(lambda s: {"lines": first.lookup(s), "generated": second.lookup(s)})


@answers(*[({"s": [b"y", b"q"]}, {"file": [1, -1], "read": [1, -1], "data": [5, -1]})] * 2)
def tables_made_in_a_branch_of_a_traced_function():
    path = write("xy.txt", "x", "y")

    @tf.function
    def look_up(s):
        keys = tf.strings.split(tf.io.read_file(path))
        rows = tf.data.Dataset.from_tensor_slices((["y"], tf.constant([5], tf.int64)))
        return {
            "file": tf.lookup.StaticHashTable(by_line(path), -1).lookup(s),
            "read": pairs(keys, tf.range(tf.size(keys))).lookup(s),
            "data": tf.data.experimental.table_from_dataset(rows, default_value=-1).lookup(s),
        }

    serve = serving(S)(lambda s: tf.cond(tf.size(s) > 0, lambda: look_up(s), lambda: look_up(s)))
    serve.get_concrete_function()
    return serve


@answers(({"s": [b"u", b"v"]}, {"output_0": [0, 1]}))
def table_filled_from_the_request():
    return serving(S)(lambda s: pairs(s, tf.range(tf.size(s))).lookup(s))


@answers(({"s": [b"k", b"j"]}, {"output_0": [1, 0]}))
def table_whose_file_is_gone():
    table = tf.lookup.StaticHashTable(by_line(path := write("gone.txt", "j", "k")), -1)
    Path(path).unlink()
    return serving(S)(table.lookup)


@answers(({"s": [b"b"]}, {"output_0": [1]}))
def initializer_that_reads_a_literal_path():
    path = write("custom.txt", "a", "b")

    class FromFile:
        key_dtype, value_dtype, _shared_name = tf.string, tf.int32, ""

        def initialize(self, table):
            keys = tf.strings.split(tf.io.read_file(path))
            handle = table.resource_handle
            tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=[0, 1])

    table = tf.lookup.StaticHashTable(FromFile(), -1, experimental_is_anonymous=True)
    return serving(S)(lambda s: table.lookup(s))


@answers(
    ("put", {"s": [b"new"]}, {"size": 3}),
    ("get", {"s": [b"new", b"old", b"none"]}, {"rows": [[1.0, 1.0], [2.0, 3.0], [0.0, 0.0]]}),
)
def mutable_table_shared_by_signatures():
    rows = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 0.0])
    rows.insert(["old", "older"], [[2.0, 3.0], [4.0, 5.0]])

    @serving(S)
    def put(s):
        rows.insert(s, tf.ones([tf.size(s), 2]))
        return {"size": rows.size()}

    return {"put": put, "get": serving(S)(lambda s: {"rows": rows.lookup(s)})}


# Files


@answers(({"n": [1, 0]}, {"picked": [b"B", b"A"], "joined": b"A", "looped": b"BB", "glob": b"A"}))
def paths_picked_joined_and_passed_down():
    first, second = write("é a.txt", "A"), write("é a.txt", "B")
    folder = str(Path(first).parent)
    read = tf.function(tf.io.read_file, input_signature=[tf.TensorSpec([], tf.string)])

    @serving(N)
    def serve(n):
        looped = ""
        for _ in n:
            if tf.size(n) > 0:
                looped += tf.io.read_file(second)
        return {
            "picked": tf.map_fn(read, tf.gather([first, second], n)),
            "joined": read(tf.strings.join([folder, "é a.txt"], "/")),
            "looped": looped,
            "glob": tf.io.read_file(tf.io.matching_files(f"{folder}/*.txt")[0]),
        }

    return serve


@answers(({"n": [1]}, {"lines": [4], "mapped": [b"pp"], "captured": [b"p"]}))
def files_in_datasets_and_tensors():
    lines, single = write("three.txt", "1", "2", "3"), write("p.txt", "p")
    captured = tf.constant([lines, single])

    @serving(N)
    def serve(n):
        mapped = tf.data.Dataset.range(2).map(lambda _: tf.io.read_file(single))
        return {
            "lines": tf.data.TextLineDataset(lines).reduce(n, lambda count, _: count + 1),
            "mapped": mapped.reduce("", lambda text, part: text + part)[None],
            "captured": tf.io.read_file(captured[n[0]])[None],
        }

    return serve


@answers(({"n": [1]}, {"output_0": [4]}))
def captured_dataset():
    dataset = tf.data.TextLineDataset(write("rows.txt", "a", "b", "c"))
    return serving(N)(lambda n: dataset.reduce(n, lambda count, _: count + 1))


# Loaded models


@answers(({"s": [b"b", b"?"]}, {"text": [b"6!", b"0!"]}))
def signature_of_a_dropped_model_within_a_model():
    inner, mark = tf.Module(), write("mark.txt", "!")
    inner.table = tf.lookup.StaticHashTable(by_line(write("v.txt", "a", "b")), 2)
    inner.values = tf.Variable([5, 6, 0])
    inner.find = serving(S)(lambda s: tf.gather(inner.values, inner.table.lookup(s)))
    outer = tf.Module()
    outer.inner = reloaded(inner)
    serve = serving(S)(
        lambda s: {"text": tf.as_string(outer.inner.find(s)) + tf.io.read_file(mark)}
    )
    return reloaded(outer, signatures=serve).signatures[DEFAULT]


@answers(({"s": [b"b"]}, {"output_0": [7]}))
def loaded_table_from_a_dataset():
    inner = tf.Module()
    inner.rows = tf.data.Dataset.from_tensor_slices((["b"], [7]))
    inner.table = tf.lookup.StaticHashTable(tf.data.experimental.DatasetInitializer(inner.rows), 0)
    inner.find = serving(S)(lambda s: inner.table.lookup(s))
    return reloaded(inner)


def tf1_model(use_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        words = v1.placeholder(tf.string, [None])
        table = v1.lookup.StaticHashTable(by_line(write("tf1.txt", "a", "b")), 2)
        values = v1.Variable([1.0, 2.0, 0.0], use_resource=use_resource)
        found = tf.gather(values, table.lookup(words))
        session.run(values.initializer)
        signature = v1.saved_model.predict_signature_def({"words": words}, {"value": found})
        builder = v1.saved_model.Builder(folder := tempfile.mkdtemp())
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {DEFAULT: signature},
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()
    return tf.saved_model.load(folder)


@answers(({"s": [b"b", b"?"]}, {"output_0": [4.0, 0.0]}))
def loaded_tf1_models():
    old, older = (tf1_model(use_resource).signatures[DEFAULT] for use_resource in (True, False))
    return serving(S)(lambda s: old(words=s)["value"] + older(words=s)["value"])


@answers(({"words": [b"a"]}, {"value": [1.0]}))
def loaded_tf1_model_itself():
    return tf1_model(use_resource=True)


# Keras


@answers(({"left": [[1.0]], "Right side": [[2]]}, {"sum": [[5.0]], "same": [[1.0]]}))
def keras_with_named_inputs_and_outputs():
    import keras

    left, right = keras.Input((1,)), keras.Input((1,), dtype="int32", name="Right side")
    twice = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(2.0))
    total = left + twice(keras.ops.cast(right, "float32"))
    return keras.Model({"left": left, "right": right}, {"sum": total, "same": left * 1.0})


@answers(({"features": [[1.0, 2.0]] * 3}, {"output_0": [[3.0]] * 3, "output_1": [[1.0, 2.0]] * 3}))
def subclassed_keras():
    import keras

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, kernel_initializer="ones")
            self.dropout = keras.layers.Dropout(0.9)

        def call(self, features, training=False):
            return self.dense(self.dropout(features, training=training)), features

    net = Net()
    net(np.ones((5, 2), np.float32))
    return net


@answers(({"words": [[b"hi"], [b"?"]]}, {"output_0": [[[4.0]], [[3.0]]]}))
def subclassed_keras_2():
    import tf_keras

    class Net(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.lookup = tf_keras.layers.StringLookup(vocabulary=write("k2.txt", "hi"))
            rows = tf_keras.initializers.Constant([[3.0], [4.0]])
            self.embed = tf_keras.layers.Embedding(2, 1, embeddings_initializer=rows)

        def call(self, words):
            return self.embed(self.lookup(words))

    net = Net()
    net(tf.constant([["hi"]]))
    return net


@answers(({"a": [[1.0]], "b.values": [1.0, 2.0], "b.row_splits": [0, 2]}, {"output_0": [[4.0]]}))
def keras_2_with_a_ragged_input():
    import tf_keras

    a, b = tf_keras.Input((1,), name="a"), tf_keras.Input((None,), name="b", ragged=True)
    return tf_keras.Model([a, b], a + tf.reduce_sum(b, axis=1)[:, None])


# Names


@answers(
    (
        {"bag.indices": [[0, 1]], "bag.values": [2.0], "bag.dense_shape": [1, 3]}
        | {"docs.values": [7, 8], "docs.row_splits_0": [0, 2], "docs.row_splits_1": [0, 2, 2]},
        {"bag.indices": [[0, 1]], "bag.values": [4.0], "bag.dense_shape": [1, 3]}
        | {"flat.values": [7, 8], "flat.row_splits": [0, 2]},
    )
)
def sparse_and_ragged():
    @serving(tf.SparseTensorSpec([None, 3]), tf.RaggedTensorSpec([None, None, None], tf.int32))
    def serve(bag, docs):
        return {"bag": bag * 2.0, "flat": docs.merge_dims(1, 2), "nothing": None}

    return serve


@answers(
    (
        {"user id": [1.0], "X": [10.0], "x": [100.0], "pair_0": [2.0], "pair_1": [3.0]},
        {"output_0": [111.0], "output_1.product.0": [6.0]},
    )
)
def awkward_names():
    spec = tf.TensorSpec([None])

    @serving({"user id": spec, "X": spec}, spec, [spec, spec])
    def serve(features, x, pair):
        return features["user id"] + features["X"] + x, {"product": [pair[0] * pair[1]]}

    return serve


@answers(({}, {"output_0": 3.0}))
def no_inputs():
    value = tf.Variable(3.0)
    return tf.function(lambda: value)


# Refusals


@refused(r"'serving_default' calls tf.py_function.*cases.py:\d+")
def python_in_a_dataset():
    @serving(N)
    def serve(n):
        rows = tf.data.Dataset.range(2).map(lambda i: tf.py_function(abs, [i], tf.int64))
        return rows.reduce(n[0], lambda total, _: total + 1)

    return serve


@refused(r"Cholesky, which has no kernel.*cases.py:\d+")
def op_without_a_kernel():
    return serving(N)(lambda n: tf.raw_ops.Cholesky(input=tf.cast(n, tf.half)[None]))


@refused("only known while serving")
def path_from_the_request():
    folder = str(Path(write("a.txt")).parent)
    return serving(S)(lambda s: tf.io.read_file(folder + "/" + s[0]))


@refused("kept in a variable")
def path_in_a_variable():
    path = tf.Variable(write("a.txt"))
    return serving(S)(lambda s: tf.io.read_file(path) + s)


@refused(r"nowhere/labels.txt \(at .*cases.py:\d+\), which does not exist")
def missing_file():
    return serving(S)(lambda s: tf.io.read_file("nowhere/labels.txt") + s)


@refused("state that cannot be saved")
def captured_iterator():
    numbers = iter(tf.data.Dataset.range(9))
    return serving(N)(lambda n: n + next(numbers))


@refused("has no input signature")
def no_input_signature():
    return tf.function(lambda x: x)


@refused("several functions with an input signature: down, up")
def two_functions():
    return Scale(2.0)


@refused("returned None")
def returns_nothing():
    pass


@refused("two outputs named 'a.b'")
def clashing_outputs():
    return serving(X)(lambda x: {"a.b": x, "a": {"b": -x}})


@refused(r"(?s)could not be traced.*cases.py.*KeyError")
def fails_while_tracing():
    return serving(X)(lambda x: {}["missing"])


@refused("has never been called")
def unbuilt_keras():
    import keras

    return keras.Sequential([keras.layers.Dense(1)])

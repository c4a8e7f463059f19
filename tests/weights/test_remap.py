"""remap_vocabulary on files: each token's row is known, so each answer is too."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline import ExportError
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.weights.support import ask, run_steps, saved, stored, tf1_checkpoint

v1 = tf.compat.v1
OLD, NEW = ["ant", "bee", "cat"], ["cat", "dog", "ant", "eel", "bee"]
ROWS = np.float32([[1], [2], [6], [50]])
"""The three tokens, whose mean is 3, and one row for all others."""
ANSWERS = {"cat": 6, "dog": 3, "ant": 1, "eel": 3, "bee": 2, "unheard": 50}


@pytest.fixture
def step(tmp_path):
    (tmp_path / "old.txt").write_text("\n".join(OLD) + "\n")
    (tmp_path / "new.txt").write_bytes(("\r\n".join(NEW) + "\r\n\r\n").encode("utf-8-sig"))
    return {
        "variable": "embedding",
        "old": str(tmp_path / "old.txt"),
        "new": str(tmp_path / "new.txt"),
    }


def from_file(file):
    return tf.lookup.TextFileInitializer(file, tf.string, -2, tf.int64, -1, vocab_size=3)


TABLES = {
    "buckets": lambda file: tf.lookup.StaticVocabularyTable(from_file(file), 1),
    "default": lambda file: tf.lookup.StaticHashTable(from_file(file), 3),
    "inline": lambda _: tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(OLD, np.arange(3)), 3
    ),
}


def embedder(table, folder, then=lambda module, ids: tf.gather(module.embedding, ids), **variables):
    module = tf.Module()
    module.table = table
    for name, value in ({"embedding": ROWS} | variables).items():
        setattr(module, name, tf.Variable(value))
    module.serve = tf.function(
        lambda x: then(module, table.lookup(x)), input_signature=[tf.TensorSpec([None], tf.string)]
    )
    return saved(module, folder)


def answers(work):
    return dict(zip(ANSWERS, ask(work.reference, x=list(ANSWERS)).reshape(-1), strict=True))


@pytest.mark.parametrize("kind", TABLES)
def test_a_saved_model_takes_a_larger_vocabulary(tmp_path, step, kind):
    model = embedder(TABLES[kind](step["old"]), tmp_path / "model")
    work = run_steps(tmp_path, model, {"remap_vocabulary": step})
    assert answers(work) == ANSWERS
    assets = [file.read_text().split() for file in (work.reference / "assets").iterdir()]
    assert assets == [NEW] * (kind != "inline")
    assert work.notes["weights"][0]["tokens"] == {"kept": 3, "new": 2, "dropped": 0}


def test_a_smaller_vocabulary_and_a_size_that_the_graph_spells_out(tmp_path, step):
    (tmp_path / "new.txt").write_text("cat\ndog\n")
    one_hot = lambda module, ids: tf.one_hot(ids, 4) @ module.embedding  # noqa: E731
    model = embedder(TABLES["buckets"](step["old"]), tmp_path / "model", one_hot)
    work = run_steps(tmp_path, model, {"remap_vocabulary": step | {"initial": -1}})
    assert ask(work.reference, x=["cat", "dog", "ant"]).tolist() == [[6], [-1], [50]]


def test_an_output_layer_moves_along_its_own_axis(tmp_path, step):
    def scores(module, ids):
        return tf.nn.log_softmax(tf.gather(module.embedding, ids) @ module.output)

    model = embedder(
        TABLES["buckets"](step["old"]), tmp_path / "model", scores, output=[[1.0, 2, 3]]
    )
    both = step | {"variable": {"embedding": 0, "output": -1}, "initial": "zeros"}
    work = run_steps(tmp_path, model, {"remap_vocabulary": both})
    logits = 2 * np.array([3, 0, 1, 0, 2])
    np.testing.assert_allclose(
        ask(work.reference, x=["bee"])[0], logits - np.log(np.exp(logits).sum()), atol=1e-5
    )
    shape = (
        SavedModel(work.reference).signatures["serving_default"].outputs["output_0"].tensor_shape
    )
    assert [axis.size for axis in shape.dim] == [-1, 5]


def test_a_variable_that_was_forgotten_is_found_out(tmp_path, step):
    (tmp_path / "new.txt").write_text("cat\nant\nbee\n")
    both = lambda module, ids: tf.gather(module.embedding + module.extra, ids)  # noqa: E731
    model = embedder(TABLES["buckets"](step["old"]), tmp_path / "model", both, extra=ROWS)
    with pytest.raises(
        ExportError, match=r"kept tokens do not answer as they did.*output_0 differs"
    ):
        run_steps(tmp_path, model, {"remap_vocabulary": step})


def test_a_model_that_takes_ids_is_checked_with_ids(tmp_path, step):
    module = tf.Module()
    module.embedding = tf.Variable(ROWS)
    module.serve = tf.function(
        lambda x: tf.gather(module.embedding, x), input_signature=[tf.TensorSpec([None], tf.int32)]
    )
    work = run_steps(tmp_path, saved(module, tmp_path / "model"), {"remap_vocabulary": step})
    assert ask(work.reference, x=range(6)).reshape(-1).tolist() == list(ANSWERS.values())


@pytest.mark.parametrize("inline", [False, True])
def test_keras_keeps_unknown_tokens_in_front(tmp_path, step, inline):
    lookup = keras.layers.StringLookup(vocabulary=OLD if inline else step["old"])
    embedding = keras.layers.Embedding(4, 1, name="embedding", weights=np.roll(ROWS, 1))
    model = keras.Sequential([keras.Input((), dtype="string", name="x"), lookup, embedding])
    model.export(tmp_path / "model", verbose=False)
    assert answers(run_steps(tmp_path, tmp_path / "model", {"remap_vocabulary": step})) == ANSWERS


def test_a_special_token_in_one_file_is_named_where_no_table_shows_its_row(tmp_path, step):
    (tmp_path / "new.txt").write_text("\n".join(["[UNK]", "[UNK]", *NEW]))
    model = embedder(TABLES["buckets"](step["old"]), tmp_path / "model")
    with pytest.raises(ExportError, match=r"new.txt starts with '\[UNK\]', .*old.txt does not"):
        run_steps(tmp_path, model, {"remap_vocabulary": step})


@pytest.mark.parametrize(("in_old", "in_new"), [(2, 2), (2, 0), (0, 2)])
def test_vocabularies_as_keras_lists_them_with_its_special_tokens(tmp_path, step, in_old, in_new):
    words = keras.layers.TextVectorization(output_sequence_length=1)
    words.adapt(["ant ant ant bee bee cat"])
    (tmp_path / "old.txt").write_text("\n".join(words.get_vocabulary()[2 - in_old :]))
    (tmp_path / "new.txt").write_text("\n".join(["", "[UNK]"][:in_new] + NEW))
    rows = np.float32([[0], [50], [1], [2], [6]])
    embedding = keras.layers.Embedding(5, 1, name="embedding", weights=rows)
    model = keras.Sequential([keras.Input((), dtype="string", name="x"), words, embedding])
    model.export(tmp_path / "model", verbose=False)
    assert answers(run_steps(tmp_path, tmp_path / "model", {"remap_vocabulary": step})) == ANSWERS


def test_a_tf1_model_with_an_optimizer(tmp_path, step):
    with tf.Graph().as_default(), v1.Session() as session:
        words = v1.placeholder(tf.string, [None])
        embedding = v1.get_variable("embedding", initializer=ROWS, use_resource=False)
        rows = tf.gather(embedding, TABLES["buckets"](step["old"]).lookup(words))
        v1.train.AdagradOptimizer(1.0).minimize(tf.reduce_sum(rows))
        session.run(v1.global_variables_initializer())
        folder = str(tmp_path / "model")
        v1.saved_model.simple_save(
            session, folder, {"x": words}, {"y": rows}, v1.tables_initializer()
        )
    assert answers(run_steps(tmp_path, folder, {"remap_vocabulary": step})) == ANSWERS


def test_a_model_built_for_the_new_vocabulary_restores_old_rows_first(tmp_path, step):
    (tmp_path / "new.txt").write_text("\n".join(NEW))
    initializer = tf.lookup.TextFileInitializer(step["new"], tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticVocabularyTable(initializer, 1)
    model = embedder(table, tmp_path / "model", embedding=tf.zeros((6, 1)))
    restore = {"restore": {"from": tf1_checkpoint(tmp_path / "ckpt", {"embedding": ROWS})}}
    assert answers(run_steps(tmp_path, model, restore, {"remap_vocabulary": step})) == ANSWERS
    with pytest.raises(ExportError, match="add a remap_vocabulary step next"):
        run_steps(tmp_path, model, restore)
    with pytest.raises(ExportError, match="already has the vocabulary"):
        run_steps(tmp_path, model, {"remap_vocabulary": step})
    (tmp_path / "new.txt").write_text("ant\n")
    with pytest.raises(ExportError, match=r"built with \[6, 1\]"):
        run_steps(tmp_path, model, restore, {"remap_vocabulary": step})


@pytest.mark.parametrize(
    "kinds", [keras.optimizers, tf_keras.optimizers, tf_keras.optimizers.legacy]
)
def test_slots_in_a_checkpoint_move_with_their_rows(tmp_path, step, kinds):
    def state(rows):
        tables = {
            name: tf.Variable(tf.zeros((n, 1)), name=name)
            for name, n in (("other", 4), ("embedding", rows))
        }
        optimizer = kinds.SGD(1.0, momentum=0.5)
        optimizer.apply_gradients([(-np.resize(ROWS, v.shape), v) for v in tables.values()])
        return tf.train.Checkpoint(optimizer=optimizer, **tables)

    work = run_steps(tmp_path, state(4).write(str(tmp_path / "ckpt")), {"remap_vocabulary": step})
    resumed = state(6)
    resumed.read(str(work.reference)).assert_consumed()
    resumed.optimizer.apply_gradients([(tf.zeros((6, 1)), resumed.embedding)])
    # With no gradient, each row moves by half of its momentum; new rows have none.
    assert resumed.embedding.numpy().reshape(-1).tolist() == [9, 3, 1.5, 3, 3, 75]


def test_tf1_slots_move_too(tmp_path, step):
    source = tf1_checkpoint(
        tmp_path / "ckpt", {"embedding": ROWS[:, 0], "embedding/Adam_1": ROWS[:, 0]}
    )
    result = stored(run_steps(tmp_path, source, {"remap_vocabulary": step}).reference)
    assert result == {"embedding": [6, 3, 1, 3, 2, 50], "embedding/Adam_1": [6, 0, 1, 0, 2, 50]}


@pytest.mark.parametrize(
    ("new", "change", "message"),
    [
        ("ant\nbee\nant\n", {}, r"(?s)embedding.*duplicate tokens.*'ant' on lines 1, 3"),
        ("", {}, "is empty"),
        ("ant 12\n", {}, "no token in common"),
        ("ant\n", {"axis": 1}, r"embedding \[4, 1\] has 1 rows along axis 1"),
        ("ant\n", {"axis": 2}, "no axis 2"),
        ("ant\n", {"variable": "embeding"}, r"The nearest:\s+embedding"),
    ],
)
def test_bad_input(tmp_path, step, new, change, message):
    (tmp_path / "new.txt").write_text(new)
    source = tf1_checkpoint(tmp_path / "ckpt", {"embedding": ROWS})
    with pytest.raises(ExportError, match=message):
        run_steps(tmp_path, source, {"remap_vocabulary": step | change})


@pytest.mark.parametrize("kind", ["text", "ids"])
def test_a_new_token_that_the_graph_clips_is_found_out(tmp_path, step, kind):
    (tmp_path / "new.txt").write_text("\n".join([*OLD, "dog", "eel"]))
    module = tf.Module()
    module.embedding, module.output = tf.Variable(ROWS[:3]), tf.Variable([[0.1, 0.2, 0.3]])
    module.table = tf.lookup.StaticHashTable(from_file(step["old"]), 0)

    def serve(x):
        ids = module.table.lookup(x) if kind == "text" else x
        return tf.nn.softmax(tf.gather(module.embedding, tf.minimum(ids, 2)) @ module.output)

    spec = tf.TensorSpec([None], tf.string if kind == "text" else tf.int64)
    module.serve = tf.function(serve, input_signature=[spec])
    both = step | {"variable": {"embedding": 0, "output": 1}}
    with pytest.raises(ExportError, match="'eel' does not reach its row"):
        run_steps(tmp_path, saved(module, tmp_path / "model"), {"remap_vocabulary": both})

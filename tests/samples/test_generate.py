import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.runtime.loaders import CppModel
from export_pipeline.transforms.samples.calls import make_calls
from export_pipeline.transforms.samples.generated.examples import example_features
from export_pipeline.transforms.samples.specs import Feature
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.gate.models import IDS, WORDS, X, generated, line_table, save, save_session, traced


def spec(name, shape, dtype=tf.float32):
    return tf.TensorSpec(shape, dtype, name)


def answers(folder):
    calls = make_calls(SavedModel(folder), None)
    with CppModel(folder) as model:
        return [model.run(call.signature, call.inputs) for call in calls]


def test_ids_span_their_own_table_and_masks_are_padding(tmp_path):
    words, kinds = tf.Variable(tf.ones([1000, 2])), tf.Variable(tf.ones([3, 2]))
    embed = traced(lambda ids: tf.gather(words, tf.cast(ids, tf.int64)), spec("i", None, tf.int32))

    def serve(ids, types, attention_mask):
        vectors = embed(ids) + tf.gather(kinds, types)
        return {"y": vectors * tf.cast(attention_mask, tf.float32)[..., None]}

    specs = [spec(name, [None, None], tf.int32) for name in ("ids", "types", "attention_mask")]
    values = generated(save(tmp_path, traced(serve, *specs), words, kinds))
    assert (values["ids"].min(), values["ids"].max()) == (0, 999)
    assert set(values["types"]) == {0, 1, 2}
    masks = values["attention_mask"].reshape(-1, 8)
    assert masks[:, 0].all()
    assert set(np.diff(masks).flat) == {0, -1}
    assert all((again == values[name]).all() for name, again in generated(tmp_path).items())


def test_ids_span_all_shards_of_a_table(tmp_path):
    shards = [tf.Variable(tf.ones([rows, 2])) for rows in (20, 19)]
    serve = traced(lambda ids: {"y": tf.nn.embedding_lookup(shards, ids)}, IDS)
    assert generated(save(tmp_path, serve, *shards))["ids"].max() == 38


def test_each_input_gets_the_words_of_its_own_table(tmp_path):
    colours = line_table(tmp_path / "colours.txt", "teal", "mauve")
    pairs = tf.lookup.KeyValueTensorInitializer(["oslo", "rome"], [1, 2])
    cities = tf.lookup.StaticHashTable(pairs, -1)
    codes = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, -7, -8)
    codes.insert(tf.constant([404, 503], tf.int64), tf.constant([1, 2], tf.int64))

    def serve(text, city, ids):
        words = tf.strings.split(tf.strings.lower(text)).values
        return {"a": colours.lookup(words), "b": cities.lookup(city), "c": codes.lookup(ids)}

    specs = spec("text", [None], tf.string), spec("city", [None], tf.string), IDS
    values = generated(save(tmp_path / "model", traced(serve, *specs), colours, cities, codes))
    assert set(b" ".join(values["text"]).split()) == {b"teal", b"mauve", b"unheard-of"}
    assert any(b" " in text for text in values["text"])
    assert set(values["city"]) == {b"oslo", b"rome", b"unheard-of"}
    assert set(values["ids"]) == {404, 503, 0}


FEATURES = {
    "price": tf.io.FixedLenFeature([], tf.float32, default_value=1.0),
    "item": tf.io.FixedLenFeature([2], tf.int64),
    "tags": tf.io.VarLenFeature(tf.string),
}
AS_READ = {
    "item": Feature(np.dtype(np.int64), (2,), True),
    "price": Feature(np.dtype(np.float32), (), False),
    "tags": Feature(np.dtype(object), None, False),
}


def test_examples_hold_the_features_that_the_parse_op_reads(tmp_path):
    items, tags = tf.Variable(tf.range(50.0)), line_table(tmp_path / "tags.txt", "sale", "new")

    def serve(words):
        parsed = tf.io.parse_example(words, FEATURES | {"clicks": tf.io.RaggedFeature(tf.int64)})
        tf.debugging.assert_positive(parsed["price"])
        return {
            "price": parsed["price"],
            "item": tf.gather(items, parsed["item"]),
            "tags": tags.lookup(parsed["tags"].values),
            "clicks": parsed["clicks"].values,
        }

    folder = save(tmp_path / "model", traced(serve, WORDS), items, tags)
    clicks = {"clicks": Feature(np.dtype(np.int64), None, False)}
    assert example_features(SavedModel(folder), "serving_default") == AS_READ | clicks
    answer = answers(folder)[0]
    assert len(set(answer["price"])) == len(answer["price"]) > 1
    assert answer["item"].max() == 49
    assert set(answer["tags"]) == {-1, 0, 1}
    assert answer["clicks"].size


@pytest.mark.parametrize("op", ["ParseExample", "ParseSingleExample"])
def test_the_older_parse_ops_are_read_too(tmp_path, op):
    def build():
        is_single = op == "ParseSingleExample"
        serialized = tf.compat.v1.placeholder(tf.string, [] if is_single else [None])
        parsed = getattr(tf.raw_ops, op)(
            serialized=serialized,
            sparse_keys=["tags"],
            dense_keys=["item", "price"],
            dense_defaults=[tf.constant([], tf.int64), tf.constant(1.0)],
            sparse_types=[tf.string],
            dense_shapes=[[2], []],
            **({"num_sparse": 1} if is_single else {"names": tf.constant([], tf.string)}),
        )
        return {"parse": ({"in": serialized}, {"item": parsed.dense_values[0]})}

    folder = save_session(tmp_path / "model", build)
    assert example_features(SavedModel(folder), "parse") == AS_READ
    assert answers(folder)[0]["item"].shape[-1] == 2


def test_shapes_that_the_signature_does_not_state_are_found(tmp_path):
    signatures = {
        "fixed": traced(lambda x: {"y": x}, spec("x", [3, 5])),
        "length": traced(lambda x: {"y": x @ tf.ones([37, 2])}, spec("x", [None, None])),
        "batch": traced(lambda x: {"y": tf.reshape(x, [7])}, X),
        "rank": traced(lambda x: {"y": tf.transpose(x, [0, 2, 1])}, spec("x", None)),
    }
    calls = make_calls(SavedModel(save(tmp_path, signatures)), None)
    shapes = {call.signature: call.inputs["x"].shape for call in calls}
    assert (shapes["fixed"], shapes["length"][1], shapes["batch"]) == ((3, 5), 37, (7,))
    assert len(shapes["rank"]) == 3


def test_only_the_input_that_needs_it_is_made_harmless(tmp_path):
    serve = traced(lambda x, z: {"y": tf.math.log(x) + z}, X, spec("z", [None]))
    values = generated(save(tmp_path, serve))
    assert values["x"].min() > 0 > values["z"].min()


def test_numbers_and_images_as_text(tmp_path):
    def serve(words, image):
        return {"number": tf.strings.to_number(words), "pixels": tf.io.decode_jpeg(image, 3)}

    folder = save(tmp_path, traced(serve, WORDS, spec("image", [], tf.string)))
    assert answers(folder)[0]["pixels"].shape == (32, 32, 3)


def test_flattened_sparse_and_ragged_inputs_are_consistent(tmp_path):
    def sparse(indices, values, shape):
        return {"y": tf.sparse.to_dense(tf.SparseTensor(indices, values, shape))}

    def ragged(values, splits):
        return {"y": tf.RaggedTensor.from_row_splits(values, splits).to_tensor()}

    def sparse_specs(*names):
        return map(spec, names, ([None, 2], [None], [2]), (tf.int64, tf.float32, tf.int64))

    signatures = {
        "ours": traced(sparse, *sparse_specs("x.indices", "x.values", "x.dense_shape")),
        "numbered": traced(sparse, *sparse_specs("x", "x_1", "x_2")),
        "ragged": traced(ragged, spec("x.values", [None]), spec("x.row_splits", [None], tf.int64)),
        "ragged_numbered": traced(ragged, X, spec("x_1", [None], tf.int64)),
    }
    for answer in answers(save(tmp_path, signatures))[:4]:
        assert answer["y"].shape == (32, 8)
        assert answer["y"].all()


def test_a_model_that_accepts_nothing_asks_for_samples(tmp_path):
    folder = save(tmp_path, traced(lambda words: {"y": tf.audio.decode_wav(words[0])[0]}, WORDS))
    with pytest.raises(
        ExportError, match=r"needs samples: serving_default accepts none.*too short"
    ):
        generated(folder)


def test_values_that_never_let_a_loop_end_are_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("export_pipeline.transforms.runtime.runner.LOOP_SECONDS", 0.3)

    def doubled_past_100(ids):
        return {"y": tf.while_loop(lambda n: tf.reduce_min(n) < 100, lambda n: (n * 2,), (ids,))[0]}

    assert generated(save(tmp_path, traced(doubled_past_100, IDS)))["ids"].min() == 1


def test_csv_lines_and_base64(tmp_path):
    def serve(words, line):
        pixels = tf.io.decode_png(tf.io.decode_base64(words[0]))
        return {"pixels": pixels, "third": tf.io.decode_csv(line, [0.0, "", 0])[2]}

    answer = answers(save(tmp_path, traced(serve, WORDS, spec("line", [None], tf.string))))[0]
    assert answer["pixels"].shape == (32, 32, 3)
    assert len(set(answer["third"])) > 1


def test_an_input_that_is_too_short_to_give_a_number_is_made_longer(tmp_path):
    serve = traced(lambda x: {"y": tf.reduce_mean(x[:, 40:], 1)}, spec("x", [None, None]))
    assert np.isfinite(answers(save(tmp_path, serve))[0]["y"]).all()

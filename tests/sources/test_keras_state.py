"""What `adapt` learnt comes back from a file as it was, or the file is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.sources.keras_file import load_keras
from tests.sources.keras_files import rewritten, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras])


def looking_up(path, library, tokens, **settings):
    lookup = library.layers.StringLookup(**settings)
    lookup.adapt(tf.constant([[token] for n, token in enumerate(tokens) for _ in range(9 - n)]))
    return saved(path, library, lookup, shape=(1,), dtype="string")


def assert_same_ids(path, model, tokens):
    words = tf.constant([[token] for token in [*tokens, "unknown"]])
    np.testing.assert_array_equal(load_keras(path)(words), model(words))


@LIBRARIES
@pytest.mark.parametrize(
    ("tokens", "settings"),
    [
        (["a\rb", "c\r", "d\x0be\x0c", "\x85", "\u2028é", " ", "last", ""], {}),
        (["a", "\n", "b"], {}),
        (["one", "\n", "two"], {"mask_token": ""}),
        (["a\x1cb", "c"], {"output_mode": "tf_idf", "max_tokens": 5, "pad_to_max_tokens": True}),
    ],
)
def test_tokens_keep_their_ids_whatever_they_hold(tmp_path, library, tokens, settings):
    model = looking_up(tmp_path / "m.keras", library, tokens, **settings)

    assert_same_ids(tmp_path / "m.keras", model, tokens)


@LIBRARIES
def test_a_line_break_inside_a_token_is_refused_for_that_reason(tmp_path, library):
    looking_up(tmp_path / "m.keras", library, ["red", "two\nlines", "green"])

    with pytest.raises(Refused, match=r"4 tokens on 5 lines. A token holds a line break"):
        load_keras(tmp_path / "m.keras")


def test_a_vocabulary_from_windows_is_read_if_it_is_utf_8(tmp_path):
    model = looking_up(file := tmp_path / "m.keras", tf_keras, ["café", "b"])

    def written_as(encoding):
        return rewritten(file, asset=lambda text: text.replace("\n", "\r\n").encode(encoding))

    assert_same_ids(written_as("utf-8"), model, ["café", "b"])
    with pytest.raises(Refused, match="other encoding than UTF-8"):
        load_keras(written_as("cp1252"))


def test_a_keras_3_h5_file_has_lost_its_vocabulary(tmp_path):
    looking_up(tmp_path / "m.h5", keras, ["a", "b"])

    with pytest.raises(Refused, match="does not hold the vocabulary"):
        load_keras(tmp_path / "m.h5")


@LIBRARIES
def test_text_and_whole_numbers_are_looked_up_as_before(tmp_path, library):
    text, numbers = library.layers.TextVectorization(), library.layers.IntegerLookup()
    text.adapt(["a\u2028b c c", "d"])
    numbers.adapt([2, 3, 3, 4])
    model = saved(tmp_path / "m.keras", library, text, numbers, shape=(1,), dtype="string")

    assert_same_ids(tmp_path / "m.keras", model, ["d c a\u2028b"])


@pytest.mark.parametrize(
    ("library", "suffix"), [(keras, "keras"), (keras, "h5"), (tf_keras, "keras"), (tf_keras, "h5")]
)
def test_bins_and_statistics_are_in_place_at_any_depth(tmp_path, library, suffix):
    ages = np.linspace(18, 80, 50, dtype=np.float32)[:, None]
    scale = library.layers.Normalization()
    scale.adapt(ages)
    bins = library.layers.Discretization(num_bins=4, output_mode="one_hot")
    bins.adapt(scale(ages))
    inner = library.Sequential([library.Input((1,)), scale, bins])
    model = saved(tmp_path / f"m.{suffix}", library, inner, library.layers.Dense(2), shape=(1,))

    np.testing.assert_allclose(load_keras(tmp_path / f"m.{suffix}")(ages), model(ages), atol=1e-6)

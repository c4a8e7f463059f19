"""NumPy, Parquet and TFRecord files, and fitting rows to a signature."""

import contextlib
import gzip
import io
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples import table
from export_pipeline.transforms.samples.calls import call_of
from export_pipeline.transforms.samples.feeds import read_batches
from export_pipeline.transforms.samples.slices import read_slices
from export_pipeline.transforms.samples.specs import Feature, NamesMismatch
from tests.samples.support import read, refusal, saved, spec

X = np.arange(10.0).reshape(5, 2)
WORDS = ["a", "é", "c", "d", "e"]
INPUTS = {"x": spec("f4", None, 2), "word": spec(object, None)}
WANTED = {"x": X.tolist(), "word": [w.encode() for w in WORDS], "label": [0, 1, 2, 3, 4]}
VECTOR = {"x": spec("f4", None, 2)}
EXAMPLES = {"examples": spec(object, None)}


def npz(folder, **arrays):
    np.savez_compressed(folder / "a.npz", **arrays)
    return folder / "a.npz"


def example(x, word, y):
    made = tf.train.Example()
    made.features.feature["x"].float_list.value.extend(x)
    made.features.feature["word"].bytes_list.value.append(word.encode())
    made.features.feature["y"].int64_list.value.append(y)
    return made.SerializeToString()


RECORDS = list(map(example, X, WORDS, range(5)))


def records(folder, compression=""):
    with tf.io.TFRecordWriter(str(folder / "a.tfrecord"), compression) as writer:
        for record in RECORDS:
            writer.write(record)
    return folder / "a.tfrecord"


def parquet(folder):
    pq.write_table(
        pa.table({"x": X.tolist(), "word": WORDS, "y": range(5)}), folder / "a.parquet", 2
    )
    return folder / "a.parquet"


WRITERS = {
    "npz": lambda folder: npz(folder, x=X, word=WORDS, y=np.arange(5)),
    "odd npz": lambda folder: npz(
        folder,
        X=np.asfortranarray(X.astype(">i2")),
        word=WANTED["word"],
        y=np.arange(5),
        unused=[None],
    ),
    "tfrecord": records,
    "gzipped tfrecord": lambda folder: records(folder, "GZIP"),
    "parquet": parquet,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_rows(tmp_path, kind):
    assert read(WRITERS[kind](tmp_path), INPUTS, "y", batch_size=2) == WANTED


def test_records_go_to_an_example_signature_untouched(tmp_path):
    assert read(records(tmp_path), EXAMPLES, "y") == {"examples": RECORDS, "label": WANTED["label"]}


def test_named_columns_become_examples(tmp_path):
    features = {
        "n": Feature(np.dtype("f4"), ()),
        "tags": Feature(np.dtype(object), None, required=False),
    }
    path = saved(tmp_path, "a.csv", "N,tags,z\n1,a,0\n2,,0\n")
    parsed = tf.io.parse_example(
        read(path, EXAMPLES, features=features)["examples"],
        {"n": tf.io.FixedLenFeature([], tf.float32), "tags": tf.io.RaggedFeature(tf.string)},
    )

    assert (parsed["n"].numpy().tolist(), parsed["tags"].to_list()) == ([1, 2], [[b"a"], []])
    with pytest.raises(NamesMismatch, match="the feature 'n'"):
        read(saved(tmp_path, "b.csv", "tags,z\na,0\n"), EXAMPLES, features=features)


def test_a_fixed_batch_is_filled_up_with_the_last_row(tmp_path):
    path = npz(tmp_path, x=X, y=np.arange(5))
    first, last = read_batches(path, {"x": spec("f4", 3, 2)}, "y")

    assert (first.inputs["x"].tolist(), first.lines) == (X[:3].tolist(), (1, 2, 3))
    assert (last.inputs["x"].tolist(), last.lines) == (X[[3, 4, 4]].tolist(), (4, 5))
    assert last.labels.tolist() == [3, 4]


def test_rows_of_different_lengths_are_never_padded(tmp_path):
    path = saved(tmp_path, "a.jsonl", "[1, 2]\n[3, 4]\n[5]\n")
    batches = read_batches(path, {"ids": spec("i4", None, None)})

    assert [batch.inputs["ids"].tolist() for batch in batches] == [[[1, 2], [3, 4]], [[5]]]


def test_a_signature_without_a_batch_axis_gets_a_call_for_each_row(tmp_path):
    path = npz(tmp_path, x=X[:3], t=[7, 8, 9])
    batches = read_batches(path, {"x": spec("f4", 2), "t": spec("i4")})

    assert [(b.inputs["x"].tolist(), b.inputs["t"].tolist()) for b in batches] == [
        ([0, 1], 7),
        ([2, 3], 8),
        ([4, 5], 9),
    ]


@pytest.mark.parametrize("count", [2, 50])
def test_the_parts_of_a_sparse_tensor_go_in_one_call(tmp_path, count):
    parts = {"indices": np.zeros((count, 2), int), "values": np.ones(count), "shape": [count, 1]}
    inputs = {"indices": spec("i8", None, 2), "values": spec("f4", None), "shape": spec("i8", 2)}
    (batch,) = read_batches(npz(tmp_path, **parts), inputs)

    assert batch.lines == ()
    assert all(np.array_equal(batch.inputs[name], parts[name]) for name in parts)


def test_one_column_feeds_one_input_only_if_either_name_is_made_up(tmp_path):
    assert read(npz(tmp_path, arr_0=X), VECTOR)["x"] == X.tolist()
    assert read(npz(tmp_path, image=X), {"input_1": VECTOR["x"]})["input_1"] == X.tolist()
    assert "no column for the input 'x'" in refusal(npz(tmp_path, image=X), VECTOR)
    assert "no column" in refusal(npz(tmp_path, a=X, b=X, c=X), {"input_1": VECTOR["x"]})


@pytest.mark.parametrize(
    ("arrays", "inputs", "said"),
    [
        ({"x": np.zeros((5, 3))}, VECTOR, "'x' is float32 [?, 2]: a row has shape [3], not [2]"),
        ({"x": np.zeros((5, 3, 2))}, {"x": spec("f4", None, 2, 3)}, "shape [3, 2], not [2, 3]"),
        ({"x": X + 0.5}, {"x": spec("i4", None, 2)}, "0.5 does not fit int32"),
        ({"x": X * 100}, {"x": spec("u1", None, 2)}, "300.0 does not fit uint8"),
        ({"x": WORDS}, {"x": spec("f4", None)}, "'a' is not a number"),
        ({"x": X[:, 0]}, {"x": spec(object, None)}, "is not text"),
        ({"x": X[:4]}, VECTOR, "'x' has 4 rows, 'y' has 5 rows"),
        ({"x": np.array([print] * 5)}, VECTOR, "pickled Python objects"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(tmp_path, arrays, inputs, said):
    assert said in refusal(npz(tmp_path, y=np.arange(5), **arrays), inputs, "y")


def test_a_header_that_lies_about_its_shape_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 2)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(8))

    assert "does not fit its" in refusal(tmp_path / "a.npz", VECTOR)


def test_a_file_that_expands_without_bound_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_WHOLE_BYTES", 1 << 20)
    blank = saved(tmp_path, "a.jsonl.gz", gzip.compress((b" " * 999 + b"\n") * 9999))

    assert "expands from" in refusal(npz(tmp_path, x=np.zeros((1 << 18, 2))), VECTOR)
    assert "expands from" in refusal(blank, VECTOR)


def test_a_damaged_record_is_named(tmp_path):
    data = records(tmp_path).read_bytes()
    flipped = data[:-6] + bytes([data[-6] ^ 1]) + data[-5:]

    assert "record 5: its checksum" in refusal(saved(tmp_path, "b.tfrecord", flipped), EXAMPLES)
    assert "record 5: the file is cut" in refusal(
        saved(tmp_path, "b.tfrecord", data[:-6]), EXAMPLES
    )


@pytest.mark.parametrize("kind", ["npz", "gzipped tfrecord"])
@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7), cut=st.booleans())
def test_a_damaged_file_is_refused_or_read_right(tmp_path_factory, kind, place, bit, cut):
    path = WRITERS[kind](tmp_path_factory.mktemp("damaged"))
    data = bytearray(path.read_bytes())
    at = int(place * len(data))
    data[at] ^= 1 << bit
    path.write_bytes(data[:at] if cut else data)

    with contextlib.suppress(ExportError):
        assert read(path, INPUTS, "y") == WANTED


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_no_row_is_parsed_of_a_file_that_expands_too_far(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(table, "MAX_WHOLE_BYTES", 4 << 20)
    file = saved(tmp_path, "a.csv.gz", compress(b"x\n" + b"1\n" * (3 << 20)))
    with pytest.raises(ExportError, match="expands from"):
        next(table.numbered_lines(file, None))


@pytest.mark.parametrize("row", [(), (2,)], ids=["scalar", "vector"])
def test_a_stored_float_that_may_have_lost_digits_is_no_id(tmp_path, row):
    ids = {"x": spec("i8", None, *row)}
    exact, rounded = (np.full((1, *row), float(n)) for n in (2**53 - 1, 2**53 + 1))

    assert np.ravel(read(npz(tmp_path, x=exact), ids)["x"])[0] == 2**53 - 1
    assert "lost digits" in refusal(npz(tmp_path, x=rounded), ids)


@pytest.mark.parametrize(
    ("shape", "x", "padding"),
    [
        ((3, 2), [[1, 2], [3, 4]], 1),
        ((3, 2), [[1, 2], [3, np.nan]], 1),
        ((None,), [[5, 5, 5]], 0),
    ],
    ids=["filled up", "filled up with a gap", "one row of equal values"],
)
def test_only_the_copies_that_fill_a_batch_are_padding(tmp_path, shape, x, padding):
    (batch,) = read_batches(npz(tmp_path, x=x), {"x": spec("f4", *shape)})
    call = call_of("serve", batch, "a.npz")

    assert len(call.without_padding(call.inputs["x"])) == 3 - padding


def test_an_input_without_a_batch_axis_hides_no_padding(tmp_path):
    inputs = {"x": spec("f4", 4, 2), "w": spec("f4", 3)}
    (batch,) = read_batches(npz(tmp_path, x=[[1, 2]], w=[[1, 2, 3]]), inputs)
    assert (batch.inputs["x"].shape, batch.padding) == ((4, 2), 3)


def test_slices_are_named_as_their_values_were_written(tmp_path):
    columns = {"rate": np.float32([0.1, 2, np.nan]), "town": ["a", "", "b"], "id": [[7], [8], [7]]}
    np.savez(tmp_path / "rows.npz", **columns)
    found = read_slices(tmp_path / "rows.npz", list(columns))
    assert {name: values.tolist() for name, values in found.items()} == {
        "rate": ["0.1", "2", "(missing)"],
        "town": ["a", "(missing)", "b"],
        "id": ["7", "8", "7"],
    }

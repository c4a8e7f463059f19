"""Our reader and writer against TensorFlow's own, both ways, and against damage."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto

from export_pipeline import ExportError
from export_pipeline.transforms.checkpoint import payloads
from export_pipeline.transforms.checkpoint.names import object_path, variable_key
from export_pipeline.transforms.checkpoint.reader import Checkpoint
from export_pipeline.transforms.checkpoint.table import read_table, write_table
from export_pipeline.transforms.checkpoint.writer import (
    copy_of,
    from_array,
    from_chunks,
    write_checkpoint,
)
from tests.weights.support import tf1_checkpoint

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5)
DTYPES = st.sampled_from(["float32", "float16", "float64", "int8", "int64", "bool", "complex64"])
STRINGS = arrays.arrays(object, SHAPES, elements=st.binary(max_size=200))
TENSORS = st.dictionaries(
    st.text("ab/é.", min_size=1, max_size=8), arrays.arrays(DTYPES, SHAPES) | STRINGS, min_size=1
)


def save(prefix, tensors):
    values = {
        k: tf.constant(v, tf.string if v.dtype == object else None) for k, v in tensors.items()
    }
    return Path(tf1_checkpoint(prefix, values))


def restore(prefix, key, dtype):
    (value,) = tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
    )
    return value


def assert_same(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype == object:
        assert got.tolist() == wanted.tolist()
    else:
        assert got.tobytes() == wanted.tobytes()


def read_all(prefix):
    checkpoint = Checkpoint(prefix)
    return {key: checkpoint.read(key) for key in checkpoint.tensors}


@given(TENSORS)
def test_we_read_what_tensorflow_wrote(tensors):
    with tempfile.TemporaryDirectory() as folder:
        found = read_all(save(Path(folder, "c"), tensors))
    assert found.keys() == tensors.keys()
    for key, value in tensors.items():
        assert_same(found[key], value)


@given(TENSORS)
def test_tensorflow_reads_what_we_wrote(tensors):
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "c")
        write_checkpoint(prefix, [from_array(key, value) for key, value in tensors.items()])
        for key, value in tensors.items():
            got = restore(prefix, key, tf.as_dtype(value.dtype)).numpy()
            assert_same(np.array(got, value.dtype), value)


def test_an_index_of_many_blocks(tmp_path):
    tensors = {f"{'layer/' * 50}{n}": np.array([n]) for n in range(2000)}
    write_checkpoint(tmp_path / "ours", [from_array(k, v) for k, v in tensors.items()])
    reader = tf.train.load_checkpoint(str(tmp_path / "ours"))
    assert [reader.get_tensor(key)[0] for key in tensors] == list(range(2000))
    theirs = read_all(save(tmp_path / "theirs", tensors))
    assert [theirs[key][0] for key in tensors] == list(range(2000))


@pytest.mark.parametrize(
    "parts",
    [
        {"0,70:-": np.s_[:70], "70,130:-": np.s_[70:]},
        {"-:0,2": np.s_[:, :2], "0,9:2,3": np.s_[:9, 2:], "9,191:2,3": np.s_[9:, 2:]},
    ],
)
def test_slices_are_joined_in_bounded_chunks(tmp_path, monkeypatch, parts):
    monkeypatch.setattr(payloads, "CHUNK_BYTES", 256)
    whole = np.arange(1000, dtype=np.float32).reshape(200, 5)
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "c"),
        tensor_names=["w"] * len(parts),
        shape_and_slices=[f"200 5 {spec}" for spec in parts],
        tensors=[whole[where] for where in parts.values()],
    )
    chunks = list(Checkpoint(tmp_path / "c").chunks("w"))
    assert max(chunk.nbytes for chunk in chunks) <= 256
    assert_same(np.concatenate(chunks), whole.reshape(-1))


def test_variants_are_copied(tmp_path):
    variant = tf.experimental.Optional.from_value([1.0, 2.0])._variant_tensor
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "a"), tensor_names=["v"], shape_and_slices=[""], tensors=[variant]
    )
    write_checkpoint(tmp_path / "b", [copy_of(Checkpoint(tmp_path / "a"), "v")])
    data = [(tmp_path / f"{name}.data-00000-of-00001").read_bytes() for name in "ab"]
    assert data[0] == data[1]
    assert Checkpoint(tmp_path / "b").entries["v"].pieces[0].checksum == (
        Checkpoint(tmp_path / "a").entries["v"].pieces[0].checksum
    )


SAMPLE = {
    "a": np.arange(12, dtype=np.float32).reshape(3, 4),
    "b": np.array([b"one", b"", b"x" * 130], object),
    "c": np.array(7),
}


@pytest.fixture
def prefix(tmp_path):
    return save(tmp_path / "c", SAMPLE)


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_a_flipped_bit_anywhere_is_refused_or_harmless(prefix, suffix):
    file, random, refused = Path(f"{prefix}{suffix}"), np.random.default_rng(0), 0
    good = file.read_bytes()
    for position in range(len(good)):
        damaged = bytearray(good)
        damaged[position] ^= 1 << random.integers(8)
        file.write_bytes(damaged)
        try:
            found = read_all(prefix)
        except ExportError as error:
            refused += file.name in str(error)
        else:
            for key, value in SAMPLE.items():
                assert_same(found[key], value)
    # Only the index has bytes that say nothing: its footer's padding and an empty block.
    assert refused >= len(good) - (60 if suffix == ".index" else 0)


@given(st.sampled_from([b"", b"a", b"b"]), st.integers(0, 40), st.integers(0, 255))
def test_a_changed_entry_with_a_right_checksum_never_crashes(key, position, byte):
    with tempfile.TemporaryDirectory() as folder:
        index = Path(f"{save(Path(folder, 'c'), SAMPLE)}.index")
        table = read_table(index.read_bytes())
        value = bytearray(table[key])
        value[position % len(value)] = byte
        index.write_bytes(write_table(table | {key: bytes(value)}))
        try:
            found = read_all(Path(folder, "c"))
        except ExportError as error:
            message = str(error)
        else:
            assert found["a"].tobytes() == SAMPLE["a"].tobytes()
            return
        assert folder in message


@pytest.mark.parametrize(
    ("lie", "complaint"),
    [
        ({"offset": 10**12}, "cut short, or its index is wrong"),
        ({"offset": 20}, "inside another tensor"),
        ({"offset": -8}, "inside another tensor"),
        ({"shape": {"dim": [{"size": 10**9}]}}, "is said to hold 12,000,000,000 float32 values"),
        ({"shape": {"dim": [{"size": -1}]}}, "impossible shape"),
        ({"shard_id": 3}, "data-00003-of-00001 is missing"),
    ],
)
def test_an_index_that_lies(prefix, lie, complaint):
    index = Path(f"{prefix}.index")
    table = read_table(index.read_bytes())
    entry = BundleEntryProto.FromString(table[b"a"])
    entry.MergeFrom(BundleEntryProto(**lie))
    index.write_bytes(write_table(table | {b"a": entry.SerializeToString()}))
    with pytest.raises(ExportError, match=complaint):
        Checkpoint(prefix)


@pytest.mark.parametrize(
    ("suffix", "content", "complaint"),
    [
        (".index", None, r"c\.index is missing"),
        (".index", b"", "cut short"),
        (".data-00000-of-00001", b"1234", "cut short"),
        (".data-00000-of-00001", b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    ],
)
def test_files_that_did_not_arrive(prefix, suffix, content, complaint):
    file = Path(f"{prefix}{suffix}")
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(ExportError, match=complaint):
        Checkpoint(prefix)


def test_keys_are_tensorflows(tmp_path):
    module = tf.Module()
    module.w = {"a.b/c": tf.Variable(1.0)}
    keys = Checkpoint(tf.train.Checkpoint(root=module).write(str(tmp_path / "c"))).tensors
    assert list(keys) == [variable_key("w", "a.b/c")]
    assert object_path(*keys) == "w/a.b/c"


def test_the_writer_gives_the_data_files_checksum(tmp_path):
    arrays = [np.arange(size, dtype=np.float32) for size in (0, 3, 2**20, 2**19, 0)]
    digest = write_checkpoint(tmp_path / "c", (from_array(str(n), a) for n, a in enumerate(arrays)))
    assert digest == hashlib.sha256((tmp_path / "c.data-00000-of-00001").read_bytes()).hexdigest()
    assert len(Checkpoint(tmp_path / "c").tensors) == len(arrays)


def test_a_stream_that_ends_early_stops_the_writer(tmp_path):
    short = from_chunks("short", tf.float32, [9], lambda: [np.zeros(3)])
    with pytest.raises(ValueError, match="short gave 12 bytes, not 36"):
        write_checkpoint(tmp_path / "c", [short, *(from_array(k, np.zeros(1)) for k in "abcde")])

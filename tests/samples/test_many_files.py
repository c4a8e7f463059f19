"""Shards, folders of images, and files of class names."""

import io
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from export_pipeline import storage
from export_pipeline.config.settings import Settings
from export_pipeline.plan.inputs import Inputs
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.class_names import read_class_names
from export_pipeline.transforms.samples.pixels import SCALES, Recipe, layout_of
from tests.samples.support import read, saved, spec
from tests.servers import anywhere, gcs, gcs_emulator, minio, s3  # noqa: F401
from tests.sources.test_detect import lay_out

X, PIXEL = {"x": spec("float32", None)}, {"x": spec("float32", None, 1, 1, 3)}


def picture(colour, mode="RGB", kind="PNG", size=(5, 4)):
    Image.new(mode, size, colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def rows_at(location):
    return storage.fetch_rows(location, None)


def test_records_come_in_the_order_of_their_shards_however_compressed(tmp_path):
    shards = [("GZIP", [1, 2]), ("ZLIB", []), ("ZLIB", range(3, 3000)), ("", [3000]), ("", [])]
    for number, (compression, values) in enumerate(shards):
        with tf.io.TFRecordWriter(f"{tmp_path}/data-{number}.gz", compression) as writer:
            for x in values:
                features = {"feature": {"x": {"float_list": {"value": [x]}}}}
                writer.write(tf.train.Example(features=features).SerializeToString())
    lay_out(tmp_path, {"_SUCCESS": b"{}", ".data-0.gz.crc": b"x"})

    for location in (tmp_path, tmp_path / "*"):
        assert read(rows_at(location), X) == {"x": list(range(1, 3001))}
    assert len(read(rows_at(tmp_path), {"examples": spec(object, None)})["examples"]) == 3000
    (cut := tmp_path / "data-2.gz").write_bytes(cut.read_bytes()[:-9])
    with pytest.raises(ExportError, match=r"data-2\.gz cannot be read: .* cut short"):
        read(rows_at(tmp_path), X)


def test_zlib_is_not_mistaken_for_text_nor_text_for_zlib(tmp_path):
    assert read(saved(tmp_path, "a.csv", "x^2,x\n4,2\n"), X) == {"x": [2]}
    assert read(saved(tmp_path, "b.csv.zlib", zlib.compress(b"x\n2\n", 3)), X) == {"x": [2]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.csv", b"x\n1\nmany\n", r"b\.csv, line 3: "),
        ("b.csv", b"y\n1\n", r"b\.csv is no shard .* lacks 'x'"),
        ("b.csv", b"x;y\n1,5;a\n1,234;b\n", "another decimal mark"),
        ("b.jsonl", b'{"x": 1}', "another format"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, name, content, message):
    lay_out(tmp_path, {"a.csv": b"x\n1.5\n2\n", name: content})
    with pytest.raises(ExportError, match=message):
        read(rows_at(tmp_path), X)


@pytest.mark.parametrize("given", ["photos", "photos/*/*.png"])
def test_a_stage_gets_the_files_that_were_planned(anywhere, tmp_path, given):  # noqa: F811
    for name, shade in {"b/_1.png": 2, "a/1.png": 1, "a/._1.png": 0, "a/Thumbs.db": 0}.items():
        storage.write_bytes(f"{anywhere}/photos/{name}", picture((shade, 0, 0)))
    inputs = Inputs(Settings(name="m", source="m:build", samples=f"{anywhere}/{given}"))
    storage.write_bytes(f"{anywhere}/photos/.DS_Store", b"x")
    assert not inputs.changed()
    storage.write_bytes(f"{anywhere}/photos/a/late.png", picture((9, 0, 0)))

    samples = inputs.settings_here(lambda at: str(inputs.fetch(at, tmp_path / "copy"))).samples

    assert read(samples, PIXEL, "folder") == {"x": [[[[1, 0, 0]]], [[[2, 0, 0]]]], "label": [0, 1]}
    assert inputs.changed() == [f"{anywhere}/{given}"]


@pytest.mark.parametrize(
    ("folders", "names", "labels"),
    [
        (["cat", "dog/2020"], None, [0, 1]),
        (["10", "5"], None, [10, 5]),
        (["10", "5"], "a\nb", [10, 5]),
        (["sea_lion", "tabby"], "Tabby\nnewt\nsea lion", [2, 0]),
        (["newt"], "tabby\nnewt", [1]),
    ],
)
def test_folders_become_class_numbers(tmp_path, folders, names, labels):
    lay_out(tmp_path / "photos", {f"{folder}/a.png": picture("red") for folder in folders})
    samples = rows_at(tmp_path / "photos")
    samples.class_names = names and saved(tmp_path, "names.txt", names)
    assert read(samples, PIXEL, "folder")["label"] == labels


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a/notes.txt", b"hello", r"notes\.txt: it is no JPEG"),
        ("a/cut.png", picture("red")[:50], r"cut\.png: .* is damaged"),
        ("loose.png", picture("red"), r"loose\.png: the label 'folder' is missing"),
    ],
)
def test_a_bad_file_among_images_is_named(tmp_path, name, content, message):
    lay_out(tmp_path, {"a/good.png": picture("red"), name: content})
    for inputs in (PIXEL, {"files": spec(object, None)}):
        with pytest.raises(ExportError, match=message):
            read(rows_at(tmp_path), inputs, "folder")


@pytest.mark.parametrize("scale", SCALES)
def test_scales_are_those_of_keras_and_can_be_undone(scale):
    from keras.applications.imagenet_utils import preprocess_input

    recipe, colour = Recipe(scale), np.array([[[200, 100, 10]]], np.float32)
    wanted = {"0..255": colour, "0..1": colour / 255}.get(scale)
    if wanted is None:
        wanted = preprocess_input(colour, mode=scale.replace("-1..1", "tf"))

    row = recipe.row(picture((200, 100, 10)), PIXEL["x"])

    np.testing.assert_allclose(row, wanted, atol=1e-4)
    (file,) = recipe.files(row[None], layout_of(PIXEL["x"]))
    assert Image.open(io.BytesIO(file)).getpixel((0, 0)) == (200, 100, 10)


@pytest.mark.parametrize(
    ("resize", "wanted"),
    [
        ("stretch", [[10, 70], [10, 70]]),
        ("crop", [[20, 60], [20, 60]]),
        ("pad", [[10, 70], [0, 0]]),
    ],
)
@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 1), (1, 2, 2)])
def test_resizing(resize, wanted, shape):
    Image.fromarray(np.array([[0, 20, 60, 80]] * 2, np.uint8)).save(file := io.BytesIO(), "PNG")
    row = Recipe(resize=resize).row(file.getvalue(), spec("uint8", None, *shape))
    assert (row.shape, row.reshape(2, 2).tolist()) == (shape, wanted)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcat\r\n sea lion \r\n\r\n"),
        ("a.txt", "cat\nsea lion".encode("utf-16")),
        ("a.txt", "0 cat\n1 sea lion\n"),
        ("a.txt", "1: sea lion\n0: cat\n"),
        ("a.json", '["cat", "sea lion"]'),
        ("a.json", '{"sea lion": 1, "cat": 0}'),
        ("a.json", '{"sea lion": "1", "cat": "0"}'),
        ("a.json", '{"0": ["n01", "cat"], "1": ["n02", "sea lion"]}'),
        ("a.json", '{"1": "sea lion", "0": "cat"}'),
    ],
)
def test_class_names(tmp_path, name, content):
    assert read_class_names(saved(tmp_path, name, content)) == ["cat", "sea lion"]


def test_a_gap_in_class_names_is_refused(tmp_path):
    for name, content in {"a.txt": "cat\n\ndog", "a.json": '{"cat": 1}', "empty": ""}.items():
        with pytest.raises(ExportError, match=name):
            read_class_names(saved(tmp_path, name, content))

"""Archives and MLflow folders: which model they stand for, and what is refused."""

import functools
import gzip
import io
import re
import tarfile
import zipfile

import h5py
import pytest

from export_pipeline import export, storage
from export_pipeline.config.paths import stem
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources import expansion
from export_pipeline.transforms.sources.detect import detect
from tests.servers import anywhere, gcs, gcs_emulator, minio, s3  # noqa: F401
from tests.sources.test_detect import LFS, MODEL, ZIP, checkpoint, lay_out, under

GRAPH = b'node { name: "x" op: "Placeholder" }'


def hdf5(**attributes):
    with h5py.File(content := io.BytesIO(), "w") as file:
        file.attrs.update(attributes)
    return content.getvalue()


def tar(files, compression="gz", kind=tarfile.SYMTYPE):
    """Text stands for a link."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = kind, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o120777 if isinstance(content, str) else 0o100644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def unpacked(folder, content):
    (folder / "sent").write_bytes(content)
    return detect(folder / "sent").unpacked(folder / "work")


def mlmodel(flavour):
    return f"flavors:\n  python_function: {{code: code}}\n  {flavour}\n".encode()


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize(
    ("files", "kind", "found"),
    [
        (under("."), "savedmodel", "sent"),
        (under("9") | under("10") | {"code/source.tar.gz": tar(MODEL)}, "savedmodel", "10"),
        (
            under("export/Servo/17") | checkpoint("model.ckpt-5") | {"graph.pbtxt": GRAPH},
            "savedmodel",
            "17",
        ),
        (under("m") | under("__MACOSX/m") | under(".old"), "savedmodel", "m"),
        ({"a\\b\\saved_model.pb": b"x"}, "savedmodel", "b"),
        ({"m.h5": hdf5(model_config="{}"), "w.h5": hdf5(), "labels.txt": b"0 a"}, "keras", "m.h5"),
        ({"v/m.keras": ZIP}, "keras", "m.keras"),
        ({"MLmodel": mlmodel("keras: {}")} | under("data/model"), "savedmodel", "model"),
        (checkpoint("run/c-1") | checkpoint("run/c-2"), "checkpoint", "c-2"),
        ({"net/graph.pbtxt": GRAPH, "net/map.pbtxt": b"item {}"}, "frozen_graph", "graph.pbtxt"),
    ],
)
def test_the_one_model_is_found(tmp_path, pack, files, kind, found):
    source = unpacked(tmp_path, pack(files))
    assert (source.kind, source.path.name) == (kind, found)


@pytest.mark.parametrize(
    "content",
    [tar({"g": GRAPH}, how) for how in ("", "bz2", "xz")] + [gzip.compress(GRAPH)],
    ids=["tar", "bz2", "xz", "gzip"],  # gzip's bytes hold the time, and workers must agree on ids.
)
def test_each_compression_is_known_by_its_content(tmp_path, content):
    assert unpacked(tmp_path, content).path.read_bytes() == GRAPH


@pytest.mark.parametrize("pack", [tar, zipped])
def test_links_inside_become_files_and_macos_litter_is_left_out(tmp_path, pack):
    links = {"1/assets/v.txt": "../../alias", "alias": "blob", "latest": "1", "loop": "loop"}
    files = {"1/saved_model.pb": b"x", "blob": b"words", "1/assets/._v.txt": b"x"}
    asset, _ = unpacked(tmp_path, pack(files | links)).files
    assert (asset.name, asset.read_bytes(), asset.is_symlink()) == ("v.txt", b"words", False)


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b"x"}, "sent holds no model. Its files are 'notes.txt'"),
        (under("a") | under("b/c"), "sent holds several models: 'a' and 'b/c'"),
        (MODEL | {"old/m.keras": ZIP}, "several models"),
        (MODEL | {"../../escaped": b"x"}, "entry that leaves its folder: ../../escaped"),
        (MODEL | {"a\\..\\..\\escaped": b"x"}, "entry that leaves its folder"),
        (MODEL | {"assets/v": "../../escaped"}, "link that leaves its folder: assets/v"),
        (MODEL | {"assets/v": "/escaped"}, "link that leaves its folder"),
        (MODEL | {"saved_model.pb": LFS}, "^[^ ]*/sent/saved_model.pb is a Git LFS pointer"),
        (MODEL | {"zeros": bytes(2 << 20)}, "sent would expand"),
        ({"a": bytes(600_000), "b": "a"}, "sent would expand"),
        ({str(number): b"" for number in range(11)}, "entries; the limit is 10"),
    ],
)
def test_bad_archives_are_refused_by_name(tmp_path, monkeypatch, pack, files, message):
    monkeypatch.setattr(expansion, "FREE_BYTES", 1 << 20)
    monkeypatch.setattr(expansion, "MAX_ENTRIES", 10)
    with pytest.raises(ExportError, match=message) as refusal:
        unpacked(tmp_path, pack(files))
    assert "unpacked-" not in str(refusal.value)
    assert not list(tmp_path.rglob("escaped"))


def test_damage_is_not_taken_for_the_end(tmp_path):
    plain, packed = tar(MODEL, ""), tar(MODEL)
    bad_header, bad_checksum = plain[:1024] + b"?" + plain[1025:], packed[:-8] + bytes(8)
    for content in (packed[:-20], bad_checksum, bad_header, zipped(MODEL)[:-30]):
        with pytest.raises(ExportError, match="sent is damaged or cut short"):
            unpacked(tmp_path, content)


def test_a_dry_run_refuses_a_bad_archive(anywhere, tmp_path):  # noqa: F811
    storage.write_bytes(good := f"{anywhere}/good.tgz", tar(MODEL))
    storage.write_bytes(bad := f"{anywhere}/bad.tgz", tar(under("a") | under("b")))
    plan = functools.partial(export, model_dir=tmp_path / "out", dry_run=True)
    assert plan(good).status == "planned"
    for keys in ({"source": bad}, {"source": good, "weights": [{"restore": {"from": bad}}]}):
        with pytest.raises(ExportError, match=f"^{re.escape(bad)} holds several models"):
            plan(**keys)
    assert not (tmp_path / "out").exists()


def test_an_archive_is_fetched_and_unpacked(anywhere, tmp_path):  # noqa: F811
    storage.write_bytes(location := f"{anywhere}/shop.tar.gz", tar(under("1")))
    assert storage.fetch_source(location, tmp_path / "work").saved_model.name == "1"
    assert stem(f"{anywhere}/*.tar.gz", location) == "shop"


@pytest.mark.parametrize(
    ("flavour", "file"),
    [
        ("tensorflow: {saved_model_dir: tfmodel}", "tfmodel/saved_model.pb"),
        ("tensorflow: {data: data, save_format: tf}", "data/model/saved_model.pb"),
        ("keras: {data: data}", "data/model.keras"),
        ("keras: {data: model.h5}", "model.h5"),
    ],
)
def test_mlmodel_says_which_files_are_the_model(anywhere, flavour, file):  # noqa: F811
    for name, content in {"MLmodel": mlmodel(flavour), file: ZIP, "code/a.py": b"1/0"}.items():
        storage.write_bytes(f"{anywhere}/m/{name}", content)
    assert list(map(str, detect(storage.path_at(f"{anywhere}/m")).files)) == [
        f"{anywhere}/m/{file}"
    ]


@pytest.mark.parametrize(
    ("flavour", "message"),
    [
        ("sklearn: {}", "flavors 'python_function' and 'sklearn'"),
        ("keras: {data: ../other}", "leaves its folder"),
        ("keras: {data: data}", "holds none"),
        ("keras: !!python/object/apply:print [1]", "not plain YAML"),
    ],
)
def test_other_mlflow_folders_are_explained(tmp_path, flavour, message):
    lay_out(tmp_path, {"m/MLmodel": mlmodel(flavour)} | under("other"))
    with pytest.raises(ExportError, match=message):
        detect(tmp_path / "m")

import hashlib
import random
import sys
import threading
from glob import glob
from pathlib import Path

import pytest

from export_pipeline import storage
from export_pipeline.storage.backend import Entry
from export_pipeline.storage.parallel import Transfer
from export_pipeline.storage.schemes import backend_for
from export_pipeline.transforms.progress import listening


def fill(root, *names):
    for name in names:
        storage.write_bytes(f"{root}/{name}", name.encode())


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_write_read_and_remove(anywhere):
    fill(anywhere, "a/b/c", "a/d", "ab")
    storage.write_bytes(f"{anywhere}/ab", b"again")
    assert storage.exists(f"{anywhere}/a/b")

    storage.remove_tree(f"{anywhere}/a")

    assert not storage.exists(f"{anywhere}/a")
    assert storage.read_bytes(f"{anywhere}/ab") == b"again"
    with pytest.raises(storage.Missing, match="a/d does not exist"):
        storage.read_bytes(f"{anywhere}/a/d")


def test_only_the_first_create_succeeds(anywhere, tmp_path):
    """The emulator refuses the second only if the request carries `ifGenerationMatch=0`."""
    backend, location = backend_for(anywhere), f"{anywhere}/claim"
    assert backend.create(location, b"first", str(tmp_path))
    assert not backend.create(location, b"second", str(tmp_path))
    assert storage.read_bytes(location) == b"first"


def test_a_folder_goes_up_and_down_in_pieces_with_progress(bucket, tmp_path):
    files = {"big": random.Random(0).randbytes(17 << 20), "empty": b"", "a b/ü.gz": b"not gzip"}
    for name, data in files.items():
        storage.write_bytes(tmp_path / "model" / name, data)
    seen = {"uploading": [], "downloading": []}

    with listening(lambda label, done, total: seen[label].append(done / total)):
        storage.upload(tmp_path / "model", f"{bucket}/model")
        fetched = storage.fetch(f"{bucket}/model/", tmp_path / "fetched")

    assert fetched.name == "model"
    assert {name: (fetched / name).read_bytes() for name in names_in(fetched)} == files
    for shares in seen.values():
        assert shares[-1] == 1
        assert any(0.01 < share < 0.99 for share in shares)
    assert storage.checksum(f"{bucket}/model/big") == hashlib.sha256(files["big"]).hexdigest()


def test_fetching_a_file_a_checkpoint_prefix_and_a_glob(bucket, tmp_path):
    parts = ["ckpt-1.data-00000-of-00002", "ckpt-1.data-00001-of-00002", "ckpt-1.index"]
    fill(f"{bucket}/run", *parts, "ckpt-10.index", "a/rows.csv", "b/rows.csv", "b/[old].txt")

    def fetch(name):
        return storage.fetch(f"{bucket}/{name}", tmp_path / "fetched")

    prefix = fetch("run/ckpt-1")
    assert (prefix.name, names_in(prefix.parent)) == ("ckpt-1", parts)
    files = [fetch("run/a/rows.csv"), fetch("run/b/rows.csv"), fetch("run/b/[old].txt")]
    assert [file.read_text() for file in files] == ["a/rows.csv", "b/rows.csv", "b/[old].txt"]
    matches = map(Path, storage.glob(fetch("run/*/*.csv")))
    assert [file.read_text() for file in matches] == ["a/rows.csv", "b/rows.csv"]
    assert len(names_in(fetch("") / "run")) == 7
    with pytest.raises(storage.Missing, match="run/ckpt does not exist"):
        fetch("run/ckpt")


def test_a_folder_of_versions_can_give_only_its_newest(bucket, tmp_path):
    fill(bucket, "m/9/saved_model.pb", "m/010/saved_model.pb", "m/tmp-11/saved_model.pb")
    fetched = storage.fetch_source(f"{bucket}/m", tmp_path).path
    assert (fetched.name, len(names_in(tmp_path))) == ("010", 1)


def test_a_local_path_is_not_fetched(tmp_path):
    assert storage.fetch("models/a", tmp_path) == Path("models/a")


def test_folder_markers_are_not_files_but_are_removed(s3, tmp_path, minio):
    fill(s3, "m/file")
    minio.client().put_object(Bucket=s3.removeprefix("s3://"), Key="m/assets/")
    assert names_in(storage.fetch(f"{s3}/m", tmp_path)) == ["file"]
    storage.remove_tree(f"{s3}/m")
    assert not storage.exists(s3)


def test_a_key_cannot_lead_out_of_the_folder(gcs, tmp_path, monkeypatch):
    # The real services take such a key; neither server here does.
    listed = {"../../../outside": Entry(size=1, modified=0)}
    monkeypatch.setattr(backend_for(gcs), "files", lambda _: listed)
    with pytest.raises(storage.StorageError, match="cannot be the name of a local file"):
        storage.fetch(f"{gcs}/m", tmp_path / "a/b")
    assert list(tmp_path.iterdir()) == []


def test_globs_match_as_pythons_do(anywhere, tmp_path):
    names = ["a/1/x.pb", "a/2/x.pb", "a/.hidden/x.pb", "ab/x.pb", "b.pb", "c.txt"]
    fill(anywhere, *names)
    fill(tmp_path / "mirror", *names)
    for pattern in ["*", "a/*", "a*/x.pb", "?.pb", "[bc].*", "**/*.pb", "a/.*/*", "b.pb", "z*"]:
        expected = glob(pattern, root_dir=tmp_path / "mirror", recursive=True)  # noqa: PTH207
        found = storage.glob(f"{anywhere}/{pattern}")
        assert found == sorted(f"{anywhere}/{name}" for name in expected), pattern


def test_brackets_in_a_name_that_exists_are_literal(anywhere):
    fill(anywhere, "run[1]/a.csv", "run1/b.csv")
    assert storage.glob(f"{anywhere}/run[1]/*.csv") == [f"{anywhere}/run[1]/a.csv"]
    assert storage.glob(f"{anywhere}/run[12]/*.csv") == [f"{anywhere}/run1/b.csv"]


def test_content_ids_follow_the_content_alone(anywhere):
    def ids_after(data):
        storage.write_bytes(f"{anywhere}/m/weights", data)
        return storage.content_ids(f"{anywhere}/m")

    assert ids_after(b"one") == ids_after(b"one") != ids_after(b"two")


def test_a_failure_stops_the_files_that_are_under_way():
    transfer, under_way = Transfer("uploading", 1), threading.Event()

    def move(name):
        while name == "endless":
            under_way.set()
            transfer.advance(0)
        under_way.wait()
        raise storage.StorageError("the cause")

    with pytest.raises(storage.StorageError, match="the cause"):
        transfer.each(move, ["endless", "failing"])


def test_an_unknown_scheme_is_refused():
    with pytest.raises(storage.StorageError, match="hdfs:// is not supported"):
        storage.exists("hdfs://localhost/models")


def test_s3_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.delitem(sys.modules, "export_pipeline.storage.s3", raising=False)
    with pytest.raises(storage.StorageError, match="`s3` extra"):
        storage.exists("s3://bucket/model")

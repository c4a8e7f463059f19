"""Storage that fails gives a clear error, and leaves every earlier version as it was."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from export_pipeline import ExportError, storage
from export_pipeline.transforms.progress import listening
from tests.servers import GcsEmulator, Minio, bucket_on
from tests.versions.support import Site, model_files

ROOT = Path(__file__).parents[2]
BIG = {"saved_model.pb": bytes(20 << 20)}

_PUBLISH_TOO_MUCH = """
import json, os, sys
from export_pipeline import ExportError
from tests.versions.support import Site

site = Site(*sys.argv[1:])
report = {}
for label in ("first", "second"):
    try:
        site.publish(label, files={"saved_model.pb": bytes(4 << 20)})
    except ExportError as error:
        report[label] = str(error)
    if label == "first":
        report["beside"] = os.listdir(os.path.dirname(site.model_dir))
        before = site.read(site.publish("small").number)
report |= {"same": site.read(1) == before, "numbers": site.numbers(), "left": site.leftovers()}
print(json.dumps(report))
"""

_PUBLISH = "import sys; from tests.versions.support import Site; Site(*sys.argv[1:]).publish('b')"


def run(*words):
    return subprocess.run(list(map(str, words)), cwd=ROOT, capture_output=True, text=True)


def require(wrapper, reason):
    try:
        if run(*wrapper, "true").returncode == 0:
            return
    except FileNotFoundError:
        pass
    pytest.skip(reason)


def test_a_full_disk(tmp_path):
    """The disk is a real one of 1 MB, which only the child can see."""
    small = tmp_path / "small"
    small.mkdir()
    mount = 'mount -t tmpfs -o size=1m none "$0" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, small]
    require(wrapper, "a small disk needs a mount namespace, which this system does not give")

    done = run(*wrapper, sys.executable, "-c", _PUBLISH_TOO_MUCH, small / "model", tmp_path)

    report = json.loads(done.stdout or pytest.fail(done.stderr))
    assert report.pop("first").startswith(f"{small}: the disk is full")
    assert report.pop("second").startswith(f"{small}/model: the disk is full")
    assert report == {"beside": [], "same": True, "numbers": [1], "left": []}


def test_a_read_only_folder(disk):
    # Root may write anywhere, so the child gives up that one power.
    wrapper = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else ["env"]
    require(wrapper, "as root, permissions can be tested only through setpriv")
    disk.publish("a")
    before = disk.read(".")
    output = Path(disk.model_dir).parent
    folders = [path for path in (output, *output.rglob("*")) if path.is_dir()]
    for folder in folders:
        folder.chmod(0o555)

    for model_dir in (disk.model_dir, output / "new"):
        done = run(*wrapper, sys.executable, "-c", _PUBLISH, model_dir, disk.scratch)
        assert f"StorageError: {output}" in done.stderr
        assert "read-only" in done.stderr.splitlines()[-1]

    for folder in folders:
        folder.chmod(0o755)
    assert disk.read(".") == before
    assert os.listdir(output) == ["model"]  # noqa: PTH208


@pytest.mark.parametrize("model_dir", ["file", "file/model"])
def test_a_file_in_the_way(tmp_path, model_dir):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ExportError, match="a file stands where a folder is needed"):
        Site(str(tmp_path / model_dir), tmp_path).publish("a")
    assert (tmp_path / "file").read_text() == "mine"


def test_a_missing_bucket_does_not_pass_for_an_empty_one(bucket, tmp_path):
    site = Site(f"{bucket}-missing/model", tmp_path)
    for act in (site.store.versions, lambda: site.publish("a"), lambda: site.write("a", b"")):
        with pytest.raises(ExportError, match=r"there is no bucket 'test-\w+-missing'"):
            act()


def test_wrong_or_no_credentials_for_s3(s3, tmp_path, monkeypatch):
    site = Site(f"{s3}/model", tmp_path)
    site.publish("a")
    before = site.backend.files(site.model_dir)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-password")
        with pytest.raises(ExportError, match=r"access denied.*AWS_SECRET_ACCESS_KEY"):
            site.publish("b")
        with pytest.raises(ExportError, match="access denied"):
            storage.upload(site.folder({"a": b"a"}), f"{s3}/a")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(ExportError, match="no AWS credentials"):
            site.publish("b")
    assert site.backend.files(site.model_dir) == before


@pytest.mark.usefixtures("gcs")
def test_wrong_credentials_for_gcs(tmp_path):
    with pytest.raises(ExportError, match=r"access denied.*GOOGLE_APPLICATION_CREDENTIALS"):
        Site("gs://locked/model", tmp_path).publish("a")


@pytest.mark.parametrize(("stage", "numbers"), [("storing", [1, 2]), ("publishing", [1, 2, 3])])
def test_an_s3_server_that_dies_mid_upload(tmp_path, monkeypatch, stage, numbers):
    with Minio() as server:
        site = Site(f"{bucket_on(server, monkeypatch)}/model", tmp_path)
        site.publish("a")
        with (
            listening(lambda label, done, _: label == stage and done and server.kill()),
            pytest.raises(storage.Unreachable, match="stopped answering"),
        ):
            site.publish("b", files=BIG)
        server.start()

        monkeypatch.setattr("export_pipeline.versions.workspaces.EXPIRE_SECONDS", 0)
        site.publish("c")
        assert (site.numbers(), site.leftovers()) == (numbers, [])
        assert site.model_in(1) == model_files("a")
        assert not any(site.store.check(v, thorough=True) for v in site.store.versions())


def test_a_gcs_server_that_freezes_mid_upload(tmp_path, monkeypatch):
    with GcsEmulator() as server:
        site = Site(f"{bucket_on(server, monkeypatch)}/model", tmp_path)
        site.publish("a")
        with monkeypatch.context() as patch:
            patch.setattr("export_pipeline.storage.gcs.TIMEOUT", 1.0)
            with (
                listening(lambda _, done, __: done and server.process.send_signal(signal.SIGSTOP)),
                pytest.raises(storage.Unreachable, match="stopped answering"),
            ):
                site.publish("b", files=BIG)
        server.process.send_signal(signal.SIGCONT)
        assert (site.numbers(), site.model_in(1)) == ([1], model_files("a"))


def test_an_s3_server_that_never_answers(s3, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("export_pipeline.storage.s3.TIMEOUT", 0.1)
        with pytest.raises(storage.Unreachable, match="ReadTimeoutError"):
            Site(f"{s3}/model", tmp_path).publish("a")

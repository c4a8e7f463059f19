"""Real object stores on loopback, with made-up credentials or none.

The fixtures `s3` and `gcs` give the URL of a new, empty bucket, and set the environment that
clients in this process and its children need. `anywhere` runs a test on a folder and on both.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path

import pytest

_TOOLS = Path(__file__).parents[1] / ".tools/minio/bin"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def unavailable(reason):
    """Skips a test, except in CI, where a missing server is a fault."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason)
    pytest.skip(reason)


class Server:
    """A process on a free port. It can be killed and started again, and is killed on exit."""

    health = "/"

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="object-store-"))
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        log = self.folder / "log"
        with log.open("w") as output:
            self.process = self.launch(stdout=output, stderr=output)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _DIRECT.open(self.url + self.health, timeout=10):
                return
            time.sleep(0.05)
        raise RuntimeError(f"{type(self).__name__} did not start:\n{log.read_text()}")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Minio(Server):
    health = "/minio/health/cluster"
    USER, PASSWORD = "made-up-user", "made-up-password"

    def launch(self, **streams):
        executable = shutil.which("minio") or shutil.which("minio", path=_TOOLS)
        if not executable or not importlib.util.find_spec("boto3"):
            unavailable("S3 tests need boto3 and MinIO: run .ci/install-minio")
        return subprocess.Popen(
            [
                *(executable, "server", self.folder / "data", "--quiet"),
                *("--address", f"127.0.0.1:{self.port}", "--certs-dir", self.folder / "certs"),
            ],
            env={
                "HOME": str(self.folder),
                "MINIO_ROOT_USER": self.USER,
                "MINIO_ROOT_PASSWORD": self.PASSWORD,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
                "MINIO_CALLHOME_ENABLE": "off",
            },
            **streams,
        )

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": self.USER,
            "AWS_SECRET_ACCESS_KEY": self.PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def client(self):
        """Call it with `environment` in force."""
        import boto3

        return boto3.client(
            "s3",
            endpoint_url=self.url,
            aws_access_key_id=self.USER,
            aws_secret_access_key=self.PASSWORD,
        )

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"


class GcsEmulator(Server):
    def launch(self, **streams):
        if not importlib.util.find_spec("gcp_storage_emulator"):
            unavailable("GCS tests need gcp-storage-emulator: run make install")
        script = Path(__file__).with_name("gcs_emulator.py")
        return subprocess.Popen([sys.executable, "-P", script, str(self.port)], **streams)

    @property
    def environment(self):
        return {"STORAGE_EMULATOR_HOST": self.url}

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        request = urllib.request.Request(
            f"{self.url}/storage/v1/b",
            json.dumps({"name": name}).encode(),
            {"Content-Type": "application/json"},
        )
        _DIRECT.open(request, timeout=60).close()
        return f"gs://{name}"


def bucket_on(server, monkeypatch):
    """Points clients at `server`, and at none of the user's own accounts. Returns a new bucket."""
    theirs = "AWS_" if isinstance(server, Minio) else ("GOOGLE_", "STORAGE_EMULATOR_")
    for name in [name for name in os.environ if name.startswith(theirs)]:
        monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server.new_bucket()


@pytest.fixture(scope="session")
def minio():
    with Minio() as server:
        yield server


@pytest.fixture(scope="session")
def gcs_emulator():
    with GcsEmulator() as server:
        yield server


@pytest.fixture
def s3(minio, monkeypatch):
    return bucket_on(minio, monkeypatch)


@pytest.fixture
def gcs(gcs_emulator, monkeypatch):
    return bucket_on(gcs_emulator, monkeypatch)


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["disk", "s3", "gcs"])
def anywhere(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "output")
    return request.getfixturevalue(request.param)

"""What real buckets do to large models, and MinIO and the emulator do only through a proxy."""

import contextlib
import os
import re
import signal
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from export_pipeline import storage
from export_pipeline.transforms.progress import listening
from tests.proxy import proxy
from tests.versions.support import DATA, Site, exit_code, start

BIG = {"saved_model.pb": b"graph", DATA: bytes(17 << 20)}  # Stored in parts.
SHORT = 0.5


@pytest.fixture
def through(monkeypatch):
    """Sends the requests for a bucket through a proxy that calls `alter`."""
    with contextlib.ExitStack() as stack:

        def route(bucket, alter):
            name = "AWS_ENDPOINT_URL" if bucket.startswith("s3:") else "STORAGE_EMULATOR_HOST"
            monkeypatch.setenv(name, stack.enter_context(proxy(os.environ[name], alter)))

        yield route


def test_a_gcs_download_that_is_cut_after_the_deadline_resumes(gcs, through, monkeypatch, tmp_path):
    data, starts = os.urandom(1 << 20), []
    storage.write_bytes(f"{gcs}/weights", data)

    def trickle():
        for place in range(0, 8 << 16, 1 << 16):
            time.sleep(SHORT / 4)
            yield data[place : place + (1 << 16)]

    def cut_once(exchange):
        if "alt=media" in exchange.path:
            starts.append(int(re.search(r"\d+", exchange.request_headers.get("Range", "0"))[0]))
            if len(starts) == 1:
                exchange.pieces = trickle()
            else:
                exchange.status, exchange.body = 206, data[starts[-1] :]

    through(gcs, cut_once)
    monkeypatch.setattr("export_pipeline.storage.gcs.TIMEOUT", SHORT)
    assert storage.fetch(f"{gcs}/weights", tmp_path).read_bytes() == data
    assert starts[-1] == 8 << 16


def test_a_slow_copy_on_the_server_is_waited_for(bucket, through, monkeypatch, tmp_path):
    slow = []

    def dawdle(exchange):
        completes = exchange.method == "POST" and "uploadId" in exchange.path
        if (
            completes
            or "rewriteTo" in exchange.path
            or "x-amz-copy-source" in exchange.request_headers
        ):
            slow.append(exchange.path)
            time.sleep(SHORT * 2.5)

    through(bucket, dawdle)
    for module in ("s3", "gcs"):
        monkeypatch.setattr(f"export_pipeline.storage.{module}.TIMEOUT", SHORT * 2)
    site = Site(bucket, tmp_path)
    folder = site.folder(BIG if bucket.startswith("s3:") else {DATA: b"small"})
    storage.upload(folder / DATA, f"{bucket}/a")
    site.backend.copy(f"{bucket}/a", f"{bucket}/b", lambda _: None)
    assert site.backend.stat(f"{bucket}/b").size == (folder / DATA).stat().st_size
    assert len(slow) == len(set(slow)) > 0


def test_a_check_downloads_nothing_where_copies_get_new_tags(bucket, through, tmp_path):
    """As with SSE-KMS and CMEK."""
    fetched = []

    def retag(exchange):
        query = parse_qs(urlsplit(exchange.path).query)
        if "work" in query.get("prefix", [""])[0]:
            exchange.body = re.sub(rb'(<ETag>|"md5Hash": ")', rb"\1staged", exchange.body)
        if exchange.method == "GET" and "variables.data" in exchange.path:
            fetched.append(exchange.path)

    through(bucket, retag)
    site = Site(f"{bucket}/model", tmp_path)
    version = site.publish("a")
    assert b"staged" in site.read(".export-pipeline/claims")["1"]
    fetched.clear()
    assert (site.store.check(version), fetched) == ([], [])
    site.write(f"1/{DATA}", b"weights of z")
    assert site.store.check(version) == [f"{DATA} does not match its checksum"]


def test_every_listing_suits_an_s3_directory_bucket(s3, through, tmp_path):
    prefixes = []
    through(s3, lambda seen: prefixes.extend(parse_qs(urlsplit(seen.path).query).get("prefix", ())))
    site = Site(f"{s3}/model", tmp_path)
    site.publish_each("ab")
    site.store.rollback()
    site.store.prune(1)
    assert storage.fetch(f"{s3}/model/3/{DATA}", tmp_path).read_bytes() == b"weights of a"
    assert {prefix[-1] for prefix in prefixes} == {"/"}


def _die_installing(site):
    def die(label, done, total):
        if label == "publishing" and done > total / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with listening(die):
        site.publish("big", files=BIG)


def test_a_kill_during_the_copy_into_place_leaves_no_upload_open(s3, minio, tmp_path):
    site = Site(f"{s3}/model", tmp_path)

    def pending():
        found = minio.client().list_multipart_uploads(Bucket=s3.removeprefix("s3://"))
        keys = [upload["Key"] for upload in found.get("Uploads", ())]
        return [key for key in keys if key.startswith("model/")]  # MinIO lists every bucket's.

    assert exit_code(start(_die_installing, site)) == -signal.SIGKILL
    assert pending() == [f"model/1/{DATA}"]
    site.store.recover()
    assert (pending(), site.model_in(1) == BIG) == ([], True)

"""Google Cloud Storage."""

import contextlib
import http.client
import io
import mimetypes
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import requests
import urllib3
from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud.storage import Blob, Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.cloud.storage.retry import DEFAULT_RETRY

from export_pipeline.storage.backend import Advance, Entry, Missing, Sink, StorageError
from export_pipeline.storage.bucket import COPY_TIMEOUT, Bucket, no_answer, no_bucket
from export_pipeline.storage.local import DISK
from export_pipeline.storage.locations import split_url

# Of one request. One that times out is tried once more: 40 s for a silent server.
TIMEOUT = 20.0
_DEADLINE = 1.5
_CHUNK = 16 << 20
_BUSY = (408, 429, 500, 502, 503, 504)
_SILENCE = (
    exceptions.RetryError,
    TransportError,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    ConnectionError,
)
_CREDENTIALS = (
    "Run `gcloud auth application-default login`, or check GOOGLE_APPLICATION_CREDENTIALS"
)


def _entry(blob: Any) -> Entry:
    # Composite objects have no MD5, and 32 bits alone are too few to call a model unchanged.
    return Entry(blob.size, blob.updated.timestamp(), blob.md5_hash or f"#{blob.generation}")


def _retry_options(read_timeout: float | None = None) -> dict[str, Any]:
    wait = read_timeout or TIMEOUT
    retry = DEFAULT_RETRY.with_timeout(wait * _DEADLINE).with_delay(initial=0.25, maximum=4.0)
    return {"timeout": (TIMEOUT, wait), "retry": retry}


class _WatchedFile(io.FileIO):
    def __init__(self, path: Path, advance: Advance) -> None:
        super().__init__(path)
        self._advance, self._furthest = advance, 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.tell() > self._furthest:  # A retry reads some bytes twice.
            self._advance(self.tell() - self._furthest)
            self._furthest = self.tell()
        return data


class GCS(Bucket):
    def __init__(self) -> None:
        with self.explaining("gs://"):
            self._client = Client(project=None)

    def _bucket(self, location: str) -> Any:
        try:
            return self._client.bucket(split_url(location)[1])
        except (ValueError, IndexError) as error:
            raise no_bucket(location) from error

    def _blob(self, location: str) -> Any:
        return Blob(split_url(location)[2], self._bucket(location))

    @contextlib.contextmanager
    def _needing_bucket(self, location: str) -> Iterator[None]:
        """For a request that needs no object, so that only the bucket can be missing."""
        with self.explaining(location):
            try:
                yield
            except exceptions.NotFound as error:
                raise no_bucket(location) from error

    def listing(
        self, location: str, prefix: str, *, shallow: bool = False
    ) -> Iterator[tuple[str, Entry | None]]:
        with self._needing_bucket(location):
            blobs = self._bucket(location).list_blobs(
                prefix=prefix, delimiter="/" if shallow else None, **_retry_options()
            )
            yield from ((blob.name, _entry(blob)) for blob in blobs)
            yield from ((folder, None) for folder in blobs.prefixes)

    def stat(self, location: str) -> Entry | None:
        key = split_url(location)[2]
        if not key or key.endswith("/"):
            return None
        with self.explaining(location):
            blob = self._bucket(location).get_blob(key, **_retry_options())
        return _entry(blob) if blob else None

    def read(self, location: str, size: int | None = None) -> bytes:
        part = {"start": 0, "end": size - 1, "checksum": None} if size else {}
        with self.explaining(location):
            return self._blob(location).download_as_bytes(**part, **_retry_options())

    def write(self, location: str, data: bytes) -> None:
        self._put(location, data)

    def read_revision(self, location: str) -> tuple[bytes, str]:
        # The generation first: if a write comes in between, `replace` fails, as it should.
        with self.explaining(location):
            blob = self._blob(location)
            blob.reload(**_retry_options())
        return self.read(location), str(blob.generation)

    def replace(self, location: str, data: bytes, revision: str | None) -> bool:
        return self._put(location, data, if_generation_match=int(revision or 0))

    def _put(self, location: str, data: bytes, **condition: int) -> bool:
        kind = mimetypes.guess_type(location)[0] or "application/octet-stream"
        with self._needing_bucket(location):
            try:
                self._blob(location).upload_from_string(data, kind, **condition, **_retry_options())
            except exceptions.PreconditionFailed:
                if condition:
                    return False
                raise
        return True

    def download(self, location: str, sink: Sink) -> None:
        heard = time.monotonic()

        def take(chunk: bytes) -> None:
            nonlocal heard
            sink(chunk)
            heard = time.monotonic()

        def is_worth_retrying(error: Exception) -> bool:
            is_busy = isinstance(error, InvalidResponse) and error.response.status_code in _BUSY
            is_recent = time.monotonic() - heard < TIMEOUT * _DEADLINE
            return (is_busy or isinstance(error, _SILENCE)) and is_recent

        # The client resumes where it was cut off, but its own deadline runs from the first byte.
        options = _retry_options()
        options["retry"] = options["retry"].with_timeout(None).with_predicate(is_worth_retrying)
        with self.explaining(location):
            self._blob(location).download_to_file(SimpleNamespace(write=take), **options)

    def upload(self, path: Path, location: str, advance: Advance) -> None:
        blob = self._blob(location)
        blob.chunk_size = _CHUNK
        with self._needing_bucket(location), _WatchedFile(path, advance) as file:
            blob.upload_from_file(file, size=path.stat().st_size, **_retry_options())

    def copy(self, location: str, target: str, advance: Advance) -> None:
        source, copy = self._blob(location), self._blob(target)
        token, before = None, 0
        with self.explaining(location):
            while True:
                token, done, _ = copy.rewrite(source, token=token, **_retry_options(COPY_TIMEOUT))
                advance(done - before)
                before = done
                if not token:
                    return

    def delete(self, location: str) -> None:
        with self.explaining(location), contextlib.suppress(exceptions.NotFound):
            self._blob(location).delete(**_retry_options())

    def explain(self, error: Exception, location: str) -> StorageError | None:
        if isinstance(error, _SILENCE):
            return no_answer(location, error)
        if isinstance(error, exceptions.NotFound):
            return Missing(f"{location} does not exist.")
        if isinstance(error, GoogleAuthError | exceptions.Unauthorized | exceptions.Forbidden):
            return StorageError(
                f"{location}: access denied: the credentials are missing, wrong, or lack the "
                f"right ({error}). {_CREDENTIALS}."
            )
        if isinstance(error, DataCorruption):
            return StorageError(f"{location}: the bytes were damaged on the way. Run again.")
        if isinstance(error, exceptions.GoogleAPIError | InvalidResponse):
            return StorageError(f"{location}: the server refused: {error}")
        return DISK.explain(error, location)

"""Amazon S3, and servers that speak its protocol and honour `If-None-Match`."""

import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import boto3
from boto3.exceptions import RetriesExceededError, S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config
from s3transfer.exceptions import RetriesExceededError as TransferRetriesExceededError

from export_pipeline.storage.backend import Advance, Entry, Missing, Sink, StorageError
from export_pipeline.storage.bucket import COPY_TIMEOUT, Bucket, folder_prefix, no_answer, no_bucket
from export_pipeline.storage.local import DISK
from export_pipeline.storage.locations import split_url

# A silent server costs three tries, and for a large upload three more to abort it: one minute.
TIMEOUT = 9.0
_TRIES = 3
_CONFLICT_TRIES = 8
_SLOW_CALLS = ("copy_object", "upload_part_copy", "complete_multipart_upload")
_PART = 16 << 20
_TRANSFER = TransferConfig(
    multipart_threshold=_PART,
    multipart_chunksize=_PART,
    max_concurrency=4,
    num_download_attempts=2,
    preferred_transfer_client="classic",
)
_SILENCE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    RetriesExceededError,
    TransferRetriesExceededError,
)
_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


def _address(location: str) -> dict[str, str]:
    _, bucket, key = split_url(location)
    return {"Bucket": bucket, "Key": key}


def _status(error: Any) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _entry(item: dict[str, Any]) -> Entry:
    return Entry(item["Size"], item["LastModified"].timestamp(), item["ETag"].strip('"'))


def _client(session: Any, read_timeout: float) -> Any:
    config = Config(
        connect_timeout=TIMEOUT,
        read_timeout=read_timeout,
        retries={"mode": "standard", "total_max_attempts": _TRIES},
        max_pool_connections=40,
    )
    return session.client("s3", config=config)


class S3(Bucket):
    def __init__(self) -> None:
        with self.explaining("s3://"):
            session = boto3.session.Session()
            try:
                self._client, patient = (_client(session, wait) for wait in (TIMEOUT, COPY_TIMEOUT))
            except ValueError as error:
                raise StorageError(f"s3://: {error}. Check AWS_ENDPOINT_URL.") from error
        # A client has one timeout, and a managed transfer takes one client.
        for call in _SLOW_CALLS:
            setattr(self._client, call, getattr(patient, call))

    def listing(
        self, location: str, prefix: str, *, shallow: bool = False
    ) -> Iterator[tuple[str, Entry | None]]:
        query = {"Bucket": split_url(location)[1], "Prefix": prefix}
        if shallow:
            query["Delimiter"] = "/"
        with self.explaining(location):
            for page in self._client.get_paginator("list_objects_v2").paginate(**query):
                yield from ((item["Key"], _entry(item)) for item in page.get("Contents", ()))
                yield from ((item["Prefix"], None) for item in page.get("CommonPrefixes", ()))

    def stat(self, location: str) -> Entry | None:
        _, bucket, key = split_url(location)
        if not key or key.endswith("/"):
            return None
        with self.explaining(location):
            try:
                head = self._client.head_object(Bucket=bucket, Key=key)
            except exceptions.ClientError as error:
                # HEAD gives no reason, such as a missing bucket, and a listing does. In a directory
                # bucket, its prefix must end in a slash.
                self._client.list_objects_v2(Bucket=bucket, Prefix=f"{key}/", MaxKeys=1)
                if _status(error) == 404:
                    return None
                raise
        return _entry(head | {"Size": head["ContentLength"]})

    def read(self, location: str, size: int | None = None) -> bytes:
        part = {"Range": f"bytes=0-{size - 1}"} if size else {}
        with self.explaining(location):
            return self._client.get_object(**_address(location), **part)["Body"].read()

    def write(self, location: str, data: bytes) -> None:
        with self.explaining(location):
            self._client.put_object(**_address(location), Body=data)

    def read_revision(self, location: str) -> tuple[bytes, str]:
        with self.explaining(location):
            answer = self._client.get_object(**_address(location))
            return answer["Body"].read(), answer["ETag"]

    def replace(self, location: str, data: bytes, revision: str | None) -> bool:
        condition = {"IfMatch": revision} if revision else {"IfNoneMatch": "*"}
        with self.explaining(location):
            for attempt in range(_CONFLICT_TRIES):
                try:
                    self._client.put_object(**_address(location), Body=data, **condition)
                    return True
                except exceptions.ClientError as error:
                    if _status(error) == 412 or (revision and _status(error) == 404):
                        return False
                    if _status(error) != 409:  # Another write is under way, and may yet fail.
                        raise
                time.sleep(0.05 * 2**attempt)
        raise StorageError(f"{location}: the server keeps reporting a conflict. Run again.")

    def download(self, location: str, sink: Sink) -> None:
        with self.explaining(location):
            self._client.download_fileobj(
                **_address(location), Fileobj=SimpleNamespace(write=sink), Config=_TRANSFER
            )

    def upload(self, path: Path, location: str, advance: Advance) -> None:
        with self.explaining(location):
            self._client.upload_file(
                str(path), **_address(location), Callback=advance, Config=_TRANSFER
            )

    def copy(self, location: str, target: str, advance: Advance) -> None:
        with self.explaining(location):
            self._client.copy(
                _address(location), **_address(target), Callback=advance, Config=_TRANSFER
            )

    def delete(self, location: str) -> None:
        with self.explaining(location):
            self._client.delete_object(**_address(location))

    def abort_uploads(self, location: str) -> None:
        bucket, prefix = split_url(location)[1], folder_prefix(location)
        # MinIO takes a prefix for one whole key, so there the bucket's list is filtered here.
        query = {"Prefix": prefix} if ".amazonaws." in self._client.meta.endpoint_url else {}
        pages = self._client.get_paginator("list_multipart_uploads")
        with self.explaining(location):
            try:
                for upload in pages.paginate(Bucket=bucket, **query).search("Uploads"):
                    if upload and upload["Key"].startswith(prefix):
                        self._client.abort_multipart_upload(
                            Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                        )
            except exceptions.ClientError as error:
                # These parts cost money but harm no version: lacking the right must not block.
                if _status(error) not in (403, 404):
                    raise

    def explain(self, error: Exception, location: str) -> StorageError | None:
        if isinstance(error, S3UploadFailedError) and isinstance(error.__context__, Exception):
            error = error.__context__
        if isinstance(error, _SILENCE):
            return no_answer(location, error)
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return StorageError(f"{location}: no AWS credentials were found. {_CREDENTIALS}.")
        if isinstance(error, exceptions.BotoCoreError):
            return StorageError(f"{location}: {error}")
        if not isinstance(error, exceptions.ClientError):
            return DISK.explain(error, location)
        details = error.response.get("Error", {})
        code = details.get("Code")
        if code == "NoSuchBucket":
            return no_bucket(location)
        if _status(error) == 404:
            return Missing(f"{location} does not exist.")
        if _status(error) in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
            return StorageError(
                f"{location}: access denied ({code}): the credentials are wrong, or lack the "
                f"right. {_CREDENTIALS}."
            )
        return StorageError(f"{location}: the server refused ({code}): {details.get('Message')}")

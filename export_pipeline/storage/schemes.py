"""Which backend serves a location. A new kind of storage is added here."""

import functools
import os
import threading

from export_pipeline.storage.backend import Backend, StorageError
from export_pipeline.storage.local import DISK
from export_pipeline.storage.locations import is_remote, split_url

_CLIENT_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_")
_connecting = threading.Lock()


def backend_for(location: str) -> Backend:
    if not is_remote(location):
        return DISK
    scheme = split_url(location)[0]
    if scheme not in ("gs", "s3"):
        raise StorageError(
            f"{location}: {scheme}:// is not supported. Give a local path, gs:// or s3://."
        )
    settings = frozenset(
        item for item in os.environ.items() if item[0].startswith(_CLIENT_SETTINGS)
    )
    with _connecting:
        return _connect(scheme, os.getpid(), settings)


@functools.lru_cache(maxsize=4)
def _connect(scheme: str, process: int, settings: object) -> Backend:
    """A client is shared until the process forks, or the settings that it read change."""
    if scheme == "gs":
        from export_pipeline.storage.gcs import GCS

        return GCS()
    try:
        from export_pipeline.storage.s3 import S3
    except ModuleNotFoundError as error:
        raise StorageError(
            "s3:// needs boto3. Run `pip install boto3`, or install with the `s3` extra."
        ) from error
    return S3()

import pytest

from tests.servers import anywhere, bucket, gcs, gcs_emulator, minio, s3  # noqa: F401
from tests.versions.support import Site


@pytest.fixture
def site(anywhere, tmp_path):  # noqa: F811
    """An empty model folder, on each kind of storage in turn."""
    return Site(f"{anywhere}/model", tmp_path)


@pytest.fixture
def disk(tmp_path):
    return Site(str(tmp_path / "output/model"), tmp_path)


@pytest.fixture
def remote(bucket, tmp_path):  # noqa: F811
    return Site(f"{bucket}/model", tmp_path)

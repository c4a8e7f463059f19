import pytest

from tests.servers import minio, s3  # noqa: F401


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    from tests.inspection.models import save_scorer

    return save_scorer(tmp_path_factory.mktemp("insight") / "scorer")


@pytest.fixture(scope="session")
def scorer_samples(tmp_path_factory):
    file = tmp_path_factory.mktemp("samples") / "rows.jsonl"
    file.write_text('{"x": [1, 0, 0, 0], "word": "red"}\n{"x": [0, 1, 2, 0], "word": "blue"}\n')
    return str(file)

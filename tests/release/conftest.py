import pytest

from tests.release.models import BAD, GOOD, classifier


@pytest.fixture(scope="package")
def good(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("good"), GOOD)


@pytest.fixture(scope="package")
def bad(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("bad"), BAD)

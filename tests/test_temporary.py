"""Any temporary folder will do."""

import os
import socket
import tempfile
from pathlib import Path

import pytest

from export_pipeline import export
from export_pipeline.transforms import temporary
from tests.pipeline.project import SCALE, write

NAMES = ["job[1]", "a*b?", "back\\slash", "a b", "größe", "\udcff", "long" * 40]


@pytest.fixture
def choose(monkeypatch):
    def choose(folder):
        Path(folder).mkdir(exist_ok=True)
        monkeypatch.setenv("TMPDIR", str(folder))
        monkeypatch.setattr(tempfile, "tempdir", None)

    monkeypatch.setattr(temporary, "_links", {})
    yield choose
    temporary.remove_links()


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_files_go_to_the_folder_under_a_plain_name(tmp_path, monkeypatch, choose, name):
    monkeypatch.chdir(tmp_path)
    choose(name)
    temporary.use_plain_name()
    link = Path(tempfile.gettempdir())
    assert str(link) == os.environ["TMPDIR"]
    assert name not in str(link)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(link / "listener"))
    assert [file.name for file in (tmp_path / name).iterdir()] == ["listener"]
    temporary.remove_links()
    assert not link.is_symlink()
    assert tempfile.gettempdir() == str(tmp_path / name)


def test_an_export_is_checked_in_a_folder_that_tensorflow_takes_for_a_pattern(tmp_path, choose):
    write(tmp_path, {"scale.py": SCALE})
    choose(tmp_path / "job[1] é")
    result = export(f"{tmp_path}/scale.py:build", tmp_path / "out", check=True)
    assert result.status == "checked"

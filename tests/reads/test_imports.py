import pytest

from export_pipeline.reads.imports import importable
from tests.pipeline.project import write

FILES = {
    "a.py": "import b",
    "b.py": "import a",
    "pack/__init__.py": "",
    "pack/c.py": "from . import d",
    "pack/d.py": "",
    "pack/e.py": "",
    "lib/f.py": "",
    "billing/settings.py": "",
}


@pytest.mark.parametrize(
    ("code", "sent"),
    [
        ("import os; NAME = 'a'", ""),
        ("def build():\n    import a", "a b"),
        ("from pack.c import x", "pack/__init__ pack/c pack/d"),
        ("import sys; sys.path.append(HERE / 'lib'); import f", "lib/f"),
        ("importlib.import_module('a')", "a b lib/f"),
        ("importlib.import_module(f'pack.{name}')", "lib/f pack/__init__ pack/c pack/d pack/e"),
    ],
)
def test_only_what_imports_lead_to(tmp_path, code, sent):
    write(tmp_path, FILES | {"model.py": code})
    found = importable([tmp_path / "model.py"], tmp_path, words=["lib.f"])

    assert set(found) == {tmp_path / f"{name}.py" for name in ["model", *sent.split()]}

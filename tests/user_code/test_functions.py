import os
import py_compile
import sys

import pytest

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.user_code.functions import call_builder, local_modules


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def test_a_builder_gets_its_arguments_and_the_modules_beside_it(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 3")
    # It must not displace the standard library's module of that name.
    (tmp_path / "json.py").write_text("import sizes\ndef build(depth): return depth * sizes.WIDTH")

    assert call_builder(f"{tmp_path}/json.py:build", {"depth": 2}) == 6
    assert hasattr(sys.modules["json"], "loads")
    own = [file for file in local_modules() if file.startswith(str(tmp_path))]
    assert own == [f"{tmp_path}/json.py", f"{tmp_path}/sizes.py"]
    assert not [file for file in local_modules() if "site-packages" in file]


@pytest.mark.parametrize("name", ["shop/nets.py:Net.make", "shop.nets:Net.make"])
def test_a_builder_in_a_package_can_import_its_siblings(tmp_path, monkeypatch, name):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").write_text("SIZE = 4")
    (tmp_path / "shop/nets.py").write_text("from . import SIZE\nclass Net:\n make = lambda: SIZE")
    monkeypatch.chdir(tmp_path)

    assert call_builder(name, {}) == 4


def test_stale_bytecode_is_never_run(tmp_path):
    files = {"helper.py": "N = 1", "net.py": "import helper\ndef build(): return helper.N, 1"}
    for name, text in files.items():
        (file := tmp_path / name).write_text(text)
        py_compile.compile(file)
        before = file.stat()
        file.write_text(text.replace("1", "2"))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert call_builder(f"{tmp_path}/net.py:build", {}) == (2, 2)


@pytest.mark.parametrize(
    ("code", "args", "message"),
    [
        ("def build():\n  return 1 / 0", {}, r"net.py\", line 2, in build(.|\n)*ZeroDivisionError"),
        ("def build(:", {}, r"Importing(.|\n)*SyntaxError"),
        ("import no_such_library", {}, "No module named 'no_such_library'"),
        ("def build():\n  raise SystemExit(0)", {}, "SystemExit"),
        ("def built(): pass", {}, "no function build. Did you mean 'built'"),
        ("build = 3", {}, "Name a function"),
        ("def build(size): pass", {"width": 1}, "`args` do not fit"),
    ],
)
def test_failures_show_the_users_frames_and_none_of_ours(tmp_path, code, args, message):
    (tmp_path / "net.py").write_text(code)

    with pytest.raises(ExportError, match=message) as caught:
        call_builder(f"{tmp_path}/net.py:build", args)

    assert "export_pipeline" not in str(caught.value)

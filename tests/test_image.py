"""The worker image is asked for with the launcher's versions. No test builds it."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_default_beam_is_the_locked_one():
    (beam,) = re.findall(r"^ARG BEAM=(.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert f"apache-beam=={beam}" in (ROOT / "requirements.lock").read_text().split()


def test_make_image_passes_on_the_launchers_versions(tmp_path):
    (tmp_path / "docker").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "docker").chmod(0o755)

    arguments = subprocess.check_output(
        ["make", "--silent", "--old-file=install", "image", f"BIN={Path(sys.executable).parent}"],
        cwd=ROOT,
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    )

    given = dict(re.findall(r"^--build-arg\n(\w+)=(.*)", arguments, re.MULTILINE))
    assert given["PYTHON"] == f"3.{sys.version_info.minor}"
    assert given["BEAM"] == importlib.metadata.version("apache-beam")
    for name in ("tensorflow", "keras", "tf-keras", "numpy", "ml-dtypes"):
        assert f"{name}=={importlib.metadata.version(name)}" in given["VERSIONS"].split()

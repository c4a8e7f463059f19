"""The commands, through the real executable."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import export_pipeline
from tests.cli import EXECUTABLE, command, environment
from tests.pipeline.project import SCALE, answer, numbers, save_scale, write
from tests.processes import is_gone, wait_for

CONFIGS = Path(__file__).parents[2] / "configs"

BUILDERS = """
import os
import signal
import time

import tensorflow as tf

from scale import build


def raises():
    return 1 / 0

def aborts():
    os.abort()

def segfaults():
    os.kill(os.getpid(), signal.SIGSEGV)

def hangs():
    time.sleep(600)

def exhausts():
    return bytearray(1 << 60)

def exits():
    raise SystemExit(0)

def meddles():
    import keras
    keras.mixed_precision.set_global_policy("mixed_float16")
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    from tensorflow.keras import layers
    assert layers.Dense.__module__.startswith("tf_keras")
    print("a print of the user's own")
    return build()

def innocent():
    import keras
    import transforms
    assert keras.mixed_precision.global_policy().name == "float32"
    assert "TF_USE_LEGACY_KERAS" not in os.environ
    return build(transforms.FACTOR)
"""

FLEET = """
output: out
defaults: {depends_on: []}
exports:
  - {name: raises, source: builders.py:raises}
  - {name: aborts, source: builders.py:aborts}
  - {name: segfaults, source: builders.py:segfaults}
  - {name: hangs, source: builders.py:hangs, timeout: 1}
  - {name: exhausts, source: builders.py:exhausts}
  - {name: exits, source: builders.py:exits}
  - {name: good-meddles, source: builders.py:meddles}
  - {name: good-innocent, source: builders.py:innocent}
  - {name: good-package, source: "package.inner:build", args: {factor: 8}}
  - {name: "good-{stem}", source: trained/*, depends_on: null}
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A run in which most builders misbehave, started from outside its project."""
    files = {
        "builders.py": BUILDERS,
        "scale.py": SCALE,
        "package/inner.py": SCALE,
        "transforms.py": "FACTOR = 7.0",
        "fleet.yaml": FLEET,
    }
    folder = write(tmp_path_factory.mktemp("fleet"), files)
    save_scale(folder / "trained/north", 3.0)
    save_scale(folder / "trained/south", 4.0)
    scratch = tmp_path_factory.mktemp("scratch")
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    done = command(
        "run", folder / "fleet.yaml", "--json", cwd=scratch, env={"TMPDIR": str(scratch)}
    )
    return folder, done, before, scratch


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("raises", ["builders.py", "return 1 / 0", "ZeroDivisionError"]),
        ("aborts", ["builders.py:aborts", "SIGABRT"]),
        ("segfaults", ["SIGSEGV"]),
        ("hangs", ["`timeout` is 1 s"]),
        ("exhausts", ["MemoryError"]),
        ("exits", ["SystemExit"]),
    ],
)
def test_a_bad_builder_is_explained_and_publishes_nothing(fleet, name, words):
    folder, done, *_ = fleet
    assert done.exports[name]["status"] == "failed"
    assert [word for word in words if word not in done.exports[name]["error"]] == []
    assert f"error: {name}: " in done.stderr
    assert not (folder / "out" / name).exists()


def test_the_others_still_publish(fleet):
    _, done, *_ = fleet
    good = {name: result["path"] for name, result in done.exports.items() if "good" in name}
    assert done.returncode == 1
    assert {name: answer(path) for name, path in good.items()} == {
        "good-meddles": 2.0,
        "good-innocent": 7.0,
        "good-package": 8.0,
        "good-north": 3.0,
        "good-south": 4.0,
    }


def test_stderr_has_only_progress_prints_and_errors(fleet):
    _, done, *_ = fleet
    opening = re.split("^(error|warning): ", done.stderr, flags=re.MULTILINE)[0].splitlines()
    assert [line for line in opening if not line.startswith("[")] == ["a print of the user's own"]
    assert "export_pipeline/" not in done.stderr


def test_a_run_leaves_only_its_versions_behind(fleet):
    folder, done, before, scratch = fleet
    published = [name for name, result in done.exports.items() if result["version"]]
    after = [f for f in folder.rglob("*") if f.is_file() and not f.is_relative_to(folder / "out")]
    assert {file: file.read_bytes() for file in after} == before
    assert {path.name for path in (folder / "out").iterdir()} == {*published, "models.config"}
    assert (folder / "out/models.config").read_text().count("base_path") == len(published)
    assert [path for path in scratch.rglob("*") if path.is_file()] == []


def imported_by(*args, cwd):
    """Runs the command, and returns it with the packages that it or any child imported."""
    done = command(*args, cwd=cwd, env={"PYTHONPROFILEIMPORTTIME": "1"})
    lines = [line for line in done.stderr.splitlines() if line.startswith("import time")]
    return done, {line.rpartition("|")[2].strip() for line in lines}


HEAVY = {"tensorflow", "apache_beam", "numpy", "keras", "pyarrow", "boto3"}


def test_an_unchanged_run_imports_nothing_heavy(fleet):
    done, imported = imported_by("run", "fleet.yaml", "--only=good-*", "--json", cwd=fleet[0])
    assert [result["status"] for result in done.exports.values()] == ["unchanged"] * 5
    assert not imported & {*HEAVY, "export_pipeline.isolation.server"}
    assert "pydantic" in imported


def test_the_closing_table(fleet):
    done = command(
        "run", "fleet.yaml", "--dry_run", "--only=good-north", "--only=hangs", cwd=fleet[0]
    )
    header, hangs, north, _, tally = (line.split() for line in done.stdout.splitlines())
    assert (header[:3], header[-1]) == (["export", "status", "version"], "why")
    assert hangs == ["hangs", "planned", "no", "earlier", "version"]
    assert north[:3] == ["good-north", "unchanged", "1"]
    assert " ".join(tally) == "1 unchanged, 1 planned, in out"


def test_an_unchanged_run_starts_no_child(fleet, monkeypatch):
    monkeypatch.setattr("export_pipeline.pipeline.steps.prepare_children", pytest.fail)
    results = export_pipeline.run(fleet[0] / "fleet.yaml", only="good-*")
    assert {result.status for result in results} == {"unchanged"}


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["--help"], 0, "rollback"),
        (["export", "--help"], 0, "--max_error"),
        (["--version"], 0, f"export-pipeline {export_pipeline.__version__}"),
        ([], 2, "usage:"),
        (["run", "bad.yaml"], 2, "precision"),
        (["run", "absent.yaml"], 2, "absent.yaml"),
        (["run", "good.yaml", "--dry-run"], 2, "did you mean --dry_run?"),
        (["run", "good.yaml", "--runner=DaskRunner"], 2, "after a bare --"),
        (["run", "good.yaml", "--", "--runner=FlinkRunner"], 2, "--shared_disk"),
        (["run", "good.yaml", "--report=."], 2, "report cannot be written"),
        (["run", "good.yaml", "--flagfile=flags.txt"], 0, "planned"),
        (["--json", "run", "good.yaml", "--dry_run=true", "--noforce"], 0, '"status": "planned"'),
        (["run", "good.yaml", "--json", "--froce"], 2, '"error": "unknown argument --froce'),
        (["export", "scale.py:build", "out/${MODEL}"], 2, "${MODEL} is not expanded"),
        (["export", "scale.py:build", "gs:/bucket/m"], 2, "gs://BUCKET"),
        (["export", "absent", "out/m"], 2, "absent does not exist"),
        (["export", "scale.py:build", "out/m", "--precision=float17"], 2, "float16"),
        (["versions", "out"], 1, "no versions"),
    ],
)
def test_quick_answers_import_nothing_heavy_and_write_nothing(tmp_path, args, code, words):
    good = "output: out\nexports:\n  - {name: m, source: scale.py:build}\n"
    files = {"good.yaml": good, "bad.yaml": good.replace("}", ", precison: int8}")}
    write(tmp_path, files | {"scale.py": SCALE, "flags.txt": "--dry_run\n"})
    done, imported = imported_by(*args, cwd=tmp_path)
    assert done.returncode == code
    assert words in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert not imported & HEAVY
    assert not (tmp_path / "out").exists()


def test_the_demo(tmp_path):
    shutil.copytree(CONFIGS, tmp_path / "configs")
    done = command("run", "configs/demo.yaml", cwd=tmp_path, expect=0)
    heading, *lines = done.stdout.splitlines()
    details = dict(line.split(maxsplit=1) for line in lines)
    assert heading == "reviews: published serving/reviews/1 (no earlier version)"
    assert re.fullmatch(r"2.1 MB -> 1.\d MB \(0.5[0-4]\)", details["size"])
    assert details["tracked"] == "2 variables, 1 table, 1 asset"
    assert details["gate"] == "passed on 16 sample rows, in the C++ and Python loaders"
    # The model is right about every review except "Not good."
    assert details["accuracy"] == f"{15 / 16} -> {15 / 16}"
    assert (tmp_path / "serving/reviews/1/assets/review_words.txt").is_file()


def test_export_needs_no_beam_and_copes_with_awkward_names(tmp_path):
    model = "import transforms\nfrom scale import build as b\nbuild = lambda: b(transforms.FACTOR)"
    write(tmp_path, {"scale.py": SCALE, "transforms.py": "FACTOR = 7.0", "model.py": model})
    arguments = ["-m", "export_pipeline", "export", "model.py:build", "a* b]/[m?", "--json"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    (result,) = json.loads(done.stdout)["exports"]
    assert answer(result["path"]) == 7.0
    assert "apache_beam" not in done.stderr
    assert os.listdir(tmp_path / "a* b]") == ["[m?"]  # noqa: PTH208


STOPPABLE = """
import os
import time
from pathlib import Path

from scale import build

def stalls():
    if not Path("stalled").exists():
        Path("stalled").touch()
        time.sleep(600)
    return build()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_stopped_run_leaves_no_child_and_the_next_does_the_rest(tmp_path, monkeypatch, number):
    config = """
        output: out
        defaults: {depends_on: []}
        exports:
          - {name: slow, source: builders.py:stalls}
          - {name: a, source: builders.py:build}
          - {name: b, source: builders.py:build}
    """
    monkeypatch.chdir(
        write(tmp_path, {"scale.py": SCALE, "builders.py": STOPPABLE, "c.yaml": config})
    )
    with subprocess.Popen(
        [EXECUTABLE, "run", "c.yaml"], env=environment(), stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            wait_for(Path("stalled").exists)
            wait_for(Path("out/b/1").exists)  # The stalled export holds nothing back.
            children = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.send_signal(number)
        said = run.communicate()[1]
    if number == signal.SIGKILL:
        wait_for(lambda: all(is_gone(child.pid) for child in children))
    else:
        assert (run.returncode, said.splitlines()[-1]) == (
            128 + number,
            f"error: Stopped by {number.name}.",
        )
        assert all(is_gone(child.pid) for child in children)
        assert sorted(path.name for path in Path("out").iterdir()) == ["a", "b"]
    statuses = [result.status for result in export_pipeline.run("c.yaml")]
    assert statuses == ["published", "unchanged", "unchanged"]
    assert [numbers(Path("out", name)) for name in ("slow", "a", "b")] == [[1]] * 3
    assert list(Path("out").glob(".*")) == []

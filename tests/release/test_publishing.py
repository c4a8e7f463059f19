"""The release check in whole exports."""

import functools
import shutil
import signal
from pathlib import Path

import pytest

import export_pipeline
from export_pipeline.isolation import ChildDied
from export_pipeline.pipeline import publishing, steps
from export_pipeline.transforms.errors import ExportError, Refused
from tests.cli import command
from tests.pipeline.project import numbers
from tests.release.models import BAD_ACCURACY, X, labelled_rows

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def export(tmp_path):
    region = ["secret-place"] * 5 + ["elsewhere"] * (len(X) - 5)
    rows = labelled_rows(tmp_path / "rows.npz", region=region)
    return lambda model, **keys: export_pipeline.export(model, tmp_path / "out", **rows, **keys)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_check_is_made_again_when_another_gets_in(export, good, bad, tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        shutil.copytree(good, tmp_path / "out/1")
        return publishing.publish(*arguments)

    monkeypatch.setattr(publishing, "publish", overtaken)
    with pytest.raises(Refused, match="worse than the live version 1"):
        export(bad)
    assert numbers(tmp_path / "out") == [1]


def test_slices_are_in_the_result_and_not_in_the_version(export, good, bad, tmp_path):
    shutil.copytree(bad, tmp_path / "out/1")
    shutil.copytree(good, tmp_path / "out/2")
    result = export(good, slices="region", baseline=1).to_json()
    assert (result["version"], result["quality"]["accuracy"]["live"]) == (3, BAD_ACCURACY)
    assert [one["value"] for one in result["slices"]] == ["elsewhere", "secret-place"]
    assert "'secret-place'" in result["warnings"][-1]
    published = b"".join(filter(None, files_in(tmp_path / "out").values()))
    assert b"secret-place" not in published
    assert b"elsewhere" not in published
    with pytest.raises(ExportError, match=r"names version 9.* 1, 2 and 3"):
        export(good, baseline=9)


def test_a_live_version_that_crashes_tensorflow_is_replaced(export, good, tmp_path, monkeypatch):
    def crashing(*arguments, real=steps.run_in_child, **options):
        if any(getattr(work, "live", None) for work in arguments):
            raise ChildDied("Segmentation fault.", -signal.SIGSEGV)
        return real(*arguments, **options)

    monkeypatch.setattr(steps, "run_in_child", crashing)
    shutil.copytree(good, tmp_path / "out/1")
    result = export(good)
    assert (result.version, "crashes TensorFlow" in result.warnings[-1]) == (2, True)


def test_check_writes_only_its_summary(good, bad, tmp_path):
    rows = labelled_rows(tmp_path / "rows.npz")["samples"]
    for version in ("better/1", "better/2", "worse/1"):
        shutil.copytree(good, tmp_path / "serving" / version)
    (config := tmp_path / "config.yaml").write_text(f"""
        output: serving
        defaults: {{samples: {rows}, label: label, keep_versions: 1, source: {good}}}
        exports: [{{name: better}}, {{name: worse, source: {bad}}}, {{name: first}}]
    """)
    before = files_in(tmp_path / "serving")
    done = command("run", config, "--check", "--report=pr.md", "--json", cwd=tmp_path, expect=1)
    assert [one["status"] for one in done.exports.values()] == ["checked", "failed", "checked"]
    assert done.exports["better"]["quality"]["accuracy"]["live"] == 1
    assert files_in(tmp_path / "serving") == before
    summary = (tmp_path / "pr.md").read_text()
    assert "1 failed, 2 checked" in summary
    assert "### Try <code>first</code>" in summary
    assert f"| accuracy | 1.0000 | {BAD_ACCURACY:.4f} | {BAD_ACCURACY:.4f} |" in summary


def test_check_gives_the_size_that_is_then_published(good, tmp_path):
    export = functools.partial(export_pipeline.export, good, tmp_path / "out", verify="none")
    checked, version = export(check=True), Path(export().path)
    published = sum(len(content) for content in files_in(version).values() if content)
    assert checked.bytes == pytest.approx(published, abs=16)  # The fingerprint has a random id.
    assert (version / "assets.extra/export.json").stat().st_size > 500


@pytest.mark.slow
def test_the_nightly_retrain_is_published_once_and_refused_once(tmp_path):
    config = shutil.copytree(CONFIGS, tmp_path / "configs") / "nightly.yaml"
    command("run", config, expect=0)
    tuesday = command("run", config, env={"NIGHT": "tuesday"}, expect=1)
    assert "Where island is 'North Rock'" in tuesday.stderr
    assert "worse than the live version 1" in tuesday.stderr
    assert numbers(tmp_path / "serving/penguins") == [1]

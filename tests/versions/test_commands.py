import pytest

from tests.cli import command
from tests.versions.support import DATA, model_files

GATE = {"max_error": 0.00042, "min_agreement": 0.995, "accuracy": {"result": 794 / 872}}


def test_versions_rollback_and_prune(site):
    site.write_foreign("001")
    site.publish("a", plan={"precision": "float16"}, gate=GATE)
    site.publish("b", plan={"precision": None, "source_precision": "float32"})

    rolled = command("rollback", site.model_dir, "--json", expect=0).json
    assert rolled == {"version": 4, "path": f"{site.model_dir}/4", "restores": 2}

    rows = command("versions", site.model_dir, "--json", "--check", expect=0).json["versions"]
    assert [(row["version"], row["precision"], row["held"], row["gate"]) for row in rows] == [
        (1, None, False, None),
        (2, "float16", False, GATE),
        (3, "float32", True, {}),
        (4, "float16", False, GATE),
    ]
    assert rows[0]["bytes"] == sum(map(len, model_files("001").values()))

    pruned = command("prune", site.model_dir, "--keep=1", "--json", expect=0).json
    assert (pruned["pruned"], pruned["kept"], site.numbers()) == ([1, 2, 3], [4], [4])


def test_what_people_read(disk):
    version = disk.publish("a", plan={"precision": "[red]\x1b[2Jint8"}, gate=GATE)
    disk.publish("b")

    assert "version 3, with the bytes of version 1" in command("rollback", disk.model_dir).stdout
    table = command("versions", disk.model_dir, expect=0).stdout
    first, second, third = table.splitlines()[1:]
    for cell in (
        version.created[:10],
        "[red]",
        f"{version.bytes} bytes",
        "0.00042",
        "99.50%",
        "91.06%",
    ):
        assert cell in first
    assert "\x1b" not in table
    assert "held" in second
    assert "rollback to 1" in third

    plan = command("prune", disk.model_dir, "--keep=1", "--dry_run", expect=0).stdout
    assert plan.startswith("Would delete versions 1, 2")
    assert disk.numbers() == [1, 2, 3]


def test_check_finds_what_a_glance_cannot(disk):
    disk.publish("a")
    disk.write(f"1/{DATA}", model_files("z")[DATA])
    assert command("versions", disk.model_dir, expect=0).stderr == ""
    checked = command("versions", disk.model_dir, "--check", expect=1)
    assert f"version 1: {DATA} does not match its checksum" in checked.stderr


@pytest.mark.parametrize("words", [["versions"], ["rollback"], ["prune", "--keep=1"]])
def test_a_folder_without_versions(tmp_path, words):
    done = command(words[0], tmp_path / "typo", *words[1:], expect=1)
    assert "typo has no versions" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_keeping_nothing_is_bad_usage(disk):
    disk.publish("a")
    assert "at least 1" in command("prune", disk.model_dir, "--keep=0", expect=2).stderr
    assert disk.numbers() == [1]


def test_versions_imports_nothing_heavy(disk):
    disk.publish("a")
    log = command("versions", disk.model_dir, env={"PYTHONPROFILEIMPORTTIME": "1"}, expect=0).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    heavy = {"tensorflow", "apache_beam", "numpy", "pydantic", "boto3", "google.cloud.storage"}
    assert "export_pipeline.versions" in imported
    assert not imported & heavy

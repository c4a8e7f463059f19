import errno
import fcntl
import hashlib
import json
import math
import os
from pathlib import Path

import pytest

from export_pipeline import ExportError, storage
from export_pipeline.versions import Manifest
from export_pipeline.versions.notices import passed_over
from tests.versions.support import DATA, MANIFEST, exit_code, model_files, start


def test_versions_count_up_and_hold_the_files_with_their_checksums(site):
    files = model_files("b") | {
        "assets/empty": b"",
        "assets/wörter #1 100%?.tfrecord.gz": bytes(range(256)) + b"\r\n--\r\n",
    }
    site.publish("a")
    version = site.publish("b", files=files, settings={"precision": "int8"})

    assert (version.number, version.path) == (2, f"{site.model_dir}/2")
    assert site.numbers() == [1, 2]
    assert site.model_in(2) == files
    assert version.bytes == sum(map(len, site.read(2).values()))
    manifest = json.loads(site.read(2)[MANIFEST])
    assert (manifest["format_version"], manifest["key"]) == (1, "b")
    assert manifest["files"] == {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    }
    assert site.store.newest() == version
    assert site.leftovers() == []


def test_a_retried_export_publishes_once_even_after_pruning(site):
    site.publish_each("ab")
    assert site.publish("a, second attempt", export_id="a").number == 1
    assert site.model_in(1) == model_files("a")

    site.store.prune(1)
    assert site.publish("a, third attempt", export_id="a").number == 1
    assert site.numbers() == [2]


def test_a_retry_needs_no_files(disk):
    disk.publish("a")
    version = disk.store.publish(disk.scratch / "gone", Manifest(key="a", source_key="a"), "a")
    assert version.number == 1


def test_a_number_is_not_used_again_after_a_delete_by_hand(site):
    site.publish_each("ab")
    site.delete_version(1)
    site.delete_version(2)
    assert site.store.newest() is None
    assert site.publish("c").number == 3
    with pytest.raises(ExportError, match="version_number 2 is taken"):
        site.publish("d", number=2)


def test_other_tools_versions_are_carried_on_from_and_left_alone(site):
    for name in ("007", "1712345678", "temp-1712345679", str(2**63)):
        site.write_foreign(name)

    assert site.publish("a").number == 1712345679
    versions = site.store.versions()
    assert [version.number for version in versions] == [7, 1712345678, 1712345679]
    assert (versions[0].manifest, versions[0].problems) == (None, ())
    assert site.model_in("007") == model_files("007")

    site.delete_version("007")
    with pytest.raises(ExportError, match="version_number 7 is taken"):
        site.store.check_number(7)


def test_a_number_of_the_users_own(site):
    site.store.check_number(5000)
    assert passed_over(site.model_dir, 5000, site.store.numbers()) is None
    assert site.publish("a", number=5000).number == 5000
    assert site.publish("a", number=5000).number == 5000
    with pytest.raises(ExportError, match="version_number 5000 is taken"):
        site.publish("b", number=5000)
    assert site.model_in(5000) == model_files("a")

    site.store.check_number(40)
    assert "lower than version 5000" in passed_over(site.model_dir, 40, site.store.numbers())
    assert site.publish("c", number=40).number == 40
    assert site.publish("d").number == 5001
    assert site.leftovers() == []


def test_numbers_end_where_servings_do(disk):
    with pytest.raises(ExportError, match="must be from 0"):
        disk.store.check_number(2**63)
    disk.publish("a", number=2**63 - 1)
    with pytest.raises(ExportError, match="no higher number"):
        disk.publish("b")


def _publish_two(site, writer):
    site.publish(f"{writer}")
    site.publish(f"twin by {writer}", export_id="twin")


def test_racing_publishers_all_succeed_with_different_numbers(site):
    writers = [start(_publish_two, site, writer) for writer in range(4)]
    assert [exit_code(writer) for writer in writers] == [0] * 4

    labels = [
        site.model_in(n)["saved_model.pb"].decode()[len("graph of ") :] for n in site.numbers()
    ]
    assert sorted(label[:4] for label in labels) == ["0", "1", "2", "3", "twin"]
    assert [site.model_in(number) for number in site.numbers()] == list(map(model_files, labels))
    assert site.leftovers() == []


def test_a_version_that_another_tool_slips_in_is_not_overwritten(disk, monkeypatch):
    disk.publish("a")
    rename = os.rename

    def beaten_to_it(source, target):
        monkeypatch.setattr(os, "rename", rename)
        disk.write_foreign("2")
        rename(source, target)

    monkeypatch.setattr(os, "rename", beaten_to_it)
    assert disk.publish("b").number == 3
    assert disk.model_in(2) == model_files("2")


@pytest.mark.parametrize(
    "names",
    [
        ["saved_model.pb", DATA, "variables/variables.index"],
        ["model.keras"],
        ["ckpt.index", "ckpt.data-00000-of-00001", "checkpoint"],
    ],
)
def test_in_a_bucket_the_model_file_comes_last_and_goes_first(remote, monkeypatch, names):
    steps = []

    def spy(method):
        real = getattr(remote.backend, method)

        def call(location, *rest):
            real(location, *rest)
            name = (rest[0] if method == "copy" else location).partition("/model/1/")[2]
            steps.append((method, name))

        monkeypatch.setattr(remote.backend, method, call)

    for method in ("copy", "delete"):
        spy(method)
    assert remote.publish("a", files=dict.fromkeys(names, b"x")).problems == ()
    remote.publish("b")
    remote.store.prune(1)

    order = [step for step in steps if step[1] in (*names, MANIFEST)]
    assert order[len(names) : len(names) + 2] == [("copy", names[0]), ("delete", names[0])]


def test_a_source_that_we_published_does_not_bring_its_manifest(disk):
    version = disk.publish("a", files=model_files("a") | {MANIFEST: b"{}"})
    assert version.manifest.key == "a"
    assert disk.store.check(version) == []


def test_the_manifest_is_strict_json(disk):
    disk.publish("a", gate={"max_error": math.inf, "outputs": [{"error": math.nan}]})
    manifest = json.loads(disk.read(1)[MANIFEST], parse_constant=pytest.fail)
    assert manifest["gate"] == {"max_error": "inf", "outputs": [{"error": "nan"}]}


def test_files_are_linked_unless_that_would_share_or_hide_them(disk):
    folder = disk.folder(model_files("a"))
    (folder / "assets").mkdir()
    os.link(folder / "saved_model.pb", disk.scratch / "the user's own")
    (folder / "variables/variables.index").chmod(0o600)

    version = Path(disk.store.publish(folder, Manifest(key="a", source_key="a"), "a").path)

    assert (version / DATA).samefile(folder / DATA)
    assert not (version / "saved_model.pb").samefile(folder / "saved_model.pb")
    assert (version / "variables/variables.index").stat().st_mode == (folder / DATA).stat().st_mode
    assert version.stat().st_mode == version.parent.stat().st_mode
    assert version.stat().st_mode == (folder / "assets").stat().st_mode
    assert (version / "assets").is_dir()


def test_everything_is_on_the_disk_before_the_rename_and_the_rename_after(disk, monkeypatch):
    disk.publish("a")
    steps, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(
        os, "fsync", lambda file: (fsync(file), steps.append(os.fstat(file).st_ino))
    )
    monkeypatch.setattr(os, "rename", lambda *paths: (rename(*paths), steps.append("rename")))

    version = Path(disk.publish("b").path)

    claim = version.parent / ".export-pipeline/claims/2"
    needed = {path.stat().st_ino for path in [version, *version.rglob("*"), claim, claim.parent]}
    assert needed <= set(steps[: steps.index("rename")])
    assert version.parent.stat().st_ino in steps[steps.index("rename") :]


def test_looking_creates_nothing(site):
    store = site.store
    store.recover()
    assert (store.versions(), store.holds().get("a"), store.prune(1)) == ([], None, [])
    assert not storage.exists(site.model_dir.removesuffix("/model"))


def test_a_failed_first_export_leaves_no_base_path(site, monkeypatch):
    def fail(*_):
        raise storage.StorageError(os.strerror(errno.EIO))

    monkeypatch.setattr(
        site.backend, "upload" if storage.is_remote(site.model_dir) else "create", fail
    )
    with pytest.raises(ExportError, match="Input/output"):
        site.publish("a")
    assert site.backend.children(site.model_dir.removesuffix("/model")) == []


def test_on_macos_a_sync_reaches_past_the_drives_cache(disk, monkeypatch):
    synced = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda file, call: synced.append((os.fstat(file), call)))
    weights = Path(disk.publish("a").path, DATA).stat()
    assert (weights.st_ino, 51) in [(found.st_ino, call) for found, call in synced]

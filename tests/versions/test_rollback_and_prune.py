import json

import pytest

from export_pipeline import ExportError
from export_pipeline.transforms.errors import Refused
from export_pipeline.versions import VersionStore
from tests.versions.support import DATA, MANIFEST, labelled, model_files, pinned


def numbers(versions):
    return [version.number for version in versions]


def flip_a_bit(site, number):
    data = site.read(number)[DATA]
    site.write(f"{number}/{DATA}", bytes([data[0] ^ 1]) + data[1:])


def test_a_rollback_republishes_old_bytes_and_holds_through_pruning(site):
    site.publish_each("ab")
    old = site.read(1)

    version = site.store.rollback()

    assert (version.number, version.restores) == (3, 1)
    assert site.read(3) == old
    assert numbers(site.store.prune(1)) == [1, 2]
    assert "version 2" in str(site.store.holds().get("b"))
    assert list(site.store.holds()) == ["b"]
    site.store.release("b")
    assert site.store.holds().get("b") is None


def test_rolling_back_again_goes_further_back(disk):
    disk.publish_each("abc")
    assert [disk.store.rollback().restores for _ in range(2)] == [2, 1]
    with pytest.raises(ExportError, match="no good version before version 1"):
        disk.store.rollback()
    assert [bool(disk.store.holds().get(source)) for source in "abc"] == [False, True, True]


def test_a_rollback_holds_all_that_it_passes_and_frees_what_it_restores(disk):
    disk.publish_each("abc")
    disk.delete_version(2)
    disk.store.rollback(to=1)
    assert [bool(disk.store.holds().get(source)) for source in "abc"] == [False, True, True]
    disk.store.rollback(to=3)
    assert [bool(disk.store.holds().get(source)) for source in "abc"] == [True, True, False]


def test_a_source_that_a_library_upgrade_broke_is_held_too(disk):
    disk.publish("old libraries", source_key="a")
    disk.publish("new libraries", source_key="a")
    disk.store.rollback()
    assert disk.store.holds().get("a")


def test_a_rollback_passes_over_damaged_and_rolled_back_versions(disk):
    disk.publish_each("ab")
    disk.store.rollback()
    disk.publish("c")
    flip_a_bit(disk, 3)
    assert disk.store.rollback().restores == 1


def test_a_rollback_shares_no_files_with_its_origin(disk):
    disk.publish_each("ab")
    version = disk.store.rollback()
    with open(f"{disk.model_dir}/1/{DATA}", "r+b") as file:  # noqa: PTH123
        file.write(b"rot")
    assert disk.store.check(version) == []


def test_a_rollback_to_another_tools_version(site):
    site.write_foreign("0007")
    site.publish("a")
    version = site.store.rollback()
    assert (version.number, version.problems) == (9, ())
    assert site.read(9) == model_files("0007")


@pytest.mark.parametrize(
    ("to", "reason"),
    [(9, "no version 9. Choose from 1, 2"), (2, "already the newest"), (1, "does not match")],
)
def test_a_rollback_that_cannot_be_done_changes_nothing(disk, to, reason):
    disk.publish_each("ab")
    flip_a_bit(disk, 1)
    with pytest.raises(ExportError, match=reason):
        disk.store.rollback(to)
    assert (disk.numbers(), disk.store.holds().get("b")) == ([1, 2], None)


def test_pruning_keeps_the_highest_and_has_a_dry_run(site):
    site.write_foreign("008")
    site.write("notes.txt", b"mine")
    site.publish_each("abc")
    before = site.backend.files(site.model_dir)

    assert numbers(site.store.prune(2, dry_run=True)) == [8, 9]
    assert site.backend.files(site.model_dir) == before
    assert numbers(site.store.prune(2)) == [8, 9]
    assert site.backend.children(site.model_dir) == [".export-pipeline", "10", "11", "notes.txt"]


def test_pruning_never_removes_the_last_good_version(site):
    site.publish_each("abcd")
    flip_a_bit(site, 4)
    site.delete("3/saved_model.pb")
    assert numbers(site.store.prune(1)) == [1, 3]
    assert site.model_in(2) == model_files("b")


def test_pruning_spares_a_low_number_that_was_just_published(disk):
    disk.publish("a", number=10)
    disk.publish("b", number=5)
    assert disk.store.prune(1, spare=5) == []


def test_pruning_removes_nothing_from_a_folder_that_holds_no_model(disk):
    disk.write("2023/photo.jpg", b"a")
    disk.write("2024/photo.jpg", b"b")
    assert disk.store.prune(1) == []
    assert disk.numbers() == [2023, 2024]


def test_a_pruned_version_that_is_brought_back_by_hand_stays(site):
    site.publish_each("ab")
    backup = site.read(1)
    site.store.prune(1)
    for name, data in backup.items():
        site.write(f"1/{name}", data)
    site.publish("c")
    assert site.read(1) == backup


def test_a_flipped_bit_is_found(site):
    version = site.publish("a")
    assert site.store.check(version) == site.store.check(version, thorough=True) == []
    flip_a_bit(site, 1)
    assert site.store.check(version) == [f"{DATA} does not match its checksum"]


@pytest.mark.parametrize(
    ("name", "data", "problem"),
    [
        (DATA, None, f"{DATA} is missing"),
        (DATA, b"cut", f"{DATA} has 3 bytes, not 12"),
        ("assets/extra", b"", "assets/extra is not in the manifest"),
        (MANIFEST, None, f"{MANIFEST} is missing"),
        (MANIFEST, b'{"format_ver', f"{MANIFEST} is damaged"),
        (MANIFEST, b"[]", f"{MANIFEST} is damaged"),
        (MANIFEST, b'{"format_version":1,"key":"","source_key":"","files":{"a":1}}', "is damaged"),
        (MANIFEST, b'{"format_version":1,"key":"a","source_key":"a"}', "lists no files"),
    ],
)
def test_a_damaged_newest_version_is_seen_and_can_be_replaced(disk, name, data, problem):
    disk.publish("a")
    disk.delete(f"1/{name}") if data is None else disk.write(f"1/{name}", data)
    assert problem in disk.store.check(disk.store.newest())[0]
    assert disk.publish("a", export_id="again").number == 2


def test_a_check_in_a_bucket_downloads_only_if_it_is_thorough(remote, monkeypatch):
    version = remote.publish("a", files={"model.keras": bytes(17 << 20)})  # Stored in parts.
    downloads, download = [], remote.backend.download
    monkeypatch.setattr(
        remote.backend, "download", lambda *args: (downloads.append(args[0]), download(*args))
    )
    assert (remote.store.check(version), downloads) == ([], [])
    assert remote.store.check(version, thorough=True) == []
    assert downloads == [f"{version.path}/model.keras"]


def test_every_record_says_its_format(disk):
    disk.publish_each("ab")
    disk.store.rollback()
    disk.store.prune(1)
    records = disk.read(".export-pipeline")
    assert {name.partition("/")[0] for name in records} == {"claims", "tries", "endings", "holds"}
    assert {json.loads(data)["format_version"] for data in records.values()} == {1}


def test_a_store_of_a_later_format_is_refused_but_new_fields_are_not(disk):
    disk.publish("a")
    disk.write(".export-pipeline/claims/2", b'{"format_version": 1, "novelty": true}')
    assert disk.publish("b").number == 3
    disk.write(".export-pipeline/claims/4", b'{"format_version": 2}')
    with pytest.raises(ExportError, match=r"format version 2.*Upgrade"):
        disk.publish("c")
    assert disk.numbers() == [1, 3]


def test_a_damaged_claim_still_keeps_its_number(disk):
    disk.publish("a")
    disk.write(".export-pipeline/claims/2", b"")
    assert disk.publish("b").number == 3


@pytest.mark.parametrize(
    ("rest", "entry", "left"),
    [
        (pinned(1), {}, [1, 4]),
        (labelled(canary=2), {}, [2, 4]),
        ("model_version_policy { latest { num_versions: 3 } }", {}, [2, 3, 4]),
        ("model_version_policy { all {} }", {}, [4]),
        (pinned(1), {"name": "alias"}, [1, 4]),
        (pinned(1), {"name": "alias", "base_path": "/models/model/"}, [1, 4]),
        (pinned(1), {"name": "other", "base_path": "/models/other"}, [4]),
    ],
)
def test_pruning_keeps_what_models_config_counts_on(disk, rest, entry, left):
    disk.publish_each("abcd")
    disk.configure(rest, **entry)
    disk.store.prune(1)
    assert disk.numbers() == left


def test_pruning_through_a_link_finds_the_config(disk):
    disk.publish_each("abc")
    disk.configure(pinned(1))
    (disk.scratch / "link").symlink_to(disk.model_dir)
    assert numbers(VersionStore(disk.scratch / "link").prune(1)) == [2]


def test_pruning_removes_nothing_while_the_config_cannot_be_read(site):
    site.publish_each("ab")
    site.configure("}{")
    with pytest.raises(ExportError, match="not a ModelServerConfig"):
        site.store.prune(1)
    assert site.numbers() == [1, 2]


def test_what_never_held_a_model_is_neither_pruned_nor_counted(site):
    site.write("5/notes.csv", b"mine")
    site.write("6", b"mine")
    site.publish_each("abc")
    site.write("2024/notes.csv", b"mine")
    assert numbers(site.store.prune(2)) == [7]
    assert site.numbers() == [5, 6, 8, 9, 2024]


KERAS = {"model.keras": b"zip"}


def test_a_training_format_never_goes_on_top_of_served_versions(disk):
    disk.publish("a", files=KERAS)
    disk.publish("b")
    for act in (lambda: disk.publish("c", files=KERAS), lambda: disk.store.rollback(1)):
        with pytest.raises(Refused, match="a folder of their own"):
            act()
    with pytest.raises(ExportError, match="no good version"):
        disk.store.rollback()
    assert (disk.numbers(), disk.store.holds(), disk.leftovers()) == ([1, 2], {}, [])


def test_pruning_keeps_a_saved_model_under_a_training_format(disk):
    disk.publish("a", files=KERAS, number=9)
    disk.publish("b", number=1)
    disk.publish("c", number=2)
    assert numbers(disk.store.prune(1)) == [1]


def publish_port(site, precision, source_key="a"):
    inputs = {"precision": precision}
    return site.publish(precision, source_key=source_key, notes={"inputs": inputs})


def test_of_the_restored_source_only_the_exports_are_held(disk):
    good = publish_port(disk, "float32", "code model")
    ports = [publish_port(disk, precision, "edited model") for precision in ("int8", "bfloat16")]
    disk.delete_version(2)
    disk.store.rollback(1)
    assert [disk.store.is_held(version) for version in (good, *ports)] == [False, True, True]
    assert all(hold.inputs for hold in disk.store.holds().values())
    disk.store.rollback(3)
    assert [disk.store.is_held(version) for version in (good, *ports)] == [True, True, False]


def test_a_first_release_hold_on_the_restored_source_outlasts_the_next_rollback(disk):
    disk.publish("good", source_key="a")
    disk.publish("bad port", source_key="a")
    disk.store.rollback()
    disk.publish("b")
    disk.store.rollback()
    assert disk.store.holds().get("a").version == 2

import pytest

from export_pipeline import ExportError, storage
from export_pipeline.versions import write_models_config
from export_pipeline.versions.promotion import LABELS_FLAG, promote
from tests.cli import command
from tests.versions.support import Site, labelled, pinned
from tests.versions.test_serving_config import models_in


class Server:
    """Serving's rule for labels, from `UpdateModelVersionLabelMap`, with the flag for new ones."""

    def __init__(self, site):
        self.site, self.labels, self.loaded = site, {}, set()

    def poll(self, _seconds=None):
        entry = models_in(self.site.config)["model"]
        for label, number in entry.version_labels.items():
            assert number in self.loaded or self.labels.get(label, number) == number, "refused"
        self.labels = dict(entry.version_labels)
        self.loaded = set(entry.model_version_policy.specific.versions)
        assert set(self.labels.values()) <= self.loaded <= set(self.site.numbers())
        return self.labels, self.loaded


def test_a_server_takes_every_step_from_canary_to_stable_and_back(site):
    server = Server(site)

    def step(label, to=None):
        promote(site.store, label, to, 600, server.poll)
        return server.poll()

    site.publish_each("ab")
    assert step("stable", 1) == ({"stable": 1}, {1})
    assert step("canary") == ({"stable": 1, "canary": 2}, {1, 2})
    (warning,) = site.store.warnings_for(site.publish("c"))
    assert "3 is not served until it is promoted" in warning
    write_models_config(site.model_dir.removesuffix("/model"), ["model"])
    assert server.poll() == ({"stable": 1, "canary": 2}, {1, 2})
    assert step("canary") == ({"stable": 1, "canary": 3}, {1, 3})
    assert step("stable") == ({"stable": 3, "canary": 3}, {3})
    assert step("stable", 2) == ({"stable": 2, "canary": 3}, {2, 3})


@pytest.mark.parametrize(
    ("policy", "label", "loaded"),
    [
        ("", "canary", [1, 3]),
        (pinned(2), "stable", [1, 2]),
        ("model_version_policy { latest { num_versions: 2 } }", "stable", [1, 2, 3]),
        ("model_version_policy { all {} }", "stable", []),
    ],
)
def test_what_was_loaded_for_others_stays_loaded(disk, policy, label, loaded):
    disk.publish_each("abc")
    disk.configure(policy)
    promote(disk.store, label, 1, sleep=pytest.fail)
    assert models_in(disk.config)["model"].model_version_policy.specific.versions == loaded


def test_a_new_entry_gets_the_servers_path_from_its_neighbours(disk):
    disk.publish("a")
    Site(disk.model_dir.replace("output/model", "output/other"), disk.scratch).publish("a")
    disk.configure("", name="other", base_path="/models/other")
    promote(disk.store, "stable")
    assert models_in(disk.config)["model"].base_path == "/models/model"


@pytest.mark.parametrize(
    ("label", "to", "reason"),
    [
        ("stable", 9, "no version 9. Choose from 1, 2, 3"),
        ("stable", 1, "no SavedModel"),
        ("stable", 2, "damaged"),
        ("stable", 3, "which has no version 3"),
        ("3", None, "--to=N"),
        ('a" }', None, "cannot be a label"),
    ],
)
def test_a_promotion_that_cannot_be_done_changes_nothing(disk, label, to, reason):
    disk.publish("a", files={"model.keras": b"zip"})
    disk.publish_each("bc")
    disk.delete("2/saved_model.pb")
    disk.configure("", base_path=disk.scratch)
    before = storage.read_bytes(disk.config)
    with pytest.raises(ExportError, match=reason):
        promote(disk.store, label, to)
    assert storage.read_bytes(disk.config) == before


def test_the_commands(disk):
    disk.publish_each("ab")
    assert LABELS_FLAG in command("promote", disk.model_dir, "stable", expect=0).stderr
    rolled = command("rollback", disk.model_dir, expect=0)
    assert "goes on serving version 2 as stable" in rolled.stderr
    assert f"promote {disk.model_dir} stable --to=3" in rolled.stderr
    moved = command("promote", disk.model_dir, "stable", "--wait=0", "--json", expect=0).json
    assert (moved["labels"], moved["loaded"], moved["warnings"]) == ({"stable": 3}, [3], [])
    assert "stable" in command("versions", disk.model_dir).stdout.splitlines()[3]


def test_a_new_version_says_when_stable_stays_behind(disk):
    disk.publish("a")
    disk.configure(labelled(stable=1) + " model_version_policy { all {} }")
    assert "not served as stable" in disk.store.warnings_for(disk.publish("b"))[0]


def test_a_new_version_says_when_it_pushes_a_labelled_one_out(disk):
    disk.publish("a")
    disk.configure(labelled(blue=1))
    assert "labelled blue" in disk.store.warnings_for(disk.publish("b"))[0]


def test_a_rollback_says_when_the_canary_stays_on_what_was_rolled_back(disk):
    disk.publish_each("ab")
    disk.configure(labelled(old=1, canary=2) + " model_version_policy { all {} }")
    (warning,) = disk.store.warnings_for(disk.store.rollback())
    assert "version 2 as canary" in warning
    assert "canary --to=3" in warning

"""Which version is live, and a publish that counts on it."""

import os
import signal
from pathlib import Path

import pytest

from export_pipeline.versions import Overtaken
from tests.versions.support import exit_code, labelled, model_files
from tests.versions.test_crashes import _frozen_at, _installing


@pytest.mark.parametrize(
    ("rest", "entry", "live"),
    [
        (labelled(stable=1, canary=2), {}, 1),
        (labelled(stable=1), {"base_path": "/models/model"}, 1),
        (labelled(stable=1), {"name": "alias"}, 1),
        (labelled(stable=1), {"name": "other", "base_path": "/models/other"}, 3),
        (labelled(canary=1), {}, 3),
        (labelled(stable=9), {}, 3),
        ("}{", {}, 3),
    ],
)
def test_live_is_stable_or_else_the_newest(disk, rest, entry, live):
    assert disk.store.live() is None
    disk.publish_each("abc")
    disk.configure(rest, **entry)
    assert disk.store.live().number == live


def test_an_empty_folder_hides_no_live_version(disk):
    disk.publish("a")
    Path(disk.store.model_dir, "2").mkdir()
    assert disk.store.live().number == 1


def test_a_publish_fails_once_another_version_is_live(site):
    site.publish("a", if_live=None)
    with pytest.raises(Overtaken, match=r"Version 1 .* went live"):
        site.publish("b", if_live=None)
    assert (site.numbers(), site.leftovers()) == ([1], [])
    assert site.publish("b", if_live=1).number == 2
    assert site.publish("b", if_live=1).number == 2


@pytest.mark.parametrize("rival", ["another", "b"])
def test_a_rival_between_the_last_look_and_the_claim(disk, monkeypatch, rival):
    disk.publish("a")
    live = disk.store.live()

    def beaten(*_):
        monkeypatch.undo()
        disk.publish(rival)
        return live

    monkeypatch.setattr("export_pipeline.versions.VersionStore.live", beaten)
    if rival == "b":
        assert disk.publish("b", if_live=1).number == 2
    else:
        with pytest.raises(Overtaken):
            disk.publish("b", if_live=1)
    assert disk.numbers() == [1, 2]


def test_a_rival_who_has_claimed_but_not_installed_counts(site):
    site.publish("a")
    writer = _frozen_at(_installing(site), site, "slow")
    try:
        with pytest.raises(Overtaken, match="Version 2"):
            site.publish("b", if_live=1)
    finally:
        os.kill(writer.pid, signal.SIGCONT)
    assert exit_code(writer) == 0
    assert (site.numbers(), site.model_in(2)) == ([1, 2], model_files("slow"))

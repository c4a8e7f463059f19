"""Real processes, killed or frozen at each of their writes in turn."""

import itertools
import json
import os
import signal
import sys
import threading

import psutil
import pytest

from export_pipeline import storage
from export_pipeline.transforms.progress import listening
from export_pipeline.versions import workspaces
from tests.versions.support import DATA, Site, exit_code, model_files, start

_DISK_WRITES = ("os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir")


def _before_each_write(site, act):
    """Calls `act(what)` ahead of everything that changes the store."""
    if not storage.is_remote(site.model_dir):
        sys.addaudithook(lambda event, args: event in _DISK_WRITES and act(f"{event} {args}"))
        return
    for name in ("write", "create", "upload", "copy", "delete"):

        def call(*args, name=name, real=getattr(site.backend, name)):  # noqa: B008
            act(f"{name} {args}")
            return real(*args)

        setattr(site.backend, name, call)


def _die_at(step, site, action, *args):
    steps = itertools.count(1)
    _before_each_write(site, lambda _: next(steps) == step and os.kill(os.getpid(), signal.SIGKILL))
    action(site, *args)


def _signal_at(words, number, site, action, *args):
    once = threading.Lock()

    def act(what):
        if all(word in what for word in words) and once.acquire(blocking=False):
            os.kill(os.getpid(), number)

    _before_each_write(site, act)
    action(site, *args)


def _crashes(site, prepare, action, *args):
    """Yields a new site after each kill, until there is a step that the action does not reach."""
    # The buckets take the same steps, so they share them out.
    first, stride = {"s3:": (1, 2), "gs:": (2, 2)}.get(site.model_dir[:3], (1, 1))
    for step in itertools.count(first, stride):
        scene = Site(f"{site.model_dir}-{step}", site.scratch)
        prepare(scene)
        code = exit_code(start(_die_at, step, scene, action, *args))
        if code == 0:
            assert step > 5
            return
        assert code == -signal.SIGKILL
        yield scene


def _loadable(site):
    """Versions that a server would load, which on disk must be all that it sees."""
    found = {number: site.model_in(number) for number in site.numbers()}
    if storage.is_remote(site.model_dir):
        return {number: files for number, files in found.items() if "saved_model.pb" in files}
    return found


def _prune(site):
    site.store.prune(1)


def _roll_back(site):
    site.store.rollback()


def _recover(site):
    site.store.recover()


def test_a_publisher_killed_at_any_step_is_retried_into_one_whole_version(site):
    for scene in _crashes(site, lambda scene: scene.write_foreign("1"), Site.publish, "b"):
        seen = _loadable(scene)
        assert seen in ({1: model_files("1")}, {1: model_files("1"), 2: model_files("b")})
        assert [version.number for version in scene.store.versions()] == list(seen)

        assert scene.publish("b").number == 2
        assert (scene.numbers(), scene.model_in(2)) == ([1, 2], model_files("b"))
        assert scene.leftovers() == []


def test_a_killed_first_publish_never_leaves_an_empty_base_path(disk):
    for scene in _crashes(disk, lambda _: None, Site.publish, "a"):
        assert not os.path.lexists(scene.model_dir) or _loadable(scene) == {1: model_files("a")}
        assert scene.publish("a").number == 1
        assert scene.leftovers() == []


def test_a_pruner_killed_at_any_step_leaves_whole_versions(site):
    def prepare(scene):
        scene.write_foreign("1")
        scene.write_foreign("2")

    for scene in _crashes(site, prepare, _prune):
        assert all(files == model_files(number) for number, files in _loadable(scene).items())
        scene.store.recover()
        assert scene.numbers() in ([2], [1, 2])
        assert all(scene.model_in(number) == model_files(number) for number in scene.numbers())
        assert scene.leftovers() == []


def test_a_killed_rollback_never_stands_without_its_hold(disk):
    for scene in _crashes(disk, lambda scene: scene.publish_each("ab"), _roll_back):
        scene.store.recover()
        if scene.numbers() != [1, 2]:
            assert (scene.numbers(), scene.read(3)) == ([1, 2, 3], scene.read(1))
            assert scene.store.holds().get("b")


def _installing(site):
    """Words that pick out the write by which version 2 comes to load."""
    if storage.is_remote(site.model_dir):
        return ("copy", f"{site.model_dir}/2/saved_model.pb")
    return ("os.rename", f"{site.model_dir}/2")


def _crash_while_installing(site):
    site.publish("a")
    writer = start(_signal_at, _installing(site), signal.SIGKILL, site, Site.publish, "b")
    assert exit_code(writer) == -signal.SIGKILL


def test_a_later_export_finishes_what_a_dead_writer_had_committed(site):
    _crash_while_installing(site)
    assert site.publish("c").number == 3
    assert _loadable(site) == {1: model_files("a"), 2: model_files("b"), 3: model_files("c")}
    assert site.leftovers() == []


def test_recovery_can_be_killed_too(disk):
    for scene in _crashes(disk, _crash_while_installing, _recover):
        scene.store.recover()
        assert _loadable(scene) == {1: model_files("a"), 2: model_files("b")}
        assert scene.leftovers() == []


def test_a_retry_skips_a_number_that_was_overtaken_while_it_was_dead(disk):
    disk.publish("a")
    writer = start(_signal_at, ("os.link", "claims/2"), signal.SIGKILL, disk, Site.publish, "b")
    assert exit_code(writer) == -signal.SIGKILL
    disk.publish("c", number=100)
    assert disk.publish("b").number == 101


def _frozen_at(words, site, label):
    writer = start(_signal_at, words, signal.SIGSTOP, site, Site.publish, label)
    while psutil.Process(writer.pid).status() != psutil.STATUS_STOPPED:
        writer.join(0.02)
    return writer


@pytest.mark.parametrize("committed", [False, True])
def test_a_live_writers_files_are_never_touched(site, committed):
    site.publish("a")
    writer = _frozen_at(_installing(site) if committed else ("/tries/",), site, "slow")
    try:
        before = site.read(".export-pipeline/work")
        site.publish_each("bc")
        site.store.prune(1)
        assert site.read(".export-pipeline/work") == before
        assert model_files("slow")[DATA] in before.values()
    finally:
        os.kill(writer.pid, signal.SIGCONT)
    assert exit_code(writer) == 0
    assert site.model_in(2 if committed else 4) == model_files("slow")


def test_a_writer_that_was_wrongly_taken_for_dead_publishes_nothing(remote, monkeypatch):
    remote.publish("a")
    writer = _frozen_at(("/tries/",), remote, "slow")
    try:
        monkeypatch.setattr(workspaces, "EXPIRE_SECONDS", -1)
        remote.store.recover()
    finally:
        os.kill(writer.pid, signal.SIGCONT)
    assert exit_code(writer) == 1
    assert remote.numbers() == [1]


def test_another_machines_workspace_goes_when_its_lease_ends_by_the_servers_clock(
    remote, monkeypatch
):
    lease = {"format_version": 1, "machine": "another", "process": 2**22 + 1}
    remote.write(".export-pipeline/work/task.1.lease", json.dumps(lease).encode())
    remote.write(".export-pipeline/work/task.1/version/saved_model.pb", b"graph")

    monkeypatch.setattr(workspaces, "time", lambda: 1e12)
    remote.store.recover()
    assert remote.leftovers() == ["task.1", "task.1.lease"]

    monkeypatch.setattr(workspaces, "EXPIRE_SECONDS", 0)
    remote.store.recover()
    assert remote.leftovers() == []


def test_a_slow_upload_keeps_its_lease_fresh(remote, monkeypatch):
    monkeypatch.setattr(workspaces, "RENEW_SECONDS", 0.01)
    write, leases = remote.backend.write, threading.Semaphore(0)

    def count(location, data):
        write(location, data)
        if location.endswith(".lease"):
            leases.release()

    monkeypatch.setattr(remote.backend, "write", count)
    renewed = []
    with listening(lambda *_: renewed.extend(leases.acquire(timeout=60) for _ in range(2))):
        remote.publish("a")
    assert len(renewed) >= 2
    assert all(renewed)
    assert remote.leftovers() == []


def test_ctrl_c_during_the_install_leaves_nothing_in_sight(site):
    site.publish("a")
    writer = start(_signal_at, _installing(site), signal.SIGINT, site, Site.publish, "b")
    assert exit_code(writer) == 1
    assert (site.numbers(), site.leftovers()) == ([1], [])
    assert site.publish("b").number == 3


def _die_uploading(site):
    with listening(
        lambda _, done, total: done > total / 2 and os.kill(os.getpid(), signal.SIGKILL)
    ):
        site.publish("big", files={"model.keras": bytes(20 << 20)})


def test_the_parts_of_a_killed_multipart_upload_are_discarded(s3, minio, tmp_path):
    site = Site(f"{s3}/model", tmp_path)
    client, bucket = minio.client(), s3.removeprefix("s3://")
    client.create_multipart_upload(Bucket=bucket, Key="someone/elses")

    def pending():
        uploads = client.list_multipart_uploads(Bucket=bucket)["Uploads"]
        return sorted(upload["Key"].rpartition("/")[2] for upload in uploads)

    assert exit_code(start(_die_uploading, site)) == -signal.SIGKILL
    assert pending() == ["elses", "model.keras"]
    site.store.recover()
    assert pending() == ["elses"]

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from export_pipeline import ExportError, storage
from export_pipeline.versions import write_models_config
from tests.versions.support import Site, labelled, pinned


def models_in(location):
    config = text_format.Parse(storage.read_bytes(location).decode(), ModelServerConfig())
    return {model.name: model for model in config.model_config_list.config}


def with_models(output, *names):
    for name in names:
        Site(f"{output}/{name}", None).write_foreign("1")


def test_it_lists_the_models_that_can_be_served(anywhere, tmp_path):
    awkward = 'é "} config { name: \\ #'
    with_models(anywhere, "plain", awkward)
    Site(f"{anywhere}/keras", tmp_path).publish("a", files={"model.keras": b"zip"})

    location = write_models_config(anywhere, ["plain", awkward, "keras", "failed"])

    assert location == f"{anywhere}/models.config"
    assert {name: (m.base_path, m.model_platform) for name, m in models_in(location).items()} == {
        name: (f"{anywhere}/{name}", "tensorflow") for name in ("plain", awkward)
    }


def test_other_models_and_edits_by_hand_stay_but_deleted_models_go(tmp_path, monkeypatch):
    with_models(tmp_path, "a", "b", "c")
    (tmp_path / "models.config").write_text(f"""\ufeffmodel_config_list {{\r
        config {{ name: 'a' base_path: '/moved/a' version_labels {{ key: 'stable' value: 1 }} }}
        config {{ name: 'b' base_path: '{tmp_path}/b' }}
        config {{ name: 'deleted' base_path: '{tmp_path}/deleted' }}
        config {{ name: 'theirs' base_path: '/elsewhere' }}
    }}""")
    monkeypatch.chdir(tmp_path)

    models = models_in(write_models_config(".", ["a", "c"]))

    assert list(models) == ["a", "b", "theirs", "c"]
    assert (models["a"].base_path, models["a"].version_labels) == (f"{tmp_path}/a", {"stable": 1})


def test_it_is_replaced_whole_and_only_when_it_changes(tmp_path):
    with_models(tmp_path, "a", "b")
    path = Path(write_models_config(tmp_path, ["a"]))
    with path.open() as reader:
        write_models_config(tmp_path, ["a"])
        assert os.path.samestat(path.stat(), os.fstat(reader.fileno()))
        write_models_config(tmp_path, ["b"])
        assert reader.read().count("name:") == 1
    assert list(models_in(path)) == ["a", "b"]


def test_runs_at_the_same_time_drop_none_of_each_others_models(anywhere):
    names = [f"model-{index}" for index in range(8)]
    with_models(anywhere, *names)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: write_models_config(anywhere, [name]), names))
    assert sorted(models_in(f"{anywhere}/models.config")) == names


def test_nothing_is_written_when_nothing_can_be_served(tmp_path):
    assert write_models_config(tmp_path / "output", ["failed"]) is None
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_does_not_parse_is_left_as_it_is(tmp_path):
    with_models(tmp_path, "a")
    (tmp_path / "models.config").write_text("model_config_list { confg {")
    with pytest.raises(ExportError, match=r"models\.config is not a ModelServerConfig.*confg"):
        write_models_config(tmp_path, ["a"])
    assert (tmp_path / "models.config").read_text() == "model_config_list { confg {"


def test_a_failed_export_changes_no_entry(disk):
    output = disk.model_dir.removesuffix("/model")
    disk.configure("", base_path="/elsewhere/model")
    for _ in ("with no version here", "with one"):
        write_models_config(output, ["model"], failed=["model"])
        assert models_in(disk.config)["model"].base_path == "/elsewhere/model"
        disk.publish("a")


def test_an_entry_is_not_moved_away_from_the_versions_that_it_pins(disk):
    disk.publish("a")
    disk.configure(pinned(17), base_path="/elsewhere/model")
    with pytest.raises(ExportError, match="goes on serving model from /elsewhere/model"):
        write_models_config(disk.model_dir.removesuffix("/model"), ["model"])
    assert models_in(disk.config)["model"].base_path == "/elsewhere/model"


def test_a_label_that_the_policy_would_unload_is_pinned(disk):
    disk.publish_each("abc")
    disk.configure(labelled(stable=1))
    write_models_config(disk.model_dir.removesuffix("/model"), ["model"])
    assert models_in(disk.config)["model"].model_version_policy.specific.versions == [1, 3]


def test_served_from_and_unserved_models(tmp_path):
    with_models(tmp_path, "a", "b", "c")
    write_models_config(tmp_path, ["a", "b"])
    location = write_models_config(tmp_path, "abc", served_from="/models/", unserved=["b", "c"])
    assert {name: m.base_path for name, m in models_in(location).items()} == {"a": "/models/a"}


def test_a_rewrite_keeps_the_mode_and_a_link(disk):
    disk.publish("a")
    real = disk.scratch / "real.config"
    real.write_text("# mine\n")
    real.chmod(0o604)
    Path(disk.config).symlink_to(real)
    write_models_config(Path(disk.config).parent, ["model"])
    assert (list(models_in(real)), real.stat().st_mode & 0o777) == (["model"], 0o604)


@pytest.mark.parametrize(
    ("name", "mode"), [(".", 0o750), ("1", 0o754), ("1/saved_model.pb", 0o640)]
)
def test_a_version_that_is_closed_to_other_users_is_pointed_out(disk, name, mode):
    version, path = disk.publish("a"), Path(disk.model_dir, name)
    assert disk.store.warnings_for(version) == []
    path.chmod(mode)
    assert f"could not read {path}," in disk.store.warnings_for(version)[0]

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from export_pipeline import ExportError, storage
from export_pipeline.versions import write_models_config
from tests.versions.support import Site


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


def test_runs_at_the_same_time_drop_none_of_each_others_models(tmp_path):
    names = [f"model-{index}" for index in range(8)]
    with_models(tmp_path, *names)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: write_models_config(tmp_path, [name]), names))
    assert sorted(models_in(tmp_path / "models.config")) == names


def test_nothing_is_written_when_nothing_can_be_served(tmp_path):
    assert write_models_config(tmp_path / "output", ["failed"]) is None
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_does_not_parse_is_left_as_it_is(tmp_path):
    with_models(tmp_path, "a")
    (tmp_path / "models.config").write_text("model_config_list { confg {")
    with pytest.raises(ExportError, match=r"models\.config is not a ModelServerConfig.*confg"):
        write_models_config(tmp_path, ["a"])
    assert (tmp_path / "models.config").read_text() == "model_config_list { confg {"

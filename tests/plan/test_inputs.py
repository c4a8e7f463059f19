"""Planning resolves each input once, in the same way on disk and in a bucket."""

import pickle

import pytest

from export_pipeline import storage
from export_pipeline.config.settings import Settings
from export_pipeline.pipeline.worker_files import WorkerFiles
from export_pipeline.plan.identity import identify
from export_pipeline.plan.inputs import Checksums, Inputs
from export_pipeline.plan.job import Job, RunOptions
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.hashing import digest
from export_pipeline.transforms.sources.detect import detect
from tests.pipeline.project import rewrite_in_disguise, write


def fill(root, *names):
    for name in names:
        storage.write_bytes(f"{root}/{name}", b"PK\x03\x04" * name.endswith(".keras") + b"x")


def train(run, *steps):
    fill(run, *(f"ckpt-{n}.{part}" for n in steps for part in ("index", "data-00000-of-00001")))
    lines = [f'all_model_checkpoint_paths: "/elsewhere/ckpt-{step}"' for step in steps]
    lines.append(f'model_checkpoint_path: "/elsewhere/ckpt-{steps[-1]}"')
    storage.write_bytes(f"{run}/checkpoint", "\n".join(lines).encode())


def identity_of(settings):
    return identify(settings, Inputs(settings), Checksums(), ())


def test_the_highest_version_is_taken_whatever_its_kind(anywhere):
    fill(anywhere, "m/2/saved_model.pb", "m/3/model.keras")
    [record] = Inputs(Settings(name="m", source=f"{anywhere}/m")).records[f"{anywhere}/m"]
    assert (record.kind, list(record.files)) == ("keras", [f"{anywhere}/m/3/model.keras"])

    fill(anywhere, "m/4/variables/variables.index")
    with pytest.raises(ExportError, match=r"m/4 has variables, but"):
        Inputs(Settings(name="m", source=f"{anywhere}/m"))


def test_the_state_file_decides_for_the_source_and_every_step(anywhere):
    train(run := f"{anywhere}/run", 9000)
    train(run, 1000, 2000, 3000)
    steps = [{"restore": {"from": run}}, {"blend": {"with": run}}]
    steps.append({"average": {"from": run, "last": 2}})

    exact = Inputs(Settings(name="m", source=run, weights=steps)).settings

    restore, blend, average = (entry.step for entry in exact.weights)
    assert exact.source == restore.from_ == blend.with_ == f"{run}/ckpt-3000"
    assert average.from_ == [f"{run}/ckpt-2000", f"{run}/ckpt-3000"]


def test_what_is_saved_after_planning_is_left_for_the_next_run(anywhere, tmp_path):
    fill(anywhere, "m/1/saved_model.pb")
    train(f"{anywhere}/run", 1)
    steps = [{"restore": {"from": f"{anywhere}/run"}}]
    settings = Settings(name="m", source=f"{anywhere}/m", weights=steps)
    inputs, key = pickle.loads(pickle.dumps(Inputs(settings))), identity_of(settings).key
    fill(anywhere, "run/events.log")
    assert identity_of(settings).key == key
    fill(anywhere, "m/2/saved_model.pb")
    train(f"{anywhere}/run", 2)

    job = Job("id", "out", RunOptions(), Work(settings), inputs=inputs)
    seen = WorkerFiles(job, tmp_path / "worker").work(with_code=False).settings

    assert detect(seen.source).path.name == "1"
    assert detect(seen.weights[0].restore.from_).path.name == "ckpt-1"
    assert inputs.changed() == []
    assert identity_of(settings).key != key
    storage.write_bytes(f"{anywhere}/run/ckpt-1.index", b"another")
    with pytest.raises(Refused, match=r"ckpt-1\.index was written to"):
        inputs.changed()


def test_only_a_rewritten_file_is_refused(tmp_path):
    write(tmp_path, {"m/saved_model.pb": "graph", "rows/1.csv": "1", "rows/2.csv": "2"})
    settings = Settings(name="m", source=f"{tmp_path}/m", samples=f"{tmp_path}/rows/*.csv")
    identify(settings, inputs := Inputs(settings), Checksums(), ())
    (tmp_path / "backup").hardlink_to(tmp_path / "m/saved_model.pb")
    assert inputs.changed() == []
    (tmp_path / "rows/2.csv").rename(tmp_path / "rows/3.csv")
    assert inputs.changed() == [settings.samples]
    rewrite_in_disguise(tmp_path / "rows/1.csv", b"1", b"4")
    with pytest.raises(Refused, match=r"1\.csv was written to"):
        inputs.changed()


def test_a_hold_in_a_bucket_counts_every_object_of_the_version(bucket):
    names = ["fingerprint.pb", "saved_model.pb"]
    fill(f"{bucket}/m", "1/saved_model.pb", *(f"2/{name}" for name in names))
    ids = storage.content_ids(f"{bucket}/m/2")
    source = digest([(name, ids[f"2/{name}"]) for name in names])

    found = identity_of(Settings(name="m", source=f"{bucket}/m")).source_key

    assert found == digest([source, *[None] * 6])[:32]

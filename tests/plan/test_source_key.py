"""Users' holds are matched by `source_key`. Every value here was computed by the first release."""

import pydantic
import pytest

from export_pipeline import export
from export_pipeline.config.loading import settings_from
from export_pipeline.config.settings import Preprocess, Settings
from export_pipeline.config.steps import Restore, WeightStep
from export_pipeline.plan.identity import FILES_READ, Identity, identify
from export_pipeline.plan.inputs import Checksums, Inputs
from export_pipeline.reads.record import Read, state
from export_pipeline.reads.sealing import unsealed
from export_pipeline.tft_analysis.cache import CachedAnalysis
from export_pipeline.versions import Hold, VersionStore
from tests.pipeline.project import READER_FILES, write
from tests.platforms import needs_tf_transform

# Planning only hashes these, so each holds its own name.
STAND_INS = """
saved/saved_model.pb saved/variables/variables.index saved/variables/variables.data-00000-of-00001
saved/assets/words.txt versions/1/saved_model.pb versions/2/saved_model.pb
run/ckpt-1.index run/ckpt-1.data-00000-of-00001 run/ckpt-2.index run/ckpt-2.data-00000-of-00001
run/ckpt-10.index run/ckpt-10.data-00000-of-00001 run/events.log old.txt new.txt rows.csv
tft/transform_fn/saved_model.pb tft/transformed_metadata/schema.pbtxt prepare.py shared.py
"""
FILES = {name: name for name in STAND_INS.split()} | {
    "model.keras": "PK\x03\x04",
    "run/checkpoint": 'model_checkpoint_path: "ckpt-10"\n',
}


def step(**one):
    return {"source": "saved", "weights": [one]}


SOURCES = {
    "savedmodel": {"source": "saved"},
    "versions": {"source": "versions"},
    "keras": {"source": "model.keras"},
    "checkpoint": {"source": "run/ckpt-2", "format": "checkpoint"},
    "checkpoints": {"source": "run", "format": "checkpoint"},
    "transform": {"source": "tft"},
    "restore": step(restore={"from": "run"}),
    "restore a prefix": step(restore={"from": "run/ckpt-1", "rename": {"b": "a", "a": "c"}}),
    "blend": step(blend={"with": "versions", "rate": 0.5, "ignore": "bias"}),
    "average": step(average={"from": "run", "last": 2}),
    "average a list": step(average={"from": ["run/ckpt-1", "saved"]}),
    "remap": step(remap_vocabulary={"variable": "rows", "old": "old.txt", "new": "new.txt"}),
    "finetune": step(finetune={"data": "rows.csv", "label": "y", "loss": "mse", "steps": 5}),
    "preprocess": {"source": "saved", "preprocess": {"from": "tft"}},
}
KEYS = {
    "savedmodel": "44d2b2972e094597c9203a0d933dcef4",
    "versions": "f78f378347c64fb7a8f883ec831a9388",
    "keras": "bec3e4b2574685ad74465d8b5aad94e0",
    "checkpoint": "365a634b069cd6cdf92998acb3a4b10c",
    "checkpoints": "550efabe821517b80433291d8652f841",
    "transform": "43e003066fb2fd0e1ff6bd6aa1680c82",
    "restore": "574a2ea5f96d35590031d5003577445c",
    "restore a prefix": "386217e5982569d8bd4d22cddd86223b",
    "blend": "b8dc7f7ebf5ccb986a04070aaa55bd71",
    "average": "d780ea28635f502ec5e3ab6f625a8a17",
    "average a list": "9dff017da22b550f853115e4ae6e50ae",
    "remap": "2d278e74f732b8b3d1e487b960e9c759",
    "finetune": "0a9be778e40d67433184d119f3ee0d77",
    "preprocess": "f75036d3bd7975a180f66e10ed95115b",
    "analysis": "399c0d7f2f996d61ab341f8970722782",
    "builder": "08901d177749f62c815be501bedb39b7 cddb607d09953121f741d98c49207fc5 "
    "5815441e276ba024b12efe785bc0a030",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, FILES))
    return tmp_path


@pytest.fixture
def is_held(monkeypatch):
    def check(source_key, source, **settings):
        hold = Hold(source_key=source_key, version=2, to=1)
        monkeypatch.setattr(VersionStore, "holds", lambda _: {source_key: hold})
        return export(source, "out/m", dry_run=True, **settings).status == "held"

    return check


@pytest.mark.parametrize("name", SOURCES)
def test_a_stored_hold_on_files(is_held, name):
    assert is_held(KEYS[name], **SOURCES[name])
    assert not is_held("0" * 32, **SOURCES[name])


def test_a_stored_hold_on_an_analysis(is_held, project):
    needs_tf_transform()
    paths = {"fn": f"{project}/prepare.py:prepare", "data": f"{project}/rows.csv"}
    given = paths | {"schema": {"b": "string", "a": "float32"}}
    cached = CachedAnalysis(str(project / "out/m"), Preprocess(**given), ())
    files = [str(project / name) for name in ("prepare.py", "shared.py")]
    code = [Read(path=file, sha256=state(file)) for file in files]
    more = Read(path="old.txt", sha256=state("old.txt"), kind="tensorflow")
    cached.keep(project / "tft", [*code, more], {})
    assert is_held(KEYS["analysis"], "saved", preprocess=given)


def test_a_stored_hold_on_a_builder(project):
    write(project, READER_FILES)
    write(project, {"reader.py": READER_FILES["reader.py"].replace("0.0)", "0.0, a=0)")})
    given = {"depends_on": "weight.txt", "args": {"shift": 1.0, "a": [1, {"z": None, "y": "1"}]}}
    export("reader.py:build", "out/m", verify="none", **given)
    manifest = VersionStore("out/m").newest().manifest
    # After the @ stand the versions of the libraries.
    assert manifest.source_key.partition("@")[0].split()[1:] == KEYS["builder"].split()[1:]

    # The first mark, which alone holds random weights, must not count the tests' own modules.
    settings = settings_from({"name": "m", "source": "reader.py:build"} | given, project)
    secret = identify(settings, Inputs(settings), Checksums(), ()).secret
    reads = unsealed(manifest.notes["files_read"], secret)
    assert unsealed(manifest.notes["files_read"], "another") is None
    own = [read for read in reads if "/offline/" not in read["path"]]
    identity = Identity(manifest.notes["inputs"], FILES_READ).with_reads(own)
    assert identity.has_source(KEYS["builder"].split()[0])


@pytest.mark.parametrize("section", [Restore, WeightStep, Preprocess])
def test_a_new_key_counts_only_when_it_is_set(project, section):
    def source_key(kind, **new):
        def make(wanted, **given):
            made = (kind if wanted is section else wanted)(**given)
            return made.model_copy(update=new if wanted is section else {})

        restore = make(Restore, from_=str(project / "run"))
        settings = Settings(name="m", source=str(project / "saved")).model_copy(
            update={
                "weights": [make(WeightStep, restore=restore)],
                "preprocess": make(Preprocess, from_=str(project / "tft")),
            }
        )
        return identify(settings, Inputs(settings), Checksums(), ()).source_key

    later = pydantic.create_model(section.__name__, __base__=section, extra=(int | None, None))
    assert source_key(later) == source_key(section) != source_key(later, extra=1)

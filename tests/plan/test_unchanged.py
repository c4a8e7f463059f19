"""Every way to go stale, and the ways that only look like one."""

import functools
import os
import py_compile
import shutil

import pytest

from export_pipeline import ExportError, Refused, export, run
from export_pipeline.pipeline import steps
from export_pipeline.plan import identity, inputs, planner
from export_pipeline.versions import VersionStore
from tests.pipeline.project import (
    READER_FILES,
    SCALE,
    answer,
    numbers,
    rewrite_in_disguise,
    save_scale,
    write,
)
from tests.versions.test_serving_config import models_in

VOUCHED = {"depends_on": ["weight.txt"], "samples": "rows.jsonl"}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A project with one version each from a builder, a vouched builder and a SavedModel."""
    folder = write(tmp_path_factory.mktemp("published") / "project", READER_FILES)
    save_scale(folder / "saved", 3.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        export("reader.py:build", "out/traced")
        export("reader.py:build", "out/vouched", **VOUCHED)
        export("saved", "out/file", samples="rows.jsonl")
    return folder.rename(folder.with_name("moved"))


@pytest.fixture(autouse=True)
def project(published, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(published, tmp_path / "copy"))
    return tmp_path / "copy"


def plan_file(**changes):
    return export("saved", "out/file", dry_run=True, **{"samples": "rows.jsonl"} | changes)


def plan_vouched(**changes):
    return export("reader.py:build", "out/vouched", dry_run=True, **VOUCHED | changes)


def upgrade(monkeypatch):
    newer = identity.libraries() | {"tensorflow": "9.9.9"}
    monkeypatch.setattr(identity, "libraries", lambda: newer)
    monkeypatch.setattr("export_pipeline.pipeline.publishing.libraries", lambda: newer)


def test_moving_and_touching_change_nothing(project):
    for file in project.rglob("*"):
        os.utime(file, (0, 0))
    (project / "saved").rename(project / "renamed")
    results = [
        export("renamed", "out/file", samples="rows.jsonl"),
        export("reader.py:build", "out/vouched", **VOUCHED),
        export("reader.py:build", "out/traced"),
    ]
    assert [(result.status, result.version) for result in results] == [("unchanged", 1)] * 3
    assert [result.seconds > 0 for result in results] == [False, False, True]


def test_settings_without_effect_on_the_result_change_nothing():
    assert plan_file(timeout=50, keep_versions=3, verify="outputs").status == "unchanged"


@pytest.mark.parametrize(
    "change",
    [
        {"precision": "float16"},
        {"signatures": {"predict": "serving_default"}},
        {"strip_control_dependencies": True},
        {"device": "keep"},
        {"keep_float32": ["weight"]},
        {"samples": None},
        {"max_error": 0},
        {"verify": "load"},
        {"warmup": False},
        {"weights": [{"restore": {"from": "saved"}}]},
        {"version_number": 7},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_setting_is_named(change):
    result = plan_file(**change)
    assert (result.status, result.reason) == ("planned", f"{next(iter(change))} changed")


def test_a_source_rewritten_with_the_same_size_and_time(project):
    other = save_scale(project / "other", 5.0)
    for name in ("variables/variables.index", "variables/variables.data-00000-of-00001"):
        file = project / "saved" / name
        rewrite_in_disguise(file, file.read_bytes(), (other / name).read_bytes())
    result = export("saved", "out/file", samples="rows.jsonl")
    assert (result.version, result.reason, answer(result.path)) == (2, "source changed", 5.0)


def test_changed_samples(project):
    rewrite_in_disguise(project / "rows.jsonl", b"2.0", b"3.0")
    assert plan_file().reason == plan_vouched().reason == "samples changed"


@pytest.mark.parametrize(
    ("file", "old", "new", "reason", "expected"),
    [
        ("helper.py", b"10", b"20", "helper.py changed", 2 + 20 + 1),
        ("words.txt", b"a\nb", b"b\na", "words.txt changed", 2 + 10 + 0),
        ("weight.txt", b"2", b"7", "depends_on changed", 7 + 10 + 1),
        ("reader.py", b"+ row", b"- row", "source changed", 2 + 10 - 1),
    ],
)
def test_what_a_builder_reads(project, file, old, new, reason, expected):
    for module in project.glob("*.py"):  # Python would take this bytecode for fresh.
        py_compile.compile(module)
    rewrite_in_disguise(project / file, old, new)
    vouched = export("reader.py:build", "out/vouched", **VOUCHED)
    traced = export("reader.py:build", "out/traced")
    assert reason in vouched.reason
    assert traced.reason == "traced model changed"
    assert [answer(vouched.path), answer(traced.path)] == [expected, expected]


def test_arguments_count_where_tracing_is_skipped():
    assert plan_vouched(args={"shift": 1.0}).reason == "args changed"


def test_what_a_vouched_builder_finds_for_itself(project):
    builder = """
    import scale, tensorflow as tf
    try:
        from local import GAIN
    except ImportError:
        GAIN = 1
    def build(**terms):
        first, second = terms.values()
        return scale.build(GAIN * (first - second) + float(tf.io.gfile.GFile("weight.txt").read()))
    """
    write(project, {"b.py": builder, "scale.py": SCALE})
    again = functools.partial(export, "b.py:build", "out/b", depends_on=[], verify="none")
    again(args={"a": 3, "b": 1})
    again = functools.partial(again, args={"a": 3, "b": 1}, dry_run=True)
    assert again().status == "unchanged"
    assert again(args={"b": 1, "a": 3}).reason == "order of args changed"
    write(project, {"weight.txt": "3"})
    assert again().reason == "weight.txt changed"
    write(project, {"weight.txt": "2", "local.py": "GAIN = 5"})
    assert again().reason == "import local changed"
    assert answer(again(dry_run=False).path) == 5 * (3 - 1) + 2
    VersionStore("out/b").rollback()
    assert again(dry_run=False).status == "held"
    assert answer(again(args={"b": 1, "a": 3}, dry_run=False).path) == 5 * (1 - 3) + 2


def test_a_builder_is_judged_by_what_comes_out(project):
    with (project / "reader.py").open("a") as file:
        file.write("# A comment.\n")
    assert export("reader.py:build", "out/traced", args={"shift": 0.0}).status == "unchanged"


def test_an_asset_that_the_builder_makes_may_vanish(project):
    maker = READER_FILES["reader.py"].replace('str(HERE / "words.txt")', "made()")
    maker += (
        "\ndef made():\n"
        "    import tempfile\n"
        "    file = Path(tempfile.mkdtemp(dir=HERE / 'scratch'), 'words.txt')\n"
        "    file.write_text('b')\n"
        "    return str(file)\n"
    )
    write(project, {"maker.py": maker, "scratch/keep": ""})
    export("maker.py:build", "out/maker", depends_on=[])
    shutil.rmtree(project / "scratch")
    assert export("maker.py:build", "out/maker", depends_on=[]).status == "unchanged"


def test_modules_behind_links_or_outside_sys_modules(project):
    builder = """
    import runpy
    import linked, scale
    def build():
        return scale.build(linked.K + runpy.run_path("recipe.py")["K"])
    """
    files = {"b.py": builder, "scale.py": SCALE, "recipe.py": "K = 1", "old.py": "K = 2"}
    write(project, files | {"new.py": "K = 3"})
    link = project / "linked.py"
    link.symlink_to("old.py")
    again = functools.partial(export, "b.py:build", "out/b", depends_on=[], verify="none")
    again()
    assert again().status == "unchanged"
    write(project, {"recipe.py": "K = 4"})
    assert again(dry_run=True).reason == "recipe.py changed"
    write(project, files)
    link.unlink()
    link.symlink_to("new.py")
    assert again(dry_run=True).reason == "linked.py changed"


def test_a_version_is_no_place_to_publish_to(project):
    with pytest.raises(ExportError, match="holds a model itself"):
        export("saved", "out/file/1")
    assert plan_file().status == "unchanged"


def test_a_checkpoint_that_a_step_reads(project):
    steps = [{"restore": {"from": "run"}}]
    save_scale(project / "run/1", 4.0)
    assert answer(export("saved", "out/restored", weights=steps).path) == 4.0
    (project / "run/events.log").write_text("Training goes on.")
    assert export("saved", "out/restored", weights=steps).status == "unchanged"
    save_scale(project / "run/2", 6.0)
    result = export("saved", "out/restored", weights=steps)
    assert (result.reason, answer(result.path)) == ("weights changed", 6.0)


@pytest.mark.parametrize("listed", [["weight.txt"], []])
def test_a_file_that_is_written_during_the_export_is_refused(project, listed):
    trainer = "import os\nopen('weight.txt').read()\nos.system('echo 9 > weight.txt')\n"
    write(project, {"meddler.py": SCALE + trainer})
    with pytest.raises(Refused, match=r"weight\.txt was written to"):
        export("meddler.py:build", "out/m", depends_on=listed, verify="none")
    assert numbers(project / "out/m") == []


def test_a_library_version(monkeypatch):
    before = identity.libraries()["tensorflow"]
    upgrade(monkeypatch)
    assert plan_file().reason == plan_vouched().reason == f"tensorflow {before} -> 9.9.9"


@pytest.mark.parametrize("name", ["saved_model.pb", "assets.extra/export.json"])
@pytest.mark.parametrize("damage", ["flipped", "deleted"])
def test_a_damaged_newest_version(project, name, damage):
    file = project / "out/file/1" / name
    if damage == "flipped":
        rewrite_in_disguise(file, file.read_bytes(), b"?" + file.read_bytes()[1:])
    else:
        file.unlink()
    assert plan_file().reason.startswith(f"version 1 is damaged: {name}")


def test_a_deleted_newest_version_comes_back_under_a_new_number(project):
    shutil.rmtree(project / "out/file/1")
    assert export("saved", "out/file", samples="rows.jsonl").version == 2


def test_force_and_keep_versions(project):
    result = export("saved", "out/file", samples="rows.jsonl", force=True, keep_versions=1)
    assert (result.status, result.reason) == ("published", "forced")
    assert numbers(project / "out/file") == [2]


def test_a_version_number_is_published_once(project):
    write(project, {"scale.py": SCALE})
    assert export("scale.py:build", "out/s", version_number=500).version == 500
    assert export("scale.py:build", "out/s", version_number=500).status == "unchanged"
    with pytest.raises(ExportError, match="500 is taken"):
        export("scale.py:build", "out/s", version_number=500, args={"factor": 3})
    low = export("saved", "out/s", version_number=20)
    assert "will ignore it" in low.warnings[0]
    assert export("saved", "out/s", version_number=20).status == "unchanged"


@pytest.mark.parametrize("name", ["traced", "vouched"])
def test_a_rollback_holds(project, monkeypatch, name):
    def again(**more):
        return export(
            "reader.py:build", f"out/{name}", **(VOUCHED if name == "vouched" else {}) | more
        )

    store = VersionStore(project / "out" / name)
    write(project, {"weight.txt": "5"})
    assert again().version == 2
    store.rollback()
    store.prune(1)
    assert again().status == "held"
    upgrade(monkeypatch)
    write(project, {"helper.py": "OFFSET = 10.0  # A comment.\n"})
    held = again(precision="float16")
    assert (held.status, held.version) == ("held", 3)
    assert "--force" in held.reason
    assert answer(again(force=True).path) == 5 + 10 + 1
    assert store.holds() == {}


def test_a_rollback_holds_a_file_source_but_not_its_successor(project):
    save_scale(project / "saved", 5.0)
    export("saved", "out/file")
    VersionStore(project / "out/file").rollback()
    assert plan_file().status == "held"
    save_scale(project / "saved", 6.0)
    assert plan_file().status == "planned"


def test_a_rollback_to_the_same_source_holds_only_that_port(project, monkeypatch):
    store = VersionStore(project / "out/file")
    export("saved", "out/file", precision="bfloat16")
    store.rollback()
    store.prune(1)
    assert plan_file().status == "unchanged"
    upgrade(monkeypatch)
    assert plan_file(precision="bfloat16", max_error=0.5).status == "held"
    assert plan_file(precision="bfloat16", keep_float32="weight").status == "planned"
    assert plan_file(precision="float16").status == "planned"
    assert plan_file().status == "planned"


def test_where_a_model_is_served_changes_only_models_config(project):
    def listed(top, more=""):
        entry = f"{{name: file, source: saved, samples: rows.jsonl, {more}}}"
        write(project, {"c.yaml": f"output: out\n{top}\nexports: [{entry}]"})
        assert [result.status for result in run("c.yaml")] == ["unchanged"]
        return [entry.base_path for entry in models_in("out/models.config").values()]

    assert listed("") == [f"{project}/out/file"]
    assert listed("served_from: /models/") == ["/models/file"]
    assert listed("served_from: /models/", "served: false") == []


@pytest.mark.parametrize("folder", ["shop[eu]", "job[1]/shop", "a[b/c]"])
def test_a_folder_that_tensorflow_takes_for_a_pattern_is_refused(project, folder):
    with pytest.raises(Refused, match="as a pattern"):
        export("saved", folder)
    assert not (project / folder).exists()


def test_a_training_format_over_served_versions_is_refused_before_any_work():
    with pytest.raises(Refused, match="a folder of their own"):
        plan_file(format="checkpoint")


def test_a_hold_outlasts_libraries_that_trace_another_graph(monkeypatch):
    def traced(graph, weights):
        return (
            identity.Identity({}, identity.TRACED, "code").marked(graph, weights).with_part(graph)
        )

    held = traced("graph", "weights").source_key
    assert not traced("another graph", "weights").has_source(held)
    upgrade(monkeypatch)
    assert traced("another graph", "weights").has_source(held)
    assert not traced("another graph", "new weights").has_source(held)


def test_a_glance_starts_tensorflow_early_but_decides_nothing(project, monkeypatch):
    monkeypatch.setattr(planner, "_SLOW_TO_HASH_BYTES", 0)
    export("saved", "out/large", verify="none")
    starts = []
    monkeypatch.setattr(steps, "start_children", lambda: starts.append(True))
    assert export("saved", "out/large", verify="none").status == "unchanged"
    assert not starts
    save_scale(project / "saved", 5.0)
    monkeypatch.setattr(inputs, "_glance", lambda file: "the same from now on")
    assert export("saved", "out/large", verify="none").version == 2
    assert starts
    save_scale(project / "saved", 7.0)
    assert export("saved", "out/large", verify="none").version == 3
    assert len(starts) == 1

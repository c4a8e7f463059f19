"""The release check on real models. Each live version here was written by TensorFlow alone."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline import storage
from export_pipeline.config.loading import settings_from
from export_pipeline.plan.inputs import Inputs
from export_pipeline.stages.release import release
from export_pipeline.stages.verify import verify_existing
from export_pipeline.stages.work import Published, Work
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.savedmodel.interface import client_changes
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.versions.manifest import MANIFEST, Manifest
from tests.gate.models import IDS, edit, ported, save, save_samples, traced
from tests.release.models import BAD_ACCURACY, GOOD, LABEL, X, classifier, labelled_rows
from tests.servers import minio, s3  # noqa: F401


@pytest.fixture
def check(tmp_path):
    """Takes a model through the gate as its own result, and then holds it to `live`."""

    def run(model, live=None, **keys):
        keys = {"name": "m", "source": str(model)} | labelled_rows(tmp_path / "rows.npz") | keys
        settings = Inputs(settings_from(keys, tmp_path)).settings
        work = verify_existing(Work(settings, model, reference=model, result=model), tmp_path)
        return release(replace(work, live=Published(7, str(live))), tmp_path) if live else work

    return run


def test_a_worse_model_is_refused_with_its_figures(check, good, bad):
    with pytest.raises(Refused, match=r"the live version 7: accuracy goes from 1\.0000") as refusal:
        check(bad, good)
    accuracy = refusal.value.notes["quality"]["accuracy"]
    assert (accuracy["result"], accuracy["source"]) == (BAD_ACCURACY, BAD_ACCURACY)
    assert accuracy["live"] == 1
    assert "baseline" not in check(bad, good, baseline="none").notes
    assert check(good, bad).notes["quality"]["accuracy"]["live"] == BAD_ACCURACY


def test_labels_that_no_output_predicts_replace_no_live_version(check, good, bad, tmp_path):
    label = np.array(["no", "yes"])[LABEL]
    rows = {"samples": save_samples(tmp_path / "other.npz", x=X, label=label)}
    with pytest.raises(Refused, match=r"No output predicts the labels.*`baseline: none`"):
        check(bad, good, **rows)
    assert "quality" not in check(bad, good, baseline="none", **rows).notes


def test_the_live_version_may_be_in_a_bucket(check, bad, tmp_path, s3):  # noqa: F811
    storage.upload(classifier(tmp_path / "live", GOOD, name="old"), f"{s3}/m/7")
    with pytest.raises(Refused, match=r"(?s)`old` was removed.*accuracy goes from 1\.0000"):
        check(bad, f"{s3}/m/7")


def test_a_named_baseline_takes_the_live_versions_place(check, good, bad, tmp_path):
    assert check(bad, good, baseline=str(bad)).notes["baseline"] == f"the baseline {bad.name}"
    with pytest.raises(Refused, match="worse than the baseline good"):
        check(bad, baseline=str(good))
    broken = shutil.copytree(good, tmp_path / "broken")
    (broken / "saved_model.pb").write_bytes(b"no graph")
    with pytest.raises(ExportError, match="`baseline`: the baseline broken does not load"):
        check(bad, baseline=str(broken))


def test_new_names_break_clients_and_hide_no_loss(check, good, bad, tmp_path):
    live = classifier(tmp_path / "live", GOOD, name="features", output="score")
    with pytest.raises(Refused, match="break the clients") as refusal:
        check(good, live)
    for change in ("`features` was removed", "`x` was added", "`score` was removed", "gives `y`"):
        assert change in str(refusal.value)
    assert check(good, live, compatible=False).notes["quality"]["auc"]["live"] == 1
    with pytest.raises(Refused, match=r"accuracy goes from 1\.0000"):
        check(bad, live, compatible=False)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("saved_model.pb", b"\xff not a graph"),
        ("saved_model.pb", None),
        ("variables/variables.index", b"short"),
        ("variables/variables.data-00000-of-00001", b""),
    ],
)
def test_a_broken_live_version_never_blocks_its_replacement(check, bad, tmp_path, file, content):
    live = classifier(tmp_path / "live", GOOD, name="features")
    (live / file).unlink()
    if content is not None:
        (live / file).write_bytes(content)
    work = check(bad, live)
    [warning] = work.sample_warnings
    assert "not compared with the live version 7, which does not load" in warning
    assert work.notes["quality"]["accuracy"]["live"] is None


def test_rows_that_are_new_to_the_live_version_leave_the_rest_to_compare(check, tmp_path):
    def lookup(name, chances):
        table = tf.Variable(np.float32(chances))
        return save(tmp_path / name, traced(lambda ids: {"y": tf.gather(table, ids)}, IDS), table)

    ids = np.arange(60) % 3
    rows = {"samples": save_samples(tmp_path / "ids.npz", ids=ids, label=ids % 2)}
    live, worse = lookup("live", [0.1, 0.9]), lookup("worse", [0.1, 0.1, 0.1])
    with pytest.raises(Refused, match=r"accuracy goes from 1\.0000 to 0\.5000") as refusal:
        check(worse, live, **rows)
    assert "Only 40 of the 60 rows get an answer" in refusal.value.warnings[0]
    work = check(lookup("grown", [0.1, 0.9, 0.1]), live, **rows)
    assert "Only 40 of the 60 rows get an answer" in work.warnings[-1]
    rows = {"samples": save_samples(tmp_path / "new.npz", ids=[2, 2], label=[0, 1])}
    assert "answers none of the samples" in check(worse, live, **rows).sample_warnings[0]


def test_class_ids_that_a_vocabulary_has_swapped_break_clients_and_hide_no_loss(
    check, good, bad, tmp_path
):
    def after_a_swap(model, **keys):
        work = check(model, **keys).with_notes(preprocess={"class_ids": {"a": 0, "b": 1}})
        return release(replace(work, live=Published(7, str(live))), tmp_path)

    live = classifier(tmp_path / "live", (-np.float32(GOOD)))
    notes = {"preprocess": {"class_ids": {"a": 1, "b": 0}}}
    (live / MANIFEST).parent.mkdir()
    (live / MANIFEST).write_bytes(Manifest(key="", source_key="", notes=notes).to_bytes())
    with pytest.raises(Refused, match="2 classes of the label other ids"):
        after_a_swap(good)
    assert after_a_swap(good, compatible=False).notes["quality"]["accuracy"]["live"] == 1
    with pytest.raises(Refused, match=r"accuracy goes from 1\.0000"):
        after_a_swap(bad, compatible=False)


@pytest.mark.parametrize("sliced", ["region", "rooms"])
def test_a_slices_column_is_an_input_only_if_one_is_lacking(check, good, tmp_path, sliced):
    columns = {"area": X[:, 0], "rooms": np.arange(200) % 2, "label": LABEL}
    columns |= {"region": np.arange(200) % 2} if sliced == "region" else {}
    lines = [columns, *zip(*columns.values(), strict=True)]
    (file := tmp_path / "rows.csv").write_text("\n".join(",".join(map(str, one)) for one in lines))
    slices = check(good, samples=str(file), slices=sliced).notes["slices"]
    found = [(one["value"], one["rows"], one["quality"]["accuracy"]["result"]) for one in slices]
    assert found == [("0", 100, 1), ("1", 100, 1)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"slices": "lable"}, "no column for the slice 'lable'.*Did you mean 'label'"),
        ({"slices": "x"}, "the slice 'x' needs one value, not a list"),
        (
            {"quality": {"mae": {"at_most": 1}}},
            "mae, which does not fit.*give accuracy, auc",
        ),
        ({"baseline": 3}, "no store here to hold version 3"),
    ],
)
def test_settings_that_do_not_fit(check, good, keys, message):
    with pytest.raises(ExportError, match=message):
        check(good, **keys)


def test_an_unknown_slice_is_found_before_the_port(good, tmp_path):
    with pytest.raises(ExportError, match="no column for the slice 'region'"):
        ported(good, tmp_path, slices=["region"], **labelled_rows(tmp_path / "rows.npz"))


def _reshape(info, *sizes):
    info.tensor_shape.CopyFrom(tf.TensorShape(sizes).as_proto())


def _optional_input(signature):
    signature.inputs["gain"].CopyFrom(signature.inputs["x"])
    signature.defaults["gain"].CopyFrom(tf.make_tensor_proto([[1.0, 1.0]]))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda s: _reshape(s.inputs["x"], None, 3), "input 'x' was float32"),
        (lambda s: _reshape(s.inputs["x"], 1, 2), "input 'x' was float32"),
        (lambda s: _reshape(s.outputs["y"], None), "output 'y' was float32"),
        (lambda s: setattr(s.inputs["x"], "dtype", 2), "is float64"),
        (lambda s: setattr(s.outputs["y"], "dtype", 2), "is float64"),
        (lambda s: s.inputs["gain"].CopyFrom(s.inputs["x"]), "input 'gain' was added"),
        (lambda s: _reshape(s.inputs["x"], None, None), None),
        (lambda s: _reshape(s.outputs["y"], None, None), None),
        (lambda s: s.outputs["more"].CopyFrom(s.outputs["y"]), None),
        (_optional_input, None),
    ],
)
def test_what_breaks_a_client(good, change, named):
    new = SavedModel(good)
    change(new.signatures["serving_default"])
    breaks, _ = client_changes(SavedModel(good), new)
    assert [named in text for text in breaks] == [True] * bool(named)


def test_a_signature_may_come_but_not_go(good, tmp_path):
    def add(model):
        model.meta_graph.signature_def["more"].CopyFrom(model.signatures["serving_default"])

    one, two = SavedModel(good), SavedModel(edit(shutil.copytree(good, tmp_path / "two"), add))
    assert client_changes(one, two) == ([], [])
    assert client_changes(two, one)[0] == ["Signature more: removed."]

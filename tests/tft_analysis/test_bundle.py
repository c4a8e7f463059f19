"""From CSV files to served bundles, against figures worked out in NumPy."""

import json
import shutil
import sys
import tempfile
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import export_pipeline
from export_pipeline.config.loading import load_config, settings_from
from export_pipeline.stages.bundle import bundle
from export_pipeline.stages.trace import trace
from export_pipeline.stages.weights import weights
from export_pipeline.stages.work import Work
from export_pipeline.tft_analysis.analyse import analyse_all
from export_pipeline.tft_analysis.cache import CachedAnalysis
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError, PythonModel
from export_pipeline.transforms.samples.feeds import read_batches
from export_pipeline.transforms.samples.formats import open_table
from export_pipeline.transforms.samples.records import serialized_example
from export_pipeline.transforms.samples.specs import InputSpec
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.tft_bundle import labels
from export_pipeline.transforms.tft_bundle.transform import Transform
from export_pipeline.versions import VersionStore
from tests.pipeline.project import holders, write
from tests.platforms import needs_tf_transform

MASSES = np.array([2.5, 4.0, np.nan, 1.0, 8.5, 3.0, 6.0, 7.0])
ISLANDS = ["a", "b", "a", "c", "a", "b", "a", "b"]
YEARS = np.arange(2001, 2009)
RAW = {"mass": MASSES, "island": ISLANDS, "year": YEARS}
Z = (MASSES - np.nanmean(MASSES)) / np.nanstd(MASSES)
IDS = np.array([0, 1, 0, 2, 0, 1, 0, 1])
BUCKETS = np.digitize(YEARS, [2005])

FILES = {
    "helper.py": "BUCKETS = 2\n",
    "model.py": """
        import keras
        import numpy as np
        import tensorflow as tf
        import tensorflow_transform as tft

        import helper

        def preprocessing_fn(inputs):
            tf.debugging.assert_none_equal(inputs["species"], "")
            return {
                "z": tft.scale_to_z_score(inputs["mass"]),
                "id": tft.compute_and_apply_vocabulary(inputs["island"], vocab_filename="islands"),
                "era": tft.bucketize(tft.scale_to_0_1(inputs["year"]), helper.BUCKETS),
                "target": tft.compute_and_apply_vocabulary(inputs["species"]),
            }

        def build():
            assert tf.keras.Model is keras.Model, "tf.Transform switched Keras"
            z, ids = keras.Input((1,), name="z"), keras.Input((), dtype="int64", name="id")
            tens = keras.layers.Embedding(3, 1, weights=np.array([[0.0], [10.0], [20.0]]))
            return keras.Model([z, ids], {"sum": z + tens(ids)})
    """,
    "c.yaml": """
        output: serving
        defaults:
          preprocess: {fn: "model.py:preprocessing_fn", data: "part-*.csv"}
          samples: part-1.csv
          label: species
        exports:
          - {name: bundle, source: "model.py:build", precision: float16}
          - {name: alone}
    """,
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Exported, and then moved, with the analysis deleted from the copy that is served."""
    needs_tf_transform()
    folder = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        (folder / name).write_text(textwrap.dedent(text))
    rows = [f"{m},{i},{y},s{y % 2},x\n" for m, i, y in zip(*RAW.values(), strict=True)]
    header = "mass,island,year,species,unused\n"
    (folder / "part-1.csv").write_text(header + "".join(rows[:5]).replace("nan", "NA"))
    german = f"Birds\n\n{header.upper()}{''.join(rows[5:])}".replace(",", ";").replace(".", ",")
    (folder / "part-2.csv").write_text(german, "utf-16")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TF_USE_LEGACY_KERAS")
        results = export_pipeline.run(folder / "c.yaml")
    assert [result.error for result in results] == [None, None]
    for name in ("bundle", "alone"):
        (folder / "serving" / name / "1").rename(folder / name)
    return folder


def examples(**columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    arrays = [
        {
            n: np.array(v.encode(), object) if isinstance(v, str) else np.array(v)
            for n, v in row.items()
        }
        for row in rows
    ]
    return {"examples": list(map(serialized_example, arrays))}


@pytest.mark.parametrize("loader", [CppModel, PythonModel])
def test_a_moved_bundle_answers_from_only_the_features_that_it_needs(project, loader):
    needed = {"mass": MASSES, "island": ISLANDS}
    analyses = (project / "serving/.analyses").rename(project / "hidden")
    try:
        with loader(project / "bundle") as model:
            answers = [
                model.run("serving_default", needed),
                model.run("serving_examples", examples(**needed)),
            ]
    finally:
        analyses.rename(project / "serving/.analyses")

    for answer in answers:
        np.testing.assert_allclose(answer["sum"], (Z + 10 * IDS)[:, None], atol=1e-5)
    assert [file.read_text() for file in (project / "bundle/assets").iterdir()] == ["a\nb\nc\n"]


def test_an_example_may_lack_a_float_but_not_an_integer(project):
    with CppModel(project / "alone") as model:
        assert np.isnan(model.run("serving_examples", examples(year=[2001]))["z"]).all()
        with pytest.raises(LoaderError, match="year"):
            model.run("serving_examples", examples(mass=[1.0]))


def test_the_transform_alone_serves_and_opens_for_training(project):
    import tensorflow_transform as tft

    with CppModel(project / "alone") as model:
        answer = model.run("serving_default", RAW)
    output = tft.TFTransformOutput(str(project / "alone"))

    assert sorted(answer) == ["era", "id", "z"]
    np.testing.assert_allclose(answer["z"], Z, atol=1e-6)
    assert (answer["id"].tolist(), answer["era"].tolist()) == (IDS.tolist(), BUCKETS.tolist())
    assert output.vocabulary_by_name("islands") == [b"a", b"b", b"c"]
    assert output.raw_feature_spec()["year"].dtype == tf.int64
    trained_on = output.transform_features_layer()({"species": tf.constant(["s1", "s0"])})
    assert sorted(trained_on["target"].numpy()) == [0, 1]


def pending(project):
    config = load_config(project / "c.yaml")
    return [each.pending for each in analyse_all(config.exports, config.output, dry_run=True)]


def test_exports_share_one_analysis_which_is_reused(project):
    (notes,) = project.glob("serving/.analyses/*/*/analysis.json")

    assert json.loads(notes.read_text())["rows"] == len(MASSES)
    assert pending(project) == [False, False]


@pytest.mark.parametrize(
    "pattern",
    ["part-2.csv", "model.py", "helper.py", "serving/.analyses/*/*/transform_fn/assets/islands"],
)
def test_a_change_to_anything_behind_an_analysis_makes_it_stale(project, pattern):
    (file,) = project.glob(pattern)
    before = file.read_bytes()
    file.write_bytes(before[:-1] + b" ")
    try:
        assert pending(project) == [True, True]
    finally:
        file.write_bytes(before)


@pytest.mark.slow
def test_a_hold_outlasts_a_second_analysis(project, tmp_path):
    """A library upgrade brings one, and its output never has the same bytes."""
    copy = shutil.copytree(project, tmp_path / "copy")
    model_dir = copy / "serving" / "alone"
    shutil.copytree(copy / "alone", model_dir / "1")
    shutil.copytree(model_dir / "1", model_dir / "0", ignore=shutil.ignore_patterns("export.json"))
    VersionStore(model_dir).rollback(0)

    (result,) = export_pipeline.run(copy / "c.yaml", only="alone")

    assert len(list(copy.glob("serving/.analyses/*/*/analysis.json"))) == 2
    assert result.status == "held"


def test_empty_data_fails_only_the_exports_that_use_it(project, tmp_path):
    (tmp_path / "none.csv").write_text("mass,island\n")
    preprocess = {"fn": "model.py:preprocessing_fn", "data": tmp_path / "none.csv"}
    exports = [{"name": "a", "preprocess": preprocess}, {"name": "b", "source": "model.py:build"}]
    empty, other = analyse_all([settings_from(keys, project) for keys in exports], str(tmp_path))

    assert "none.csv is empty" in str(empty.error)
    assert other.error is None


def test_a_folder_of_data_is_read_as_one_of_samples_is(project, tmp_path):
    header = "mass,island,year,species\n"
    files = {"data/a.csv": "1,a,1,s\n", "data/_2024.csv": "2,b,2,s\n", "far/c.csv": "3,c,3,s\n"}
    write(tmp_path, {name: header + row for name, row in files.items()})
    write(tmp_path, {"data/_SUCCESS": "{}", "data/.a.csv.crc": "x", "data/empty.csv": ""})
    (tmp_path / "data/linked").symlink_to(tmp_path / "far")
    preprocess = {"fn": "model.py:preprocessing_fn", "data": tmp_path / "data"}
    settings = settings_from({"name": "a", "preprocess": preprocess}, project)

    assert analyse_all([settings], str(tmp_path / "out"))[0].error is None
    (islands,) = tmp_path.glob("out/.analyses/*/*/transform_fn/assets/islands")
    assert sorted(islands.read_text().split()) == ["a", "b", "c"]


def test_without_tf_transform_only_the_exports_that_analyse_fail(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tfx_bsl", None)
    write(tmp_path, {"f.py": "", "rows.csv": "x\n1\n", "t/saved_model.pb": ""})
    exports = [{"preprocess": {"fn": "f.py:f", "data": "rows.csv"}}, {"preprocess": {"from": "t"}}]
    settings = [settings_from(keys | {"name": "m"}, tmp_path) for keys in exports]

    analysing, reusing = analyse_all(settings, str(tmp_path), dry_run=True)

    assert "needs tf.Transform, which is not installed here" in str(analysing.error)
    assert reusing.error is None


def echo(**inputs):
    """A builder: `name=[dtype, *shape]` is an input, and comes back as an output."""
    specs = {name: tf.TensorSpec(shape, dtype, name) for name, (dtype, *shape) in inputs.items()}
    return tf.function(lambda features: dict(features), input_signature=[specs], autograph=False)


def bundled(folder, transform, source=f"{__name__}:echo", after_tracing=lambda work: work, **keys):
    keys |= {"name": "m", "source": source, "preprocess": {"from": transform}}
    work = after_tracing(trace(Work(settings_from(keys, folder)), folder))
    (folder / "next").mkdir()
    return bundle(work, folder / "next")


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (
            {"ids": ["int64", None]},
            "wants the feature 'ids', which the transform does not give.*mean 'id'",
        ),
        ({"id": ["float32", None]}, r"'id' has the wrong dtype.*float32 \[\?\].*int64 \[\?\]"),
        ({"z": ["float32", None, 3]}, r"'z' has the wrong shape.*\[\?, 3\]"),
        ({"target": ["int64", None]}, "made from the label 'species'"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_feature(project, tmp_path, args, said):
    samples = {"samples": project / "part-1.csv", "label": "species"}
    with pytest.raises(ExportError, match=said):
        bundled(tmp_path, project / "alone", args=args, verify="load", **samples)


def test_a_misnamed_column_of_samples_is_not_taken_for_a_missing_value(project, tmp_path):
    (tmp_path / "s.csv").write_text("mas,island\n1,a\n")
    args = {"z": ["float32", None], "id": ["int64", None]}
    with pytest.raises(ExportError, match="no column for the feature 'mass'"):
        bundled(tmp_path, project / "alone", args=args, samples="s.csv", verify="load")


def test_the_label_may_be_an_output_of_the_transform(project, tmp_path):
    keys = {"samples": project / "part-2.csv", "label": "era", "encoding": "cp1252"}
    args = {"z": ["float32", None]}
    work = bundled(tmp_path, project / "alone", args=args, verify="load", **keys)

    mass = {"mass": InputSpec(np.dtype("f4"), (None,))}
    (batch,) = read_batches(work.settings.samples, mass, "era", encoding="cp1252")
    assert batch.labels.tolist() == BUCKETS[5:].tolist()
    assert (batch.inputs["mass"].tolist(), batch.lines) == (MASSES[5:].tolist(), (4, 5, 6))


def test_the_ids_of_a_labels_classes_are_recorded_without_their_names(project, tmp_path):
    keys = {"label": "id", "args": {"z": ["float32", None]}, "verify": "load"}
    found = []
    for part in ("part-1.csv", "part-2.csv"):
        (folder := tmp_path / part).mkdir()
        work = bundled(folder, project / "alone", samples=project / part, **keys)
        found.append(work.notes["preprocess"]["class_ids"])

    assert [sorted(ids.values()) for ids in found] == [[0, 1, 2], [0, 1]]
    assert found[1].items() <= found[0].items()
    assert found[0].keys().isdisjoint(ISLANDS)


def test_a_label_that_is_recoded_under_its_own_name_counts_as_recoded(tmp_path):
    module, spec = tf.Module(), tf.TensorSpec([None], tf.string)
    module.transform_fn = tf.function(
        lambda raw: {
            "same": raw["same"],
            "kind": tf.strings.length(raw["kind"]),
            "read": tf.io.read_file(raw["kind"][0])[None],
        },
        input_signature=[{"same": spec, "kind": spec}],
    )
    tf.saved_model.save(module, str(tmp_path / "t"))
    (tmp_path / "a.csv").write_text("same,kind\nx,abc\n")
    transform, table = Transform(tmp_path / "t"), open_table(tmp_path / "a.csv")

    assert labels.label_output(transform, "same", table, recoded=True) is None
    assert labels.label_output(transform, "kind", table, recoded=False) is None
    assert labels.label_output(transform, "kind", table, recoded=True) == "kind"
    labels.write_labelled(transform, "kind", table, tmp_path / "1/a.jsonl")
    assert json.loads((tmp_path / "1/a.jsonl").read_bytes()) == {"same": "x", "kind": 3}
    with pytest.raises(Refused, match="reads or writes files"):
        labels.write_labelled(transform, "read", table, tmp_path / "2/a.jsonl")


def test_a_model_may_not_take_the_label_that_the_transform_makes(project, tmp_path):
    keys = {"samples": project / "part-1.csv", "label": "era", "verify": "load"}
    with pytest.raises(Refused, match="made from the label 'era'"):
        bundled(tmp_path, project / "alone", args={"era": ["int64", None]}, **keys)


@pytest.mark.slow
def test_the_live_versions_types_outlast_a_night_without_gaps(project, tmp_path):
    shutil.copytree(project / "alone", tmp_path / "m/1")
    (tmp_path / "rows.csv").write_text("mass,island,year,species\n2,1,2001.0,s0\n3,2,2002.0,s1\n")
    preprocess = {"fn": "model.py:preprocessing_fn", "data": tmp_path / "rows.csv"}
    exports = [settings_from({"name": "m", "preprocess": preprocess}, project)]

    (done,) = analyse_all(exports, str(tmp_path), model_dirs=[str(tmp_path / "m")])

    inputs = Transform(Path(done.settings.preprocess.from_, "transform_fn")).inputs
    types = [inputs[name].dtype for name in ("mass", "island", "year")]
    assert types == [tf.float32, tf.string, tf.int64]


def doubled():
    return tf.function(lambda z: {"z": 2 * z}, input_signature=[tf.TensorSpec([None], name="z")])


def test_a_model_that_was_traced_wrongly_is_caught_before_bundling(project, tmp_path):
    def swap(work):
        settings = settings_from({"name": "m", "source": f"{__name__}:doubled"}, "/")
        (tmp_path / "wrong").mkdir()
        return replace(work, traced=trace(Work(settings), tmp_path / "wrong").traced)

    with pytest.raises(ExportError, match="differs from the live one"):
        bundled(tmp_path, project / "alone", after_tracing=swap, args={"z": ["float32", None]})


def scaled():
    gain = tf.Variable(1.0)
    return tf.function(lambda z: gain * z, input_signature=[tf.TensorSpec([None], name="z")])


def test_a_bundle_holds_the_tuned_weights_and_their_logs(project, tmp_path):
    (tmp_path / "rows.csv").write_text("z,y\n1,3\n")
    step = {"data": "rows.csv", "label": "y", "loss": "mse", "steps": 1}
    steps = [{"finetune": step | {"optimizer": "sgd", "learning_rate": 0.5}}]
    work = bundled(
        tmp_path,
        project / "alone",
        f"{__name__}:scaled",
        after_tracing=lambda work: weights(work, tmp_path / "steps"),
        weights=steps,
    )

    with CppModel(work.reference) as model:
        [answer] = model.run("serving_default", {"mass": MASSES}).values()
    np.testing.assert_allclose(answer, 3 * Z, atol=1e-5)
    assert list((work.reference / "assets.extra/finetune").iterdir())


def rows_for_ids(rows, lookup):
    table = tf.Variable(tf.ones([rows, 1]))
    serve = {
        "gather": lambda ids: tf.gather(table, ids),
        "one_hot": lambda ids: tf.one_hot(ids, rows) @ table,
        "shifted": lambda ids: tf.gather(table, ids + 1),
    }[lookup]
    spec = tf.TensorSpec([None], tf.int64, name="id")
    return tf.function(lambda ids: serve(ids), input_signature=[spec], autograph=False)


@pytest.mark.parametrize(("lookup", "enough"), [("gather", 3), ("one_hot", 3), ("shifted", 4)])
def test_a_vocabulary_may_not_outgrow_the_model(project, tmp_path, lookup, enough):
    def attempt(rows):
        (folder := tmp_path / str(rows)).mkdir()
        args, source = {"rows": rows, "lookup": lookup}, f"{__name__}:rows_for_ids"
        return bundled(folder, project / "alone", source, args=args, verify="load")

    assert attempt(enough).reference
    with pytest.raises(Refused, match="gives 'id' ids up to 2"):
        attempt(enough - 1)


@pytest.mark.slow
def test_a_model_stays_with_its_transform(project, tmp_path):
    def export(transform, source="scaled"):
        keys = {"preprocess": {"from": tmp_path / transform}, "verify": "none"}
        return export_pipeline.export(f"{__file__}:{source}", tmp_path / "out", **keys).version

    shutil.copytree(project / "alone", tmp_path / "words/1")
    assert export("words") == 1
    shutil.copytree(project / "alone", tmp_path / "words/2")
    (tmp_path / "words/2/transform_fn/assets/islands").write_text("b\na\nc\n")
    with pytest.raises(Refused, match=r"version 1, but its transform .*\(words/1\)"):
        export("words")
    assert export("words/2") == 2


def test_no_folder_of_ours_is_in_a_version(project):
    for name in ("bundle", "alone"):
        assert holders(project / name, tempfile.gettempdir()) == []


def test_data_that_is_rewritten_meanwhile_is_not_kept(tmp_path):
    needs_tf_transform()
    write(tmp_path, {"f.py": "", "rows.csv": "x\n1\n", "made/file": ""})
    given = {"name": "m", "preprocess": {"fn": "f.py:f", "data": "rows.csv"}}
    cached = CachedAnalysis(str(tmp_path), settings_from(given, tmp_path).preprocess, ())
    write(tmp_path, {"rows.csv": "x\n2\n"})

    with pytest.raises(Refused, match=r"preprocess\.data` was written to"):
        cached.keep(tmp_path / "made", [], {})


def save_tf1(folder, build, signature, tag):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        inputs, outputs = (
            {name: v1.saved_model.build_tensor_info(tensor) for name, tensor in tensors.items()}
            for tensors in build()
        )
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            [tag],
            {signature: v1.saved_model.build_signature_def(inputs, outputs)},
            v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()


def test_a_tf1_transform_with_sparse_inputs_feeds_a_tf1_model(tmp_path):
    v1 = tf.compat.v1
    (tmp_path / "words").write_text("a\nb\n")

    def transform():
        word, label = (
            v1.sparse_placeholder(tf.string, [None, None]),
            v1.placeholder(tf.int64, [None]),
        )
        table = v1.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(tmp_path / "words"), tf.string, -2, tf.int64, -1), 7
        )
        dense = tf.sparse.to_dense(word, "b")[:, 0]
        return {"A word": word, "label": label}, {"id": table.lookup(dense), "label": label + 1}

    def model():
        ids, factor = v1.placeholder(tf.int64, [None]), v1.Variable(3.0, use_resource=False)
        return {"id": ids}, {"y": factor * tf.cast(ids, tf.float32)}

    save_tf1(tmp_path / "out/transform_fn", transform, "transform_signature", "transform")
    save_tf1(tmp_path / "model", model, "predict", "serve")
    result = export_pipeline.export(
        tmp_path / "model", tmp_path / "served", preprocess={"from": tmp_path / "out"}
    )
    shutil.rmtree(tmp_path / "out")
    (tmp_path / "words").unlink()

    assert holders(Path(result.path), str(tmp_path)) == []
    assert list(SavedModel(result.path).signatures) == ["serving_default", "serving_examples"]
    with CppModel(result.path) as served:
        assert served.run("serving_default", {"A word": ["a", "", "z"]})["y"].tolist() == [0, 3, 21]

"""The trace stage, for each kind of source."""

import pytest
import tensorflow as tf

from export_pipeline.config.settings import Settings
from export_pipeline.inspection.opening import opened
from export_pipeline.stages.port import port
from export_pipeline.stages.trace import trace
from export_pipeline.stages.verify import verify
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.sources import detect
from export_pipeline.transforms.sources.source import Source
from tests.tracing import cases
from tests.tracing.answers import assert_answers
from tests.tracing.cases import DEFAULT, v1


def run(folder, source, *stages, **settings):
    work = Work(Settings(name="model", source=str(source), **settings))
    for stage in (trace, *stages):
        (folder / stage.__name__).mkdir(exist_ok=True)
        work = stage(work, folder / stage.__name__)
    return work


def tensors(inputs, output="y:0"):
    return {DEFAULT: {"inputs": inputs, "outputs": {"y": output}}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A training graph, with an input pipeline in Python, a table and an optimizer."""
    with tf.Graph().as_default(), v1.Session() as session:
        batch = v1.py_func(lambda: [[1.0]], [], tf.float32, name="batch")
        batch.set_shape([None, 1])
        word = v1.placeholder(tf.string, [], name="word")
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [10.0]), 0.0)
        weight = v1.get_variable("weight", initializer=[[3.0]], use_resource=False)
        y = tf.add(batch @ weight, table.lookup(word), name="y")
        v1.train.AdamOptimizer().minimize(y)
        session.run(v1.global_variables_initializer())
        prefix = tmp_path_factory.mktemp("checkpoint") / "model.ckpt"
        saver = v1.train.Saver()
        return saver.save(session, str(prefix), global_step=7)


def test_a_tf1_checkpoint_is_served_by_the_tensors_that_are_named(tmp_path, checkpoint):
    signatures = tensors({"x": "batch:0", "word": "word"})

    work = run(tmp_path, checkpoint, port, verify, signatures=signatures)

    assert (work.traced / "variables/variables.data-00000-of-00001").is_symlink()
    assert "weight/Adam" in SavedModel(work.traced).checkpoint.tensors
    assert list(SavedModel(work.result).checkpoint.tensors) == ["weight"]
    assert_answers(work.result, [(DEFAULT, {"x": [[2.0]], "word": b"a"}, {"y": [[16.0]]})])


@pytest.mark.parametrize(
    ("signatures", "message"),
    [
        (None, "Name its tensors.*placeholders include: word:0"),
        (tensors({"x": "batch:0"}), "also need word:0"),
        (tensors({"x": "bach:0"}), "no tensor 'bach:0'. Did you mean 'batch:0'"),
        (tensors({}, "y:4"), "no tensor 'y:4'"),
    ],
)
def test_wrong_tensor_names_are_explained(tmp_path, checkpoint, signatures, message):
    with pytest.raises(ExportError, match=message):
        run(tmp_path, checkpoint, signatures=signatures)


def test_a_checkpoint_without_a_graph_can_only_stay_a_checkpoint(tmp_path):
    prefix = tf.train.Checkpoint(w=tf.Variable(1.0)).write(tmp_path / "ckpt")

    assert str(run(tmp_path, prefix, format="checkpoint").traced) == prefix
    with pytest.raises(ExportError, match="no graph to serve"):
        run(tmp_path, prefix)


def test_a_saved_model_passes_through_uncopied(tmp_path):
    module = cases.Scale(2.0)
    tf.saved_model.save(module, source := tmp_path / "versions/3", {"up": module.up})

    work = run(tmp_path, source.parent, signatures={DEFAULT: "up"})

    assert (work.traced, work.reference, work.signatures) == (source, source, {DEFAULT: "up"})
    assert not list((tmp_path / "trace").iterdir())
    with pytest.raises(ExportError, match="is for a TF1 checkpoint"):
        run(tmp_path, source, signatures=tensors({}))


def test_a_new_kind_is_one_class_and_one_line(tmp_path, monkeypatch):
    class Factor(Source):
        kind, title = "factor", "number in a file"

        @classmethod
        def recognise(cls, path):
            return cls(path, (path,)) if path.name.endswith(".factor") else None

        def to_saved_model(self, folder, signatures=None):
            module = cases.Scale(float(self.path.read_text()))
            tf.saved_model.save(module, folder, {"up": module.up})
            return folder

    monkeypatch.setattr(detect, "KINDS", (*detect.KINDS, Factor))
    (file := tmp_path / "m.factor").write_text("3")

    work = run(tmp_path, file)

    assert work.notes["source"]["kind"] == "factor"
    assert list(SavedModel(work.traced).signatures) == ["up"]
    with opened(str(file)) as contents:
        assert (contents.format, list(contents.signatures)) == ("number in a file", ["up"])


def test_a_stateful_builder_is_published_as_it_was_before_the_gate_called_it(tmp_path):
    name = "mutable_table_shared_by_signatures"

    work = run(tmp_path, f"{cases.__name__}:{name}", port, verify)

    assert work.live_answers.is_file()
    assert work.notes["tracked"]["tables"] == [{"path": "rows", "type": "MutableHashTable"}]
    assert cases.__file__ in work.notes["source"]["modules"]
    assert_answers(work.result, cases.CALLS[name])

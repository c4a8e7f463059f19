import shutil
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.passes.servable import problems
from export_pipeline.transforms.runtime.loaders import CppModel
from export_pipeline.transforms.tracing.save import save_traced
from export_pipeline.transforms.user_code.functions import call_builder
from tests.tracing import cases
from tests.tracing.answers import assert_answers
from tests.tracing.cases import DEFAULT, S, X, serving


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where the builders' own files go."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def traced_case(name, folder):
    return save_traced(call_builder(f"{cases.__name__}:{name}", {}), folder)


def ops_of(model, reach):
    return {node.op for _, node in model.program.nodes(reach)}


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
@pytest.mark.parametrize("name", cases.CALLS)
def test_export_answers_once_its_original_files_are_gone(name, tmp_path, scratch):
    traced = traced_case(name, tmp_path / "traced")
    shutil.rmtree(scratch)
    scratch.mkdir()

    assert problems(traced.model) == []
    assert bytes(scratch) not in traced.model.file.read_bytes()
    assert_answers(traced.model.folder.rename(tmp_path / "moved"), cases.CALLS[name])


@pytest.mark.parametrize("name", cases.REFUSED)
def test_refusal_names_the_cause(name, tmp_path, scratch):
    with pytest.raises(ExportError, match=cases.REFUSED[name]):
        traced_case(name, tmp_path / "traced")


def test_tables_made_in_a_function_are_filled_once_at_load(tmp_path, scratch):
    traced = traced_case("tables_made_in_a_branch_of_a_traced_function", tmp_path / "traced")

    per_request = ops_of(traced.model, traced.model.reach())
    assert not {
        op for op in per_request if "Initialize" in op or op in ("ReadFile", "LookupTableImportV2")
    }
    assert traced.tracked["assets"] == ["xy.txt"]
    assert [path.startswith(str(scratch)) for path in traced.asset_paths] == [True]


def test_large_constants_leave_the_graph(tmp_path):
    traced = traced_case("large_constants", tmp_path / "traced")

    assert traced.model.file.stat().st_size < 50_000
    assert [constant["shape"] for constant in traced.tracked["constants"]] == [[300_000]] * 2


def test_weights_keep_checkpoint_paths_and_names_and_the_optimizer_stays_behind(tmp_path):
    net = tf.Module()
    net.blocks = [cases.Scale(2.0), {"last": cases.Scale(3.0)}]
    net.unused = tf.Variable(1.0)
    net.model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="head")], name="m")
    net.model.compile("adam", "mse")
    net.model.optimizer.build(net.model.trainable_variables)
    net.serve = serving(X)(lambda x: net.model(net.blocks[1]["last"].up(net.blocks[0].up(x))[None]))

    traced = save_traced(net, tmp_path / "traced")

    layer = "model/_functional/_operations/1"
    assert {v["path"]: v["name"] for v in traced.tracked["variables"]} == {
        "blocks/0/factor": "factor",
        "blocks/1/last/factor": "factor",
        f"{layer}/_kernel": "m/head/kernel",
        f"{layer}/bias": "m/head/bias",
    }
    assert len(traced.model.checkpoint.tensors) == 4
    # TensorFlow itself matches the keys to the user's object.
    net.blocks[1]["last"].factor.assign(0.0)
    tf.train.Checkpoint(net).read(str(traced.model.checkpoint.prefix)).expect_partial()
    assert net.blocks[1]["last"].factor.numpy() == 3.0


def test_signatures_are_selected_and_renamed_and_the_rest_is_never_traced(tmp_path):
    scale = cases.Scale(2.0)
    built = {"a": scale.up, "b": scale.down, "broken": tf.function(lambda x: x)}

    traced = save_traced(built, tmp_path / "dict", {DEFAULT: "b", "also": "b"})
    chosen = save_traced(scale, tmp_path / "module", {"twice": "up"})

    assert list(traced.model.signatures) == ["also", DEFAULT]
    assert_answers(traced.model.folder, [("also", {"x": [1.0]}, {"output_0": [0.5]})])
    assert_answers(chosen.model.folder, [("twice", {"x": [1.0]}, {"output_0": [2.0]})])
    with pytest.raises(ExportError, match=r"no signature 'brokn'.*Did you mean 'broken'"):
        save_traced(built, tmp_path / "none", {DEFAULT: "brokn"})


def test_tracing_runs_no_side_effect(tmp_path):
    count, marker = tf.Variable(0), tmp_path / "marker"

    @serving(S)
    def serve(s):
        count.assign_add(1)
        tf.io.write_file(str(marker), s[0])
        return s

    traced = save_traced(serve, tmp_path / "traced")
    assert (count.numpy(), marker.exists()) == (0, False)

    assert traced.functions[DEFAULT]({"s": np.array([b"a"])})["output_0"].numpy() == [b"a"]
    assert (count.numpy(), marker.exists()) == (1, True)


def test_an_export_with_odd_names_can_be_wrapped_and_saved_again(tmp_path):
    traced_case("sparse_and_ragged", tmp_path / "first")
    loaded = tf.saved_model.load(tmp_path / "first")

    tf.saved_model.save(loaded, tmp_path / "plain", loaded.signatures)
    save_traced(loaded, tmp_path / "ours")

    assert_answers(tmp_path / "ours", cases.CALLS["sparse_and_ragged"])
    assert_answers(tmp_path / "plain", cases.CALLS["sparse_and_ragged"], [CppModel])


def test_a_path_that_stays_in_the_graph_is_refused(tmp_path, scratch):
    path = cases.write("a.txt", "a")
    serve = serving(S)(lambda s: {"text": tf.io.read_file(path), "from": s + path})

    with pytest.raises(ExportError, match=r"still names .*a.txt"):
        save_traced(serve, tmp_path / "traced")

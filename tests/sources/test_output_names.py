import keras
import pytest
import tensorflow as tf
import tf_keras

from export_pipeline.stages.port import port
from export_pipeline.stages.verify import verify
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.tracing.save import save_traced
from tests.sources.test_trace_stage import run
from tests.tracing.answers import assert_answers
from tests.tracing.cases import DEFAULT, X, serving


def heads(library, nest=list):
    x = library.Input((1,), name="x")
    price = library.layers.Rescaling(2.0, name="price")
    days = library.layers.Rescaling(3.0, name="days")
    return library.Model(x, nest([price(x), days(x), price(days(x))]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_heads_are_named_after_their_layers(tmp_path, library):
    heads(library).save(tmp_path / "m.h5")

    work = run(tmp_path, tmp_path / "m.h5", port, verify, output_names="layers")

    wanted = {"price": [[2.0]], "days": [[3.0]], "price_1": [[6.0]]}
    assert_answers(work.result, [(DEFAULT, {"x": [[1.0]]}, wanted)])


def test_a_dict_keeps_its_keys_and_a_map_renames_any(tmp_path):
    model = heads(keras, lambda outputs: dict(zip("abc", outputs, strict=True)))

    kept = save_traced(model, tmp_path / "kept", output_names="layers")
    mapped = save_traced(model, tmp_path / "mapped", output_names={"b": "a", "a": "b"})

    assert sorted(kept.model.signatures[DEFAULT].outputs) == ["a", "b", "c"]
    wanted = {"a": [[3.0]], "b": [[2.0]], "c": [[6.0]]}
    assert_answers(mapped.model.folder, [(DEFAULT, {"x": [[1.0]]}, wanted)])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    module = tf.Module()
    module.gain = tf.Variable(2.0)
    serve = serving(X)(lambda x: {"a": x * module.gain, "b": tf.size(x), "c": tf.as_string(x > 0)})
    tf.saved_model.save(module, folder := tmp_path_factory.mktemp("source"), {DEFAULT: serve})
    return folder


def test_a_saved_models_outputs_are_renamed_for_both_loaders(tmp_path, source):
    names = {"twice": "a"}

    work = run(tmp_path, source, port, verify, output_names=names, precision="float16")
    again = run(tmp_path, work.result, output_names=names)

    wanted = {"twice": [6.0], "b": 1, "c": [b"true"]}
    assert_answers(work.result, [(DEFAULT, {"x": [3.0]}, wanted)])
    assert sorted(SavedModel(source).signatures[DEFAULT].outputs) == ["a", "b", "c"]
    assert again.traced == work.result


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("layers", "needs a Keras model"),
        ({"y": "d"}, "renames 'd', and the outputs are"),
        ({"b": "a"}, "two outputs named 'b'"),
        ({"y": "a", "z": "a"}, "gives 'a' two names"),
    ],
)
def test_names_that_cannot_be_given_are_explained(tmp_path, source, names, message):
    with pytest.raises(ExportError, match=message):
        run(tmp_path, source, output_names=names)

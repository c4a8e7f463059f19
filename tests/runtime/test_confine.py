import pytest
import tensorflow as tf

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.gate.live import record_live_answers
from export_pipeline.transforms.passes.servable import problems
from export_pipeline.transforms.runtime.confine import load_for_saving
from export_pipeline.transforms.runtime.loaders import CppModel, LoaderError, PythonModel
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.tracing.save import save_traced
from tests.gate.models import WORDS, save, save_session, traced

BOTH = pytest.mark.parametrize("loader", [CppModel, PythonModel])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("confine")
    (home / "secret").write_text("theirs")
    (home / "own.txt").write_text("ours")
    own = tf.saved_model.Asset(str(home / "own.txt"))

    def write(words):
        tf.io.write_file(words[0], "written")
        tf.raw_ops.SaveV2(prefix=words[0], tensor_names=["w"], shape_and_slices=[""], tensors=[1.0])
        tf.print(words, output_stream=f"file://{home}/printed")
        return {"y": words}

    def beside(words):
        return {"y": tf.io.read_file(tf.strings.regex_replace(own, "own.txt$", "") + words[0])}

    functions = {
        "write": write,
        "beside": beside,
        "read": lambda words: {"y": tf.io.read_file(words[0])},
        "list": lambda words: {"y": tf.io.matching_files(words[0])},
        "lines": lambda words: {"y": tf.data.TextLineDataset(words).get_single_element()},
    }
    save(home / "model", {name: traced(f, WORDS) for name, f in functions.items()}, own)
    (home / "model/assets/link").symlink_to(home / "secret")
    return home


@BOTH
def test_a_request_reads_only_the_models_own_files_and_writes_none(home, loader):
    secret, before = str(home / "secret"), sorted(home.iterdir())
    with loader(home / "model") as model:
        assert model.run("beside", {"words": ["own.txt"]})["y"] == b"ours"
        assert model.run("write", {"words": [secret]})["y"].tolist() == [secret.encode()]
        for signature in ("read", "list", "lines"):
            with pytest.raises(LoaderError, match=f"{secret} which lies outside"):
                model.run(signature, {"words": [secret]})
        with pytest.raises(LoaderError, match="outside"):
            model.run("beside", {"words": ["../" * 20 + secret]})
        with pytest.raises(LoaderError, match="No such file"):
            model.run("beside", {"words": ["link"]})
    assert (sorted(home.iterdir()), (home / "secret").read_text()) == (before, "theirs")


def test_a_signature_that_writes_is_not_published_unchecked(home):
    found = [line for line in problems(SavedModel(home / "model")) if "writes a file" in line]

    assert [line.split()[1] for line in found] == ["'write'"] * 3


def on_load(folder, make):
    def build():
        tf.compat.v1.add_to_collection("saved_model_main_op", tf.group(make()))
        x = tf.compat.v1.placeholder(tf.float32, [None])
        return {"serving_default": ({"x": x}, {"y": x + 1})}

    return save_session(folder, build)


@BOTH
def test_loading_is_confined_too(home, tmp_path, loader):
    writer = on_load(tmp_path / "writer", lambda: tf.io.write_file(str(tmp_path / "new"), "x"))
    reader = on_load(tmp_path / "reader", lambda: tf.print(tf.io.read_file(str(home / "secret"))))

    with loader(writer) as model:
        assert model.run("serving_default", {"x": [1]})["y"] == [2]
    with pytest.raises(LoaderError, match="outside"):
        loader(reader)
    for folder in (writer, reader):
        with pytest.raises(Refused, match="outside"):
            load_for_saving(folder)
    assert not (tmp_path / "new").exists()


def test_a_builders_function_that_writes_is_not_called(tmp_path):
    def serve(words):
        tf.io.write_file(str(tmp_path / "new"), "x")
        return words

    saved = save_traced(traced(serve, WORDS), tmp_path / "traced")

    assert not record_live_answers(saved.functions, saved.model, None, None, tmp_path / "answers")
    assert not (tmp_path / "new").exists()

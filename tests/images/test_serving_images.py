"""`images` and `class_names`, through the stages and through the commands."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.cli.arguments import parse
from export_pipeline.config.flags import settings_in
from export_pipeline.config.settings import Settings
from export_pipeline.plan.inputs import Inputs
from export_pipeline.stages.handover import hand_over
from export_pipeline.stages.images import images
from export_pipeline.stages.port import port
from export_pipeline.stages.trace import trace
from export_pipeline.stages.verify import verify
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.gate.class_names import with_flips_left_to_scores
from export_pipeline.transforms.images.signature import ImageSignature
from export_pipeline.transforms.runtime.loaders import CppModel, PythonModel
from export_pipeline.transforms.runtime.served import ServerSetup
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.cli import command
from tests.samples.test_many_files import picture
from tests.sources.test_detect import lay_out

IMAGES = "serving_images"


def save(folder, function, shape=(None, 4, 4, 3)):
    module = tf.Module()
    module.kernel = tf.Variable(np.tile([[-1, 1]], (48, 1)) / 48, dtype=tf.float32)
    serve = tf.function(lambda x: function(x, module.kernel), autograph=False)
    tf.saved_model.save(module, folder, serve.get_concrete_function(tf.TensorSpec(shape, name="x")))
    return folder


def brightness(x, kernel):
    """It was trained on pixels from 0 to 1."""
    return {"scores": tf.nn.softmax(tf.reshape(x, [-1, 48]) @ kernel + [0.5, -0.5])}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("images")
    shades = {"shade/1": 20, "shade/2": 60, "light/1": 200, "light/2": 250}
    lay_out(home, {f"photos/{name}.jpg": picture(n, "L", "JPEG") for name, n in shades.items()})
    lay_out(home, {"names.txt": b"shade\nlight\n", "three.txt": b"a\nb\nc\n"})
    save(home / "source", brightness)
    return home


def run(folder, source, *stages, **keys):
    keys = {key: str(value) if hasattr(value, "parent") else value for key, value in keys.items()}
    work = Work(Inputs(Settings(name="m", source=str(source), **keys)).settings_here(str))
    for stage in (trace, images, *stages):
        (own := folder / stage.__name__).mkdir(parents=True)
        work = stage(work.with_image_samples(), own)
    return work


def answer(model, *files, loader=CppModel):
    return loader(model).run(IMAGES, {"image_bytes": np.array(files, object)})


@pytest.fixture(scope="module")
def exported(home):
    keys = {"samples": home / "photos", "label": "folder", "class_names": home / "names.txt"}
    return run(home / "work", home / "source", port, verify, precision="float16", **keys)


@pytest.mark.parametrize("loader", [CppModel, PythonModel])
def test_any_kind_of_image_is_answered_with_its_class(exported, loader):
    files = [
        picture((51, 51, 51), size=(9, 2)),
        picture(204, "L", "JPEG"),
        picture((0, 0, 0, 204), "CMYK", "JPEG"),
        picture((204, 204, 204, 9), "RGBA"),
        picture((51, 9), "LA"),
        picture((204, 204, 204), "P"),
    ]
    got = answer(exported.result, *files, loader=loader)

    assert got["class_name"].tolist() == [b"shade", b"light"] * 3
    light = 1 / (1 + np.exp(1 - 2 * np.array([0.2, 0.8] * 3)))
    np.testing.assert_allclose(got["scores"][:, 1], light, atol=0.005)


def test_the_labels_choose_the_scale_and_the_gate_covers_both_signatures(exported):
    notes, gate = exported.notes["images"], exported.notes["gate"]
    assert (notes["scale"], notes["size"]) == ("0..1", [4, 4])
    assert (gate["rows"], gate["accuracy"]["result"], gate["generated_for"]) == (4, 1, [])
    assert gate["live"]["signatures"] == gate["warmup"] == ["serving_default", IMAGES]


def test_the_request_that_is_handed_over_holds_an_image(exported):
    found = hand_over(SavedModel(exported.result), "m", ServerSetup())["signatures"][IMAGES]
    assert '"b64"' in found["curl"]
    assert "class_name" in found["answer"]


def test_the_gate_refuses_a_signature_that_disagrees_with_the_models(home, tmp_path, monkeypatch):
    function = ImageSignature.function
    monkeypatch.setattr(
        ImageSignature, "function", lambda self: function(replace(self, names=self.names[::-1]))
    )
    keys = {"class_names": home / "names.txt", "images": {"scale": "0..1"}}
    with pytest.raises(Refused, match="'class_name' of serving_images"):
        run(tmp_path, home / "source", port, verify, **keys)


def test_arrays_show_the_scale_and_vouch_for_int8(home, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (20, 4, 4, 3))
    np.savez(file := tmp_path / "rows.npz", x=x)
    keys = {"images": True, "samples": {"serving_default": str(file)}, "precision": "int8"}

    notes = run(tmp_path, home / "source", port, verify, **keys).notes

    assert (notes["images"]["scale"], notes["gate"]["generated_for"]) == ("-1..1", [])


def test_a_narrow_version_gets_a_new_signature_and_stays_narrow(exported, tmp_path):
    work = run(tmp_path, exported.result, port, images={"scale": "-1..1"})

    assert work.notes["plan"]["precision"] == "float16"
    got = answer(work.result, picture("black"))
    assert list(got) == ["scores"]
    np.testing.assert_allclose(got["scores"][0, 1], 1 / (1 + np.exp(3)), atol=0.005)


def test_the_size_of_the_source_leaves_out_its_extra_files(tmp_path):
    source = save(tmp_path / "source", brightness)
    model = [source / "saved_model.pb", *source.glob("variables/*")]
    lay_out(source, {"assets.extra/notes.txt": bytes(5000)})
    work = run(tmp_path, source, images={"scale": "0..1"})
    assert work.notes["source_bytes"] == sum(file.stat().st_size for file in model)


def test_one_logit_and_a_fixed_batch_of_open_size(home, tmp_path):
    def logit(x, kernel):
        return {"y": tf.reshape(x, [1, 48]) @ kernel[:, 1:] - 100}

    source = save(tmp_path / "source", logit, (1, None, None, 3))
    keys = {"class_names": home / "names.txt", "images": {"size": "4", "scale": "0..255"}}
    work = run(tmp_path, source, **keys)

    names = [answer(work.reference, picture(n, "L"))["class_name"][0] for n in (99, 101)]
    assert names == [b"shade", b"light"]


def test_folders_are_not_numbered_by_order_where_a_class_has_none(home, tmp_path):
    source = save(
        tmp_path / "source", lambda *a: tf.pad(brightness(*a)["scores"], [[0, 0], [1, 0]])
    )
    keys = {"samples": home / "photos", "label": "folder", "images": {"scale": "0..1"}}
    with pytest.raises(ExportError, match=r"gives 3 scores, .* only in 'light' and 'shade'"):
        run(tmp_path / "guessed", source, port, verify, **keys)

    (names := tmp_path / "names.txt").write_text("dusk\nshade\nlight\n")
    work = run(tmp_path / "named", source, port, verify, class_names=names, **keys)
    assert work.notes["gate"]["accuracy"]["result"] == 1


def test_a_scale_that_nothing_shows_is_not_guessed(tmp_path):
    source = save(tmp_path / "source", lambda x, kernel: {"y": tf.reshape(x, [-1, 48]) @ kernel})

    with pytest.raises(Refused, match=r"does not scale its pixels.*`images: \{scale: 0..255\}`"):
        run(tmp_path, source, images=True)


@pytest.mark.parametrize(
    ("shape", "keys", "message"),
    [
        ((None, 48), {}, r"needs a signature with one input.*float32 \[\?, 48\]"),
        ((None, 4, 4, 3), {"class_names": "three.txt"}, "has 3 names.*'scores' has 2"),
        ((None, 4, 4, 3), {"images": {"size": 8}}, "`size` does not fit"),
        ((None, 6, 8), {"images": {"scale": "torch"}}, "torch does not suit"),
    ],
)
def test_what_does_not_fit_is_explained(home, tmp_path, monkeypatch, shape, keys, message):
    monkeypatch.chdir(home)
    with pytest.raises(ExportError, match=message):
        run(tmp_path, save(tmp_path / "source", brightness, shape), **{"images": True} | keys)


def test_a_name_is_excused_only_where_the_top_class_has_changed():
    wanted = {"y": np.array([[0.51, 0.49], [0.9, 0.1]]), "class_name": np.array(["a", "a"])}
    got = {"y": np.array([[0.49, 0.51], [0.9, 0.1]]), "class_name": np.array(["b", "b"])}
    assert with_flips_left_to_scores(wanted, got)["class_name"].tolist() == ["a", "b"]


def test_the_flag_is_a_switch_or_a_map():
    def given(*flags):
        return settings_in(parse(["export", *flags, "source", "out"]))["images"]

    assert (given("--images"), given("--noimages")) == (True, False)
    assert given("--images={size: 8}") == given("--images", "{size: 8}") == {"size": "8"}


@pytest.mark.slow
def test_export_verify_and_predict(home, tmp_path):
    rows = (f"--samples={home}/photos", "--label=folder")
    flags = ("--images", f"--class_names={home}/names.txt", *rows)
    done = command("export", home / "source", "out", *flags, cwd=tmp_path, expect=0)
    assert "stretch to 4 x 4; scale 0..1" in done.stdout
    command("verify", home / "source", "out", *rows, cwd=tmp_path, expect=0)

    lay_out(tmp_path, {"new/a.png": picture("white"), "new/b.txt": b"x", "new/.DS_Store": b"x"})
    done = command("predict", "out", "new", "answers.jsonl", cwd=tmp_path, expect=1)
    first, _ = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert (first["file"], first["class_name"]) == ("a.png", "light")
    assert "new/b.txt: it is no JPEG" in done.stderr

    done = command("predict", home / "source", "new", "guessed.jsonl", cwd=tmp_path, expect=2)
    assert "does not scale its pixels" in done.stderr
    assert not (tmp_path / "guessed.jsonl").exists()

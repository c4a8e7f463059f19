import keras
import numpy as np
import pytest
import tf_keras

from export_pipeline.inspection.opening import opened
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.detect import detect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = np.float32([[1, -2]])


def pair(folder, library, weights, *layers, name="model.json"):
    layers = layers or (library.layers.Dense(3, name="block"), library.layers.Dense(3))
    model = library.Sequential([library.Input((2,), name="x"), *layers])
    (folder / name).write_text(model.to_json())
    model.save_weights(str(folder / weights))
    return model


@pytest.mark.parametrize(
    ("library", "weights"),
    [(tf_keras, "best.h5"), (tf_keras, "model.weights.h5"), (keras, "model.weights.h5")],
)
def test_the_folder_and_the_json_name_the_same_model(tmp_path, library, weights):
    model = pair(tmp_path, library, weights)
    (tmp_path / "labels.json").write_text('["a", "b"]')

    source = detect(tmp_path)

    assert source == detect(tmp_path / "model.json")
    assert {file.name for file in source.files} == {"model.json", weights}
    np.testing.assert_allclose(source.load()(X), model(X), atol=1e-6)
    with opened(str(tmp_path)) as contents:
        assert sorted(t.shape for t in contents.tensors) == [(2, 3), (3,), (3,), (3, 3)]
        assert list(contents.signatures["serving_default"]["inputs"]) == ["x"]


def test_among_several_the_names_must_agree(tmp_path):
    pair(tmp_path, tf_keras, "encoder_weights.h5", name="encoder.json")
    pair(tmp_path, tf_keras, "other.h5", name="decoder.json")

    assert detect(tmp_path / "encoder.json").weights.name == "encoder_weights.h5"
    with pytest.raises(ExportError, match="needs one HDF5 file of weights"):
        detect(tmp_path / "decoder.json")
    with pytest.raises(ExportError, match=r"several models.*decoder.json.*encoder.json"):
        detect(tmp_path)


@pytest.mark.parametrize(("library", "weights"), [(tf_keras, "m.h5"), (keras, "m.weights.h5")])
def test_the_weights_of_a_deeper_model_are_refused(tmp_path, library, weights):
    pair(tmp_path, library, weights)
    shallow = library.Sequential([library.Input((2,)), library.layers.Dense(3)])
    (tmp_path / "model.json").write_text(shallow.to_json())

    with pytest.raises(ExportError, match=f"Does {weights} hold the weights of this very"):
        detect(tmp_path).load()


@pytest.mark.parametrize(("library", "weights"), [(tf_keras, "m.h5"), (keras, "m.weights.h5")])
def test_a_lambda_in_json_needs_trust(tmp_path, library, weights):
    model = pair(tmp_path, library, weights, library.layers.Lambda(lambda x: x * 2))

    with pytest.raises(ExportError, match="trust_lambda_layers"):
        detect(tmp_path).load()
    np.testing.assert_array_equal(detect(tmp_path).load(trusted=True)(X), model(X))

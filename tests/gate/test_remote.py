"""`verify` against a gRPC server on loopback, which speaks Serving's own protos."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata
from tensorflow_serving.apis import prediction_service_pb2_grpc as service
from tensorflow_serving.apis.predict_pb2 import PredictResponse

from export_pipeline.config.settings import Settings
from export_pipeline.stages.verify import verify_server
from export_pipeline.stages.work import Work
from export_pipeline.transforms.addresses import ServerAddress
from export_pipeline.transforms.errors import ExportError, Refused, UsageError
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.cli import command
from tests.gate.models import X, save, save_samples, save_scaled, traced


class Serving(service.PredictionServiceServicer):
    """Serves `versions` under the name `m`."""

    def __init__(self, versions):
        self.folders, self.asked = versions, []
        self.loaded = {n: tf.saved_model.load(str(folder)) for n, folder in versions.items()}

    def _version(self, spec, context):
        number = spec.version.value if spec.HasField("version") else max(self.folders)
        if spec.name != "m" or number not in self.folders:
            context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found for request")
        return number

    def GetModelMetadata(self, request, context):
        number = self._version(request.model_spec, context)
        response = metadata.GetModelMetadataResponse(model_spec={"version": {"value": number}})
        signatures = SavedModel(self.folders[number]).meta_graph.signature_def
        response.metadata["signature_def"].Pack(metadata.SignatureDefMap(signature_def=signatures))
        return response

    def Predict(self, request, context):
        spec = request.model_spec
        self.asked.append((spec.signature_name, spec.version.value))
        function = self.loaded[self._version(spec, context)].signatures[spec.signature_name]
        try:
            got = function(
                **{k: tf.constant(tf.make_ndarray(v)) for k, v in request.inputs.items()}
            )
        except tf.errors.OpError:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "XLA compilation disabled")
        wanted = request.output_filter or got
        return PredictResponse(outputs={name: tf.make_tensor_proto(got[name]) for name in wanted})


@contextlib.contextmanager
def serving(versions):
    servicer = Serving(versions)
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.max_receive_message_length", -1)])
    service.add_PredictionServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}", servicer.asked
    finally:
        server.stop(None).wait()


@pytest.fixture(scope="module")
def double(tmp_path_factory):
    return save_scaled(tmp_path_factory.mktemp("double"), 2.0)


@pytest.fixture(scope="module")
def server(double, tmp_path_factory):
    def saved(function):
        return save(tmp_path_factory.mktemp("served"), traced(function, X))

    versions = {
        1: saved(lambda x: {"y": x * 2.5}),
        2: saved(lambda x: {"z": x * 2}),
        3: saved(lambda x: {"y": tf.debugging.check_numerics(x / 0, "")}),
        4: saved(lambda x: {"y": x * 2.002}),
        5: double,
    }
    with serving(versions) as started:
        yield started


def verified(source, url, folder, **keys):
    work = Work(Settings(name="m", source=str(source), **keys), source, reference=source)
    return verify_server(work, ServerAddress.parse(url), folder)


def test_the_command_asks_the_version_that_is_being_served(double, server):
    url, asked = server
    asked.clear()
    found = json.loads(command("verify", double, f"{url}/m", "--json", expect=0).stdout)
    gate = found["gate"]
    assert (gate["loaders"], gate["max_error"], gate["served_version"]) == (["server"], 0, 5)
    assert set(asked) == {("serving_default", 5)}


@pytest.mark.parametrize(
    ("path", "kind", "words"),
    [
        ("m/1", Refused, "'y' of serving_default has an error of 0.25"),
        ("m/2", Refused, "output 'y' was removed"),
        ("m/3", Refused, "does not answer serving_default .* --xla_cpu_compilation_enabled"),
        ("m/9", ExportError, "m/9 gave no answer: Servable not found.*name and version"),
        ("other", ExportError, "Servable not found"),
    ],
)
def test_what_is_wrong_on_the_server_is_named(double, server, tmp_path, path, kind, words):
    with pytest.raises(kind, match=words):
        verified(double, f"{server[0]}/{path}", tmp_path)


def test_the_limits_are_those_of_float16_unless_the_precision_is_given(double, server, tmp_path):
    samples = save_samples(tmp_path / "rows.npz", x=np.float32([1, 2, 4]))
    gate = verified(double, f"{server[0]}/m/4", tmp_path, samples=samples).notes["gate"]
    assert (gate["rows"], gate["max_error"]) == (3, pytest.approx(0.001, rel=0.01))
    with pytest.raises(Refused, match=r"limit of 0\.0001"):
        verified(double, f"{server[0]}/m/4", tmp_path, precision="float32")


def test_a_servers_state_is_left_alone_and_random_outputs_are_left_out(tmp_path):
    total = tf.Variable(0.0)
    signatures = {
        "add": traced(lambda x: {"y": total.assign_add(tf.reduce_sum(x))}, X),
        "draw": traced(lambda x: {"y": -x, "noise": tf.random.normal(tf.shape(x))}, X),
    }
    source = save(tmp_path / "source", signatures, total)
    with serving({1: source}) as (url, asked):
        work = verified(source, f"{url}/m", tmp_path)
    assert set(asked) == {("draw", 1)}
    assert list(work.notes["gate"]["unchecked"]) == ["add"]
    assert [output["output"] for output in work.notes["gate"]["outputs"]] == ["y"]
    assert any("'noise' of draw was NOT checked" in warning for warning in work.warnings)
    with pytest.raises(ExportError, match="Check that it runs"):
        verified(source, f"{url}/m", tmp_path)


def test_addresses():
    assert ServerAddress.parse("serving/grpc") is None
    assert ServerAddress.parse("grpc://[::1]:8500/a%20b/007/") == ServerAddress(
        "[::1]:8500", "a b", 7
    )
    for wrong in ("grpc://localhost/m", "grpc://localhost:1/m/stable", "http://localhost:8501/m"):
        with pytest.raises(UsageError, match="grpc://HOST:PORT/NAME"):
            ServerAddress.parse(wrong)

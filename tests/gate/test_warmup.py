import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from export_pipeline.config.settings import Settings
from export_pipeline.stages.warmup import warm_up
from export_pipeline.stages.work import Work
from tests.gate.models import (
    IDS,
    WARMUP,
    X,
    edit,
    save,
    save_samples,
    save_session,
    traced,
    warmup_requests,
)

NAMES = np.array([["Jane Roe", "John Doe", "Ann Poe"]] * 4)


def warmed(source, folder, **keys):
    settings = Settings(name="model", source=str(source), **keys)
    result = shutil.copytree(source, folder / "result")
    return warm_up(Work(settings, reference=source, result=result, notes={"gate": {}}))


def with_warmup(source, folder, *records):
    copy = shutil.copytree(source, folder / "source")
    (copy / WARMUP).parent.mkdir()
    with tf.io.TFRecordWriter(str(copy / WARMUP)) as writer:
        for record in records:
            writer.write(record.SerializeToString())
    return copy


def predict(signature, *outputs, **inputs):
    tensors = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
    request = {"model_spec": {"signature_name": signature}, "output_filter": outputs}
    return PredictionLog(predict_log={"request": request | {"inputs": tensors}})


def on_examples(api, signature, count=1):
    example = {"features": {"feature": {"x": {"float_list": {"value": [1]}}}}}
    request = {"input": {"example_list": {"examples": [example] * count}}}
    spec = {"model_spec": {"signature_name": signature}}
    if api.startswith("tensorflow/"):
        tasks = [spec | {"method_name": api}]
        return PredictionLog(multi_inference_log={"request": request | {"tasks": tasks}})
    return PredictionLog(**{f"{api}_log": {"request": request | spec}})


@pytest.fixture(scope="module")
def lengths(tmp_path_factory):
    names = tf.TensorSpec([None, None], tf.string, name="names")
    serve = traced(lambda names: {"y": tf.strings.length(names)}, names)
    return save(tmp_path_factory.mktemp("lengths"), serve)


@pytest.mark.parametrize("warmup", [True, "samples"])
def test_requests_have_the_samples_shapes_and_their_values_only_if_asked(lengths, tmp_path, warmup):
    samples = save_samples(tmp_path / "rows.npz", names=NAMES)
    work = warmed(lengths, tmp_path, samples=samples, warmup=warmup)

    assert warmup_requests(work.result)["serving_default"]["names"].shape == (1, 3)
    assert (b"Jane Roe" in (work.result / WARMUP).read_bytes()) == (warmup == "samples")


@pytest.mark.parametrize("origin", [None, "samples", "source"])
def test_sample_rows_in_an_earlier_version_are_not_passed_on(lengths, tmp_path, origin):
    source = with_warmup(lengths, tmp_path, predict("serving_default", names=NAMES[:1]))
    gate = {"warmup_inputs": origin} if origin else {}
    manifest = {"format_version": 1, "key": "", "source_key": "", "gate": gate}
    (source / "assets.extra/export.json").write_text(json.dumps(manifest))

    work = warmed(source, tmp_path)

    assert warmup_requests(work.result)["serving_default"]["names"].shape == (1, 3)
    assert (b"Jane Roe" in (work.result / WARMUP).read_bytes()) == (origin == "source")


def test_only_signatures_that_any_server_can_warm_get_requests(tmp_path):
    seen, generator = tf.Variable(0.0), tf.random.Generator.from_seed(1)
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def insert(ids):
        table.insert(ids, ids)
        return {"y": ids}

    signatures = {
        "adds": traced(lambda x: {"y": x + seen.assign_add(x[0])}, X),
        "draws": traced(lambda x: {"y": x + generator.normal([])}, X),
        "inserts": traced(insert, IDS),
        "finds": traced(lambda ids: {"y": table.lookup(ids)}, IDS),
        "swaps": traced(lambda x: {"y": tf.reshape(tf.reshape(x, [-1, 2])[:, ::-1], [-1])}, X),
        "first": traced(lambda x: {"y": x[:1]}, X),
        "ragged": traced(lambda x: {"y": tf.RaggedTensor.from_tensor(x[:, None])}, X),
        "sparse": traced(lambda x: {"y": tf.sparse.from_dense(x)}, X),
        "total": traced(lambda x: {"y": tf.reduce_sum(x)}, X),
        "labels": traced(lambda: {"y": tf.constant(["no", "yes"])}),
    }
    source = save(tmp_path / "source", signatures, seen, generator, table)
    samples = save_samples(tmp_path / "rows.npz", x=[1.0, 2.0], ids=[3, 4])
    requests = warmup_requests(warmed(source, tmp_path, samples=samples).result)
    assert {name: [a.shape for a in r.values()] for name, r in requests.items()} == {
        "finds": [(1,)],
        "swaps": [(2,)],  # One row is too few for it.
    }


@pytest.fixture(scope="module")
def estimator(tmp_path_factory):
    def build():
        serialized = tf.compat.v1.placeholder(tf.string, [None])
        x, gain = (tf.compat.v1.placeholder(tf.float32, shape) for shape in ([None], []))
        parsed = tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"]
        return {
            "classify": ({"inputs": serialized}, {"scores": parsed}),
            "flat": ({"inputs": serialized}, {"scores": parsed[:, 0]}),
            "regress": ({"inputs": serialized}, {"outputs": parsed}),
            "scale": ({"x": x, "gain": gain}, {"y": x * gain}),
            "sparse": ({"x": x}, {"y": -x, "hits": tf.sparse.from_dense(x)}),
        }

    def give_default(model):
        model.signatures["scale"].defaults["gain"].CopyFrom(tf.make_tensor_proto(2.0))

    return edit(save_session(tmp_path_factory.mktemp("estimator") / "model", build), give_default)


def test_a_sources_own_file_stays_if_the_server_takes_it(estimator, tmp_path):
    source = with_warmup(
        estimator,
        tmp_path,
        PredictionLog(),
        on_examples("classify", "classify"),
        on_examples("tensorflow/serving/regress", "regress", count=2),
        predict("scale", x=[1.0]),
        predict("sparse", "y", x=[1.0]),
    )
    work = warmed(source, tmp_path)
    assert (work.result / WARMUP).read_bytes() == (source / WARMUP).read_bytes()
    assert work.notes["gate"]["warmup"] == ["classify", "regress", "scale", "sparse"]
    assert not work.warnings


@pytest.mark.parametrize(
    ("records", "keys", "why"),
    [
        ([on_examples("classify", "renamed")], {}, "no signature 'renamed'"),
        ([on_examples("classify", "regress")], {}, "outputs among"),
        ([on_examples("regress", "classify")], {}, "outputs among"),
        ([on_examples("classify", "classify", count=0)], {}, "needs examples"),
        ([on_examples("classify", "flat")], {}, "wrong shape"),
        ([predict("scale", x=np.float64([1]))], {}, "given as float64"),
        ([predict("scale", "z", x=[1.0])], {}, "not ['z']"),
        ([predict("scale", gain=1.0)], {}, "takes ['gain', 'x']"),
        ([predict("sparse", x=[1.0])], {}, "sparse or ragged 'hits'"),
        ([predict("scale", x=[1.0])], {"server": {"batching": True}}, "first dimension"),
        ([PredictionLog()] * 1001, {}, "at most 1000"),
        ([predict("scale", x=[1.0])], {"warmup": False}, None),
    ],
)
def test_a_sources_own_file_goes_if_the_server_refuses_it(estimator, tmp_path, records, keys, why):
    work = warmed(with_warmup(estimator, tmp_path, *records), tmp_path, **keys)
    assert not (work.result / WARMUP).exists()
    assert [why in warning for warning in work.warnings] == [True] * bool(why)
